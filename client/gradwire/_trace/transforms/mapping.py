"""A function applied to every item of a batch. Outside a trace it is a loop on NumPy."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._arguments import integer
from gradwire._trace.arrays.tracer import lift
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.state.bodies import checked_body
from gradwire._trace.state.reports import Sharing
from gradwire._trace.transforms.staging import Flat, Type, named_after, stage, static_values, without_labels, zeros
from gradwire._trace.trees import Structure, flatten
from gradwire._trace.user_code.places import misuse
from gradwire_graph.subgraph import with_outputs
from gradwire_graph.transforms import Vmap
from gradwire_proto.dtypes import BOOL
from gradwire_proto.spec import Spec

_ITEMS = Sharing(
    "vmap: the function",
    "it is traced once for all the items",
    "with a key for each item as an argument, from gradwire.random.split",
    "pass what each item reads as an argument, and return what it finds",
)


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """`fun`, applied to each item along an axis of its arguments, with the results stacked.

    `in_axes` is an axis for all the arguments, or a tuple with one for each. None shares an argument among the items,
    and a tree gives each part of an argument its own axis. Keyword arguments are mapped along their first axis.
    `out_axes` says in the same way where the results have that axis.
    """

    @named_after("vmap", fun)
    def mapped_fun(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        positional, keywords = structure.children
        axes = _axes(in_axes, positional, "in_axes", "like the arguments") + [0] * keywords.size
        trees = zip([*range(len(args)), *kwargs], positional.children + keywords.children, strict=True)
        names = [f"argument {key}{path}" for key, tree in trees for path in tree.paths()]
        mapped = {i: _moved(names[i], leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        given = None if axis_size is None else integer("vmap", "axis_size", axis_size)
        size = common_length("vmap", {names[index]: x for index, x in mapped.items()}, "axis_size", given)

        def on_item(*rows: Any) -> Any:
            replaced = dict(zip(mapped, rows, strict=False))
            args, kwargs = structure.build([replaced.get(index, leaf) for index, leaf in enumerate(leaves)])
            return fun(*args, **kwargs)

        def on_every_item(*rows: Any) -> Any:
            shared = [(names[index], leaf) for index, leaf in enumerate(leaves) if index not in mapped]
            functions = [("an argument", each) for each in static_values(structure)]
            return checked_body(_ITEMS, [("fun", fun), *shared, *functions], lambda: on_item(*rows))

        if current_trace():
            stacks, outputs, varies = _traced(on_every_item, [*mapped.values()], size)
        else:
            stacks, outputs, varies = _on_numpy(on_item, [*mapped.values()], size)
        results = []
        for index, axis in enumerate(_axes(out_axes, outputs, "out_axes", "like the result")):
            name = f"the result{outputs.paths()[index]}" if axis != 0 else ""
            if axis is None and varies(index):
                raise misuse(f"vmap: out_axes is None for {name}, which differs from item to item")
            results.append(stacks[index][0] if axis is None else _moved(name, stacks[index], 0, axis))
        return outputs.build(results)

    return mapped_fun


def common_length(transform: str, arrays: Mapping[str, Any], option: str, given: int | None) -> int:
    """Of the first axis of every array, by its name. The transform's `option` may have given it too."""
    lengths = {} if given is None else {option: given}
    for name, array in arrays.items():
        if not np.ndim(array):
            raise misuse(f"{transform}: {name} is a scalar, so it has no rows")
        lengths[name] = len(array)
    if not lengths:
        raise misuse(f"{transform}: there is no array to go along; give one, or give {option}")
    (first, length), *others = lengths.items()
    for name, other in others:
        if other != length:
            raise misuse(f"{transform}: the lengths differ: {length} for {first}, and {other} for {name}")
    if length < 0:
        raise misuse(f"{transform}: {option} is {length}; it cannot be negative")
    return length


def rows_of(arrays: Sequence[Any], length: int) -> list[list[Any]]:
    """With no rows, one of zeros stands in, so that the function shows the shapes of its results."""
    arrays = [np.asarray(x) if length else np.zeros((1, *x.shape[1:]), x.dtype) for x in arrays]
    return [[x[index] for x in arrays] for index in range(length or 1)]


def stacked(name: str, trees: Sequence[Any], length: int) -> tuple[list[Any], Structure]:
    """The results for `rows_of`, stacked leaf by leaf."""
    structure = flatten(trees[0])[1]
    items = [structure.leaves_of(tree, name, "like the first") for tree in trees]
    return [np.stack(column)[:length] for column in zip(*items, strict=True)], structure


# The stacked leaves, their structure, and whether the leaf of some number differs from item to item.
_Mapped = tuple[list[Any], Structure, Callable[[int], bool]]


def _on_numpy(on_item: Callable[..., Any], arrays: list[Any], size: int) -> _Mapped:
    stacks, structure = stacked("vmap: a result", [on_item(*rows) for rows in rows_of(arrays, size)], size)
    return stacks, structure, lambda index: len({item.tobytes() for item in stacks[index]}) > 1


def _traced(on_item: Callable[..., Any], arrays: list[Any], size: int) -> _Mapped:
    # The op learns the size from its inputs.
    flat, mapped = Flat(on_item), [lift(without_labels(x)) for x in arrays] or [zeros(Spec((size,), BOOL))]
    staged = stage(flat, [Type(Spec(x.shape[1:], x.dtype)) for x in mapped])

    def varies(index: int) -> bool:
        function = staged.closure.subgraph(list(staged.closure.captures)).function
        return any(read < len(mapped) for read in with_outputs(function, [index])[1])

    return staged.apply(functools.partial(Vmap, mapped=len(mapped)), mapped), flat.structure, varies


def _axes(axes: Any, structure: Structure, name: str, why: str) -> list[int | None]:
    """One for each leaf."""
    parts = structure.parts_of(axes, f"vmap: {name}", why, lambda axis: isinstance(axis, int | np.integer | None))
    return [None if axis is None else integer("vmap", name, axis) for axis, part in parts for _ in range(part.size)]


def _moved(name: str, x: Any, source: int, destination: int) -> Any:
    if not -np.ndim(x) <= (axis := source or destination) < np.ndim(x):
        raise misuse(f"vmap: {name} has shape {np.shape(x)}, so it has no axis {axis}; None shares it among the items")
    return np.moveaxis(x, source, destination) if axis else x
