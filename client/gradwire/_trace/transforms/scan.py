"""A loop whose body is traced and compiled once. Outside a trace it just runs on NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire._arguments import flag, integer
from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift, sample
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.state.bodies import checked_body
from gradwire._trace.state.reports import Sharing
from gradwire._trace.transforms.mapping import common_length, rows_of, stacked
from gradwire._trace.transforms.staging import Type, as_tracer, check_function, stage, without_labels
from gradwire._trace.trees import Structure, flatten
from gradwire._trace.user_code.places import misuse
from gradwire_graph.transforms import Scan
from gradwire_proto.spec import Spec

_TURNS = Sharing(
    "scan: the body",
    "it is traced once for all the turns",
    "with a key for each turn in xs, from gradwire.random.split",
    "keep what changes in the carry, and pass what each turn reads in xs",
)


def scan(
    f: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row of `xs`. Gives the last carry, and the `y`s stacked.

    All three may be trees. The carry must keep its shapes and dtypes, though a Python number may take on any dtype.
    With no `xs`, give `length`. `unroll` changes nothing.
    """
    check_function("scan", f)
    (carries, carry_structure), (rows, row_structure) = flatten(init), flatten(xs)
    names = [f"xs{path}" for path in row_structure.paths()]
    given = None if length is None else integer("scan", "length", length)
    length = common_length("scan", dict(zip(names, rows, strict=True)), "length", given)
    body = _Body(f, carry_structure, row_structure)
    run = _traced if current_trace() else _on_numpy
    carries, ys = run(body, carries, rows, length, flag("scan", "reverse", reverse))
    return carry_structure.build(carries), ys


class _Body:
    """The user's function, from leaves to the leaves of the next carry and the tree to stack."""

    def __init__(self, f: Callable[[Any, Any], Any], carry: Structure, row: Structure) -> None:
        self._f, self.carry, self._row = f, carry, row

    def __call__(self, carries: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], Any]:
        result = self._f(self.carry.build(carries), self._row.build(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise misuse(f"scan: the function returned {flatten(result)[1]}; expected a pair, (carry, y or None)")
        following = self.carry.leaves_of(result[0], "scan: the next carry", "like the first")
        for index, (before, after) in enumerate(zip(carries, following, strict=True)):
            is_tree = after is None or (isinstance(after, list | tuple) and has_tracer(after))
            if is_tree or np.shape(after) != np.shape(before):
                found = f"is {flatten(after)[1]}" if is_tree else f"has shape {np.shape(after)}"
                raise misuse(f"{self.name(index)} {found}; expected shape {np.shape(before)}, like the first")
        return following, result[1]

    def checked(self, carries: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], Any]:
        """For a call that stands for every turn."""
        roots = [("f", self._f), ("the carry", self.carry.build(carries))]
        return checked_body(_TURNS, roots, lambda: self(carries, rows))

    def name(self, index: int) -> str:
        return f"scan: the next carry{self.carry.paths()[index]}"


def _on_numpy(body: _Body, carries: list[Any], xs: list[Any], length: int, reverse: bool) -> tuple[list[Any], Any]:
    state, ys, order = carries, [], slice(None, None, -1 if reverse else 1)
    for rows in rows_of(xs, length)[order]:
        state, y = body(state, rows)
        ys.append(y)
    leaves, structure = stacked("scan: y", ys[order], length)
    return state if length else carries, structure.build(leaves)


def _traced(body: _Body, carries: list[Any], xs: list[Any], length: int, reverse: bool) -> tuple[list[Any], Any]:
    sliced = [lift(without_labels(x)) for x in xs]
    types, count = [Type.of(as_tracer(leaf)) for leaf in carries], len(carries)
    structures: list[Structure] = []

    def turn(*leaves: Tracer) -> list[Any]:
        for leaf, first in zip(leaves, carries, strict=False):
            leaf._began_as_int = type(first) is int
        following, y = body.checked(leaves[:count], leaves[count:])
        following = [*map(as_tracer, following)]
        types[:] = [_settled(body, index, leaves[index], following[index]) for index in range(count)]
        rows, structure = flatten(y)
        structures.append(structure)
        return [*[each.tracer(lift(x, each.spec.dtype)._node) for each, x in zip(types, following, strict=True)], *rows]

    # A Python number takes the dtype of what the body makes of it, and the body is then traced again with that.
    tried = None
    while tried != types:
        tried = list(types)
        staged = stage(turn, [*tried, *[Type(Spec(x.shape[1:], x.dtype)) for x in sliced]])
    firsts = [lift(leaf, each.spec.dtype) for leaf, each in zip(carries, types, strict=True)]
    make = functools.partial(Scan, length=length, carries=count, sliced=len(sliced), reverse=reverse)
    results = staged.apply(make, [*firsts, *sliced])
    return results[:count], structures[-1].build(results[count:])


def _settled(body: _Body, index: int, before: Tracer, after: Tracer) -> Type:
    """The type that a carry must have from the start."""
    dtype = np.result_type(sample(before), sample(after))
    if any(not x._weak and x.dtype != dtype for x in (before, after)):
        raise misuse(
            f"{body.name(index)} has dtype {after.dtype}, but the first has {before.dtype}; cast one with .astype"
        )
    return Type(Spec(before.shape, dtype), before._weak and after._weak, before._array)
