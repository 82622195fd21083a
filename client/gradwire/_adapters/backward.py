"""One op's backward pass, from arrays to arrays."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire_proto.dtypes import Array, round_into
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec


class UnsupportedDerivativeError(UnsupportedError, NotImplementedError):
    """Also what the frameworks raise for a derivative that they lack."""


SECOND_DERIVATIVES = "second derivatives, and forward mode by way of them, are"
FORWARD_MODE = "forward mode (jvp, jacfwd) is"


@dataclass(frozen=True)
class Backward:
    remote: Remote
    rule: Rule
    inputs: tuple[Spec, ...]
    mapped: int = 0

    def __call__(self, *arrays: Array | None) -> tuple[Array, ...] | None:
        """The gradient of each input, or None if the framework is to compute them.

        `arrays` are those that the rule keeps, and then a cotangent or None for each output.
        """
        result = self.remote.call(self.rule.method, self.rule.arguments(self.inputs, self.mapped, *arrays))
        if result is None:
            return None
        return tuple(map(in_dtype, self.inputs, result if isinstance(result, tuple) else [result]))

    @property
    def results(self) -> tuple[Spec, ...]:
        return self.inputs

    def over(self, size: int) -> "Backward":
        """The same for `size` items at once, along a new first dimension of every array."""
        inputs = tuple(Spec((size, *spec.shape), spec.dtype) for spec in self.inputs)
        return dataclasses.replace(self, inputs=inputs, mapped=self.mapped + 1)

    def refuse(self, what: str) -> UnsupportedDerivativeError:
        return refusal(self.rule.method, what)


def refusal(op: str, what: str) -> UnsupportedDerivativeError:
    return UnsupportedDerivativeError(
        f"{op}: {what} not supported. gradwire computes first derivatives in reverse mode; "
        "use the framework's own ops for this part"
    )


def in_dtype(spec: Spec, gradient: Array) -> Array:
    """Under mixed precision an op's outputs, and so its gradient, may be wider than its input."""
    if gradient.dtype == spec.dtype:
        return gradient
    with np.errstate(over="ignore"):
        round_into(rounded := np.empty(spec.shape, spec.dtype), gradient)
    return rounded
