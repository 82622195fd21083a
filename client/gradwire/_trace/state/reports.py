"""The words for a function that is traced once, and needed to be run each time."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire._trace.state.watches import Kind, Watch
from gradwire._trace.user_code.places import SourcePlace, UntraceableError, call_name, remembered, user_frame, warn_at
from gradwire_proto.errors import GradwireError


class Sharing(NamedTuple):
    """A way in which one run of a function stands for several, or for one that may not happen."""

    subject: str  # such as "scan: the body"
    why: str  # such as "it is traced once for all the turns"
    for_draws: str  # how to use gradwire.random here
    for_state: str  # what to do in place of changing state
    place: SourcePlace | None = None  # if that is not the user's current line

    def error(self, change: Watch | None) -> GradwireError:
        """With no change, the function has given two results, and the cause was not found."""
        message, name = self._message(change), call_name.get()
        prefix = f"{name}: " if name and not message.startswith(f"{name}: ") else ""
        return remembered(UntraceableError(f"{prefix}{message}\n  {self.place or SourcePlace.of(user_frame())}"))

    def warn(self, change: Watch) -> None:
        warn_at(self.place, self._message(change))

    def _message(self, change: Watch | None) -> str:
        draws = f"use gradwire.random, {self.for_draws}"
        if change is None:
            what = "gives another result each time that it runs, as it would with an unseeded random generator"
            return f"{self.subject} {what}, but {self.why}; {draws}"
        if change.is_random:
            return f"{self.subject} draws random numbers from `{change.path}`, but {self.why}; {draws}"
        verb = "advances" if change.kind is Kind.ITERATOR else "changes"
        return f"{self.subject} {verb} `{change.path}`, but {self.why}; {self.for_state}"


def definition_of(function: Callable[..., Any]) -> SourcePlace | None:
    """For a call that is made far from any line of the user's."""
    while type(function) is functools.partial:
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code and SourcePlace(code.co_filename, code.co_firstlineno)
