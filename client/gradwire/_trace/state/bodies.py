"""The check of a loop's body or a branch: that tracing it once does what running it would.

A function that leaves its state as it was needs nothing more. Any other is run a second time. If that gives other
steps or numbers, its state reaches its result, which is an error. If it changes nothing further, it has filled a cache
or seeded a generator, which is harmless. What is left is a count or a log that comes out wrong.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradwire._trace.arrays.tracer import lift, located_trace
from gradwire._trace.bytecode.names import Use
from gradwire._trace.state.packages import is_library, package_of
from gradwire._trace.state.reports import Sharing
from gradwire._trace.state.snapshot import Roots, Snapshot
from gradwire._trace.state.watches import Kind, Watch, likeliest_cause
from gradwire._trace.trees import flatten
from gradwire._trace.user_code.places import UntraceableError, forget, frames_in_trace, module_of
from gradwire_graph.graph import Node

_Result = TypeVar("_Result")


def checked_body(sharing: Sharing, roots: Roots, run: Callable[[], _Result], *, may_not_run: bool = False) -> _Result:
    """What `run` gives. An assignment is the same however often it is made, so it matters only if it `may_not_run`."""
    use = Use.ASSIGNED if may_not_run else Use.UPDATED
    before = Snapshot(roots, use)
    result = run()
    changes = before.changes()
    if not changes and not before.may_hide_state:
        return result

    read, repeated = _keys(Snapshot(roots, Use.READ).watches), _keys(changes)
    if before.may_hide_state or not read.isdisjoint(repeated):
        between = Snapshot(roots, use)
        if not _repeats_itself(run, result):
            raise sharing.error(likeliest_cause([each for each in changes if each.key in read]))
        repeated = _keys(between.changes()) | (repeated - read)

    for change in changes:
        if change.kind is Kind.GENERATOR and change.key in repeated:  # two draws may agree by chance
            raise sharing.error(change)
    for change in changes:
        is_tested = before.looks_up or change.kind is Kind.VARIABLE
        is_cache = change.key in read and is_tested and change.was_only_filled()
        if change.is_users_data and (change.key in repeated or (may_not_run and not is_cache)):
            # A traced value that has escaped is an error at the line that uses it.
            if not change.holds_tracer() and change.key in _read_by_callers(package_of(roots[0][1])):
                raise sharing.error(change)
            sharing.warn(change)
    return result


def _keys(watches: Sequence[Watch]) -> set[Hashable]:
    return {watch.key for watch in watches}


def _repeats_itself(run: Callable[[], Any], result: Any) -> bool:
    """The second run has the same scope and arguments, so a step that it repeats gives the same node."""
    first = [lift(leaf)._node for leaf in flatten(result)[0]]
    try:
        second = [lift(leaf)._node for leaf in flatten(run())[0]]
    except Exception as error:  # as when an iterator has run out
        if isinstance(error, UntraceableError):
            forget(error)
        return False
    return len(first) == len(second) and _same_values(first, second)


def _same_values(first: Sequence[Node], second: Sequence[Node]) -> bool:
    """Nodes may differ only in that an equal array has been made again."""
    inputs = located_trace()._inputs()
    pairs = list(zip(first, second, strict=True))
    compared = set(pairs)
    while pairs:
        a, b = pairs.pop()
        if a is b:
            continue
        behind = inputs.behind(a), inputs.behind(b)
        if (a.op, a.spec, len(behind[0])) != (b.op, b.spec, len(behind[1])):
            return False
        if not behind[0] and not _same_source(inputs.sources.get(a), inputs.sources.get(b)):
            return False
        if a.inputs and a.graph.steps[a.number].index(a) != b.graph.steps[b.number].index(b):
            return False
        pairs += (new := set(zip(*behind, strict=True)) - compared)
        compared |= new
    return True


def _same_source(a: Any, b: Any) -> bool:
    if type(a) is type(b) is np.ndarray:
        return bool(a.tobytes() == b.tobytes())
    return type(a) is type(b) is bytes and a == b


def _read_by_callers(package: str) -> set[Hashable]:
    """The state that the traced functions around this one read themselves, and so may go on to use."""
    frames = [("", frame) for frame in frames_in_trace() if not is_library(module_of(frame), package)]
    return _keys(Snapshot(frames, Use.READ, into_functions=False).watches)
