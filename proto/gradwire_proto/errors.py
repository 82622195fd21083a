"""The errors that a call can end in, on either side of the wire."""

from typing import Self

import numpy as np


class GradwireError(Exception):
    """The base of every error that gradwire raises."""

    _step = 0  # of a program, counting from 1
    _fault = ""  # as in the schema's Error.fault

    def _reworded(self, message: str) -> Self:
        error = type(self)(message)
        error._step, error._fault = self._step, self._fault
        return error

    def _with_fault(self, fault: str) -> Self:
        self._fault = fault
        return self


class InvalidArgumentError(GradwireError, ValueError):
    """A shape, dtype, parameter or byte count is wrong."""


class OutOfRangeError(GradwireError, IndexError):
    """An index lies outside its axis."""


class NotDifferentiableError(GradwireError, np.linalg.LinAlgError):
    """The forward op has no derivative at this matrix, or has no value either."""


class ErrstateError(GradwireError, FloatingPointError):
    """An overflow, a division by zero or the like, where `np.errstate` or `np.seterr` says to raise."""


class UnsupportedError(GradwireError):
    """The server does not know an op, field or value in the call: it may be older than the client."""


class TooLargeError(GradwireError):
    """The call is past a limit, which the message names."""


class UnavailableError(GradwireError):
    """No server took the call."""


class DeadlineExceededError(GradwireError, TimeoutError):
    """The call's timeout ran out before its result came."""


class AuthenticationError(GradwireError):
    """The server refused the client's credentials."""


class NotHeldError(GradwireError):
    """The server lacks some held tensors or results, or a graph. The client supplies them, so users never see this."""

    def __init__(self, message: str, keys: tuple[bytes, ...] = (), server_id: bytes = b"") -> None:
        super().__init__(message)
        self.keys = keys
        self.server_id = server_id  # of the server that answered, if the call was meant for another


class InternalError(GradwireError):
    """A fault in gradwire itself."""
