"""Finds the calls in which another library rejected a stand-in, as `json.dumps` and `pd.concat` do.

Such an error never passes through gradwire, and a function that catches it takes a path that it would not take locally.
So each call that looks at a stand-in's type is watched. Its frame shows afterwards whether it returned or raised.
"""

import contextlib
import contextvars
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from gradwire._trace.bytecode.running import has_returned
from gradwire._trace.user_code.places import SourcePlace, call_name, has_refusal, package_of, warn_at

# xarray is not among them, since it can hold a tracer. What `logging` catches changes no result.
_WATCHED = {"numpy", "scipy", "sklearn", "pandas", *sys.stdlib_module_names} - {"contextlib", "functools", "logging"}
_ADVICE = "compute this with NumPy's functions on arrays, as from to_numpy(), or return the value and do it outside"


class _LibraryCall(NamedTuple):
    frame: FrameType  # of the library's function that the user called
    place: SourcePlace
    has_values: bool = False  # if it was given real values, an error of its own is one that it would raise locally

    @property
    def is_cleared(self) -> bool:
        return self.has_values or has_returned(self.frame)

    def __str__(self) -> str:
        return f"{self.frame.f_code.co_qualname} of {package_of(self.frame)} was given a traced value"


_calls: contextvars.ContextVar[list[_LibraryCall] | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def rejections_told() -> Iterator[None]:
    """A caught error gives only a warning, since the library might have raised it for the real value too."""
    calls: list[_LibraryCall] = []
    token = _calls.set(calls)
    try:
        yield
    except (TypeError, AttributeError) as error:
        if calls and not calls[-1].is_cleared and type(error).__module__ == "builtins":
            error.add_note(f"{calls[-1]}; {_ADVICE}\n  {calls[-1].place}")
        raise
    finally:
        _calls.reset(token)
    for call in calls:
        if not call.is_cleared and not has_refusal():
            what = f"{call} and raised an error, which the function caught, so it may differ from a local run"
            message = f"{call_name.get()}: {what}; {_ADVICE}\n  {call.place}"
            warn_at(call.place, message)


def watch_call(frame: FrameType, *, has_values: bool = False) -> None:
    """This frame has looked at a stand-in's type or for an attribute that it lacks, or has been given its values."""
    if (calls := _calls.get()) is None or package_of(frame) not in _WATCHED:
        return
    while frame.f_back and package_of(frame.f_back) in _WATCHED:
        frame = frame.f_back
    caller, is_generator = frame.f_back, frame.f_code.co_flags & inspect.CO_GENERATOR
    if caller is None or package_of(caller) in ("gradwire", "xarray") or is_generator:
        return
    if not calls or calls[-1].frame is not frame:
        calls[:] = [call for call in calls if not call.is_cleared]  # a frame keeps its arrays alive
        calls.append(_LibraryCall(frame, SourcePlace.of(caller), has_values))
    elif has_values:
        calls[-1] = calls[-1]._replace(has_values=True)
