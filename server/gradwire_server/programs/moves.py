"""Steps that only move or convert values."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradwire_graph.rules.steps import Shape
from gradwire_proto import dtypes
from gradwire_proto.spec import Spec
from gradwire_server.ops.base import Primitives, Stack
from gradwire_server.programs.graph import Graph, Lowered, Node, storage_dtype


def cast(graph: Graph, x: Node, dtype: str) -> Lowered:
    stored = storage_dtype(np.dtype(dtype))
    # The compiler rounds to 16 bits. By way of float32, a double would be rounded twice.
    rounded_later = stored != np.dtype(dtype) and x.dtype in dtypes.REAL
    return [x if rounded_later else x.cast(stored)], lambda g: [g]


def broadcast(graph: Graph, x: Node, dims: Shape) -> Lowered:
    return [x.broadcast(dims)], lambda g: [g]


def reshape(graph: Graph, x: Node, dims: Shape) -> Lowered:
    return [x.reshape(dims)], lambda g: [g.reshape(x.shape)]


def transpose(graph: Graph, x: Node, axes: Shape) -> Lowered:
    return [x.transpose(axes)], lambda g: [g.transpose(tuple(np.argsort(axes).tolist()))]


def take_slice(graph: Graph, x: Node, starts: Shape, steps: Shape, dims: Shape) -> Lowered:
    index, shape = (*map(_slice, starts, steps, dims), ...), x.shape

    def scatter(be: Primitives, g: Stack) -> Stack:
        dx = be.xp.zeros(shape, g.dtype)
        dx[index] = g
        return dx

    # A copy lets the source go, and keeps every array aligned for the kernels.
    out = graph.one(lambda be, a: be.copy(a[index]), [x], Spec(dims, x.dtype))
    return [out], lambda g: [graph.one(scatter, [g], x.spec)]


def concatenate(graph: Graph, *parts: Node, axis: int) -> Lowered:
    ends, shape = list(itertools.accumulate(part.shape[axis] for part in parts)), parts[0].shape
    spec = Spec((*shape[:axis], ends[-1], *shape[axis + 1 :]), parts[0].dtype)
    filled = [part for part in parts if part.spec.size]

    def pullback(g: Node) -> Sequence[Node]:
        pieces: list[Node] = []
        for part, end in zip(parts, ends, strict=True):
            starts = tuple((end - part.shape[axis]) * (each == axis) for each in range(len(shape)))
            pieces.extend(take_slice(graph, g, starts, (1,) * len(shape), part.shape)[0])
        return pieces

    return [graph.one(lambda be, *arrays: be.xp.concatenate(list(arrays), axis=axis), filled, spec)], pullback


def band(graph: Graph, rows: int, columns: int, first: int, last: int) -> Lowered:
    first, last = (max(-rows, min(offset, columns)) for offset in (first, last))

    def run(be: Primitives) -> Stack:
        row, column = be.xp.arange(rows)[:, None], be.xp.arange(columns)
        return (row + first <= column) & (column <= row + last)

    spec = Spec((rows, columns), dtypes.BOOL)
    return [graph.one(run, [], spec, 2 * spec.nbytes + 16 * (rows + columns))], lambda g: []


def _slice(start: int, step: int, count: int) -> slice:
    step = step if count > 1 else 1
    stop = start + count * step
    return slice(start, None if stop < 0 else stop, step)
