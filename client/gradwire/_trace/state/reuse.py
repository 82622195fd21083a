"""A trace that serves later calls, for as long as the state that its function reads stays as it was."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from gradwire._trace.bytecode.names import Use
from gradwire._trace.recorder.recording import Encoded
from gradwire._trace.state.reports import Sharing
from gradwire._trace.state.snapshot import WHOLE_BYTES, Roots, Snapshot
from gradwire._trace.state.watches import Kind, Watch, likeliest_cause


class HasEncoding(Protocol):
    @property
    def encoded(self) -> Encoded: ...


_T = TypeVar("_T", bound=HasEncoding)


class Reusable(NamedTuple, Generic[_T]):
    traced: _T
    watches: list[Watch]
    own_change: Watch | None = None  # what the function has changed of the state that it reads

    def first_change(self) -> Watch | None:
        """None as long as the trace still serves."""
        return self.own_change or next(filter(Watch.has_changed, self.watches), None)


def reusable(sharing: Sharing, roots: Roots, trace: Callable[[], _T]) -> Reusable[_T]:
    """Raises an error if the function draws random numbers, since every call would have the same ones."""
    before = Snapshot(roots, Use.READ)
    traced = trace()
    changes = before.changes()
    if own_changes := [each for each in changes if not each.is_random]:
        return Reusable(traced, [], likeliest_cause(own_changes))

    # The arrays that every call sends anyway can be read whole for a like cost.
    sent = sum([source.nbytes for source in traced.encoded.sources if type(source) is np.ndarray])
    after = Snapshot(roots, Use.READ, WHOLE_BYTES + sent)
    if changes or before.may_hide_state:  # a function that seeds its generator repeats itself
        again = trace()
        draws = [each for each in after.changes() if each.kind is Kind.GENERATOR]
        if draws or not are_alike(traced, again):
            raise sharing.error(likeliest_cause(draws or changes))
    return Reusable(traced, [each for each in after.watches if not each.is_random])


def are_alike(a: HasEncoding, b: HasEncoding) -> bool:
    def arrays(traced: HasEncoding) -> list[bytes]:
        return [source.tobytes() for source in traced.encoded.sources if type(source) is np.ndarray]

    return a.encoded.plan.digest == b.encoded.plan.digest and arrays(a) == arrays(b)
