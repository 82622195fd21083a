"""Results whose shape or dtype depends on values, as `lstsq`'s residuals do on the rank.

Learning the values may take a call to the server, so that is put off until something looks at the result.
"""

from collections.abc import Callable, Collection
from typing import Any

from gradwire._trace.arrays.tracer import Tracer, located_trace
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.user_code.places import UnknownValueError, forget


class Undecided:
    def __init__(self, usual: Tracer, decide: Callable[[], Tracer], indifferent: Collection[Any]) -> None:
        self._usual, self._decide, self._indifferent = usual, decide, indifferent

    def settle(self, x: Tracer) -> None:
        """Gives x its node, in the scope that made it."""
        with located_trace().outside(self._usual._node.graph):
            decided = self._decide()
        x._node, x._spec, x._array, x._undecided = decided._node, decided._spec, bool(decided.shape), None

    def argument_for(self, function: Any, x: Tracer) -> Tracer:
        return self._usual if function in self._indifferent else x


def undecided(usual: Tracer, decide: Callable[[], Tracer], indifferent: Collection[Any] = ()) -> Tracer:
    """What `decide` gives. The `indifferent` functions give the same result for `usual`, so they are given that."""
    x = Tracer(usual._node)
    del x._node, x._spec
    x._owned, x._undecided = True, Undecided(usual, decide, indifferent)
    return x


def truth_of(condition: Any) -> bool | None:
    """None if it differs from item to item, or from call to call of one trace."""
    try:
        return bool(concrete(condition))
    except UnknownValueError as error:
        forget(error)
        return None
