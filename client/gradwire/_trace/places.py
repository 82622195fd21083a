"""The user's line that tracing has reached, and the errors that name it."""

import contextvars
import dis
import functools
import linecache
import sys
from types import FrameType
from typing import NamedTuple

from gradwire_proto.errors import GradwireError, InvalidArgumentError, UnsupportedError

_LIBRARIES = ("gradwire", "numpy", "scipy", "sklearn", "contextlib")

# The client's method that is tracing, with which each error starts.
call_name = contextvars.ContextVar("call_name", default="")


class UntraceableError(UnsupportedError, TypeError):
    """The loss does something that a graph cannot."""


class UnknownValueError(UntraceableError):
    """Python needs a value that differs from item to item, or from call to call of one trace."""


class Place(NamedTuple):
    file: str
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"at {self.file}, line {self.line}" + (f": {source}" if source else "")


def user_frame(skip: int = 0) -> FrameType:
    """The innermost frame that is not a library's. The search starts `skip` frames above the caller."""
    frame = sys._getframe(skip + 1)
    while _is_library(frame.f_globals.get("__name__")) and frame.f_back:
        frame = frame.f_back
    return frame


def instruction_of(frame: FrameType) -> str:
    """The name of the bytecode instruction that it is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def outermost_library_frame() -> FrameType:
    """That of the function which the user's code called, if that was written in Python."""
    frame, user = sys._getframe(1), user_frame()
    while frame.f_back and frame.f_back is not user:
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=1024)
def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def at_user_line(kind: type[GradwireError], message: str) -> GradwireError:
    name = call_name.get()
    message = message.removeprefix(f"{name}: ")  # a transform and the client's method for it have the same name
    return kind(f"{name}{': ' if name else ''}{message}\n  {Place.of(user_frame())}")


def misuse(message: str) -> GradwireError:
    return at_user_line(InvalidArgumentError, message)


def untraceable(what: str, advice: str, kind: type[UntraceableError] = UntraceableError) -> GradwireError:
    return at_user_line(kind, f"{what}; {advice}")
