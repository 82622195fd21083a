"""Writes to parts of an array. They wait to be made in one step, so that filling n rows takes linear time."""

import functools
import math
from typing import TypeAlias

import numpy as np

from gradwire._trace.arrays.tracer import located_trace
from gradwire._trace.recorder.sizes import fits
from gradwire_graph.checks import Shape
from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.indexing import Paste
from gradwire_graph.ops.shape_ops import Slice, Window
from gradwire_proto.dtypes import Array

# The positions that it has along each axis of an array.
Part: TypeAlias = tuple[range, ...]

# A part that is this share of the array is written at once.
_LARGE = 1 / 8


class Edits:
    """An array, and new values for parts of it that do not overlap."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._patches: dict[int, tuple[Part, Node]] = {}
        self._count = 0

    def read(self, part: Part) -> Node:
        overlapping = self._overlapping(part)
        if not overlapping:
            return sliced(self._node, part)
        outer, patch = self._patches[overlapping[0]]
        if inner := _relative(part, outer):
            return sliced(patch, inner)
        if (inside := self._inside(part, overlapping)) is None:
            return sliced(self.whole(), part)
        self.write(part, merged := _pasted(sliced(self._node, part), inside))  # the next read finds it in one piece
        return merged

    def write(self, part: Part, value: Node) -> None:
        """The value has the part's shape, which is not empty."""
        overlapping = self._overlapping(part)
        if overlapping and (inner := _relative(part, outer := self._patches[overlapping[0]][0])):
            self._patches[overlapping[0]] = outer, _pasted(self._patches[overlapping[0]][1], [(inner, value)])
            return
        if self._inside(part, overlapping) is None:
            self.whole()
        for number in overlapping:
            self._patches.pop(number, None)
        is_large = not self._patches and value.spec.size >= _LARGE * self._node.spec.size and not self._count
        if is_large or not fits(self._node.spec.size, itemsize=4):  # then there is no room for `_owners`
            self._node = _pasted(self._node, [(part, value)])
            return
        self._count += 1
        self._patches[self._count], self._owners[_slices(part)] = (part, value), self._count

    def whole(self) -> Node:
        if patches := list(self._patches.values()):
            self._node, self._patches = _pasted(self._node, patches), {}
            for part, _ in patches:
                self._owners[_slices(part)] = 0
        return self._node

    @functools.cached_property
    def _owners(self) -> Array:
        """For each element, the number of the patch that has it, or 0."""
        return np.zeros(self._node.shape, np.int32)

    def _overlapping(self, part: Part) -> list[int]:
        if not self._patches or not (owners := self._owners[_slices(part)]).any():
            return []
        return [number for number in np.unique(owners).tolist() if number]

    def _inside(self, part: Part, numbers: list[int]) -> list[tuple[Part, Node]] | None:
        """These patches as parts of the part, if they all lie within it."""
        patches = [(_relative(inner, part), value) for inner, value in map(self._patches.__getitem__, numbers)]
        inside = [(inner, value) for inner, value in patches if inner]
        return inside if len(inside) == len(patches) else None


def whole_of(shape: Shape) -> Part:
    return tuple(map(range, shape))


def shape_of(part: Part) -> Shape:
    return tuple(map(len, part))


def sliced(x: Node, part: Part) -> Node:
    return x if part == whole_of(x.shape) else beside(Slice(*_window(part), shape_of(part)), x)


def beside(op: Op, *inputs: Node) -> Node:
    """Records a step in the graph of its inputs, which may be that of an enclosing scope."""
    trace, graph = located_trace(), inputs[0].graph
    trace.visible(inputs[0])  # raises if it has escaped
    graph.origin = trace.graph.origin
    return trace.record(op, inputs, graph)[0]


def _pasted(x: Node, patches: list[tuple[Part, Node]]) -> Node:
    if patches[0][0] == whole_of(x.shape):
        return patches[0][1]
    return beside(Paste.at([_window(part) for part, _ in patches]), x, *[value for _, value in patches])


def _window(part: Part) -> Window:
    return Window(
        tuple([run.start if run else 0 for run in part]), tuple([run.step if len(run) > 1 else 1 for run in part])
    )


def _slices(part: Part) -> tuple[slice, ...]:
    return _window(part).slices(shape_of(part))


def _relative(inner: Part, outer: Part) -> Part | None:
    """Where one part lies in another, if it lies within it."""
    runs = []
    for run, whole in zip(inner, outer, strict=True):
        if run[0] not in whole or run[-1] not in whole or (len(run) > 1 and run.step % whole.step):
            return None
        first, last = whole.index(run[0]), whole.index(run[-1])
        step = (last - first) // max(len(run) - 1, 1) or 1
        runs.append(range(first, last + int(math.copysign(1, step)), step))
    return tuple(runs)
