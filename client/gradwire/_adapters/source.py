"""The function behind a wrapped program, for a framework that runs one trace many times."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gradwire._trace.state.reports import Sharing, definition_of
from gradwire._trace.state.reuse import HasEncoding, Reusable, are_alike, reusable

_Program = TypeVar("_Program", bound=HasEncoding)

UNDER_VMAP = Sharing(
    "wrap: the function",
    "under vmap it is traced once for all the items",
    "with a seed for each item as an argument",
    "pass what each item reads as an argument",
)
UNDER_JIT = Sharing(
    "wrap: the function",
    "in compiled code one trace must serve its results and their derivatives",
    "with a seed as an argument",
    "pass what changes as an argument",
)


class Source(Generic[_Program]):
    def __init__(
        self, function: Callable[..., Any], arguments: Callable[[], list[Any]], trace: Callable[[], _Program]
    ) -> None:
        """`arguments` gives those that are not tensors."""
        self.trace, self._function, self._arguments = trace, function, arguments
        self._latest: Reusable[_Program] | None = None

    def steady(self, sharing: Sharing) -> _Program:
        """The program as the function would be traced now. It is an error if two traces in a row would differ."""
        if (latest := self._latest) is None or latest.first_change():
            sharing = sharing._replace(place=definition_of(self._function))
            roots = [("fn", self._function), *[("an argument", each) for each in self._arguments()]]
            latest = first = reusable(sharing, roots, self.trace)
            if first.own_change:  # which is harmless if it has only filled a cache, or counted its calls
                latest = reusable(sharing, roots, self.trace)
                if not are_alike(first.traced, latest.traced):
                    raise sharing.error(first.own_change)
            self._latest = latest
        return latest.traced
