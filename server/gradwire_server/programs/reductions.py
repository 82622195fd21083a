"""Reductions, and filling a diagonal."""

import math
from collections.abc import Callable, Sequence

from gradwire_graph.rules.reductions import sorted_axes
from gradwire_graph.rules.steps import Shape
from gradwire_proto import dtypes
from gradwire_proto.spec import Spec
from gradwire_server.ops.base import Primitives, Stack
from gradwire_server.ops.fill_diagonal import Diagonal
from gradwire_server.programs.calls import gradient_call
from gradwire_server.programs.graph import Graph, Lowered, Node, apply, where


def reduce(graph: Graph, x: Node, kind: str, axes: Shape) -> Lowered:
    axes = sorted_axes(x.shape, axes)
    kept = _FORWARD[kind](x, axes)

    def pullback(g: Node) -> Sequence[Node]:
        if kind in ("sum", "mean"):  # a view will do
            g = g.reshape(kept.shape)
            return [(g if kind == "sum" else g / _count(x, axes)).broadcast(x.shape)]
        return gradient_call("reduce_grad", {"x": x, "out_grad": g}, kind=kind, axes=axes)

    return [kept.reshape(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))], pullback


def fill_diagonal(graph: Graph, x: Node, value: Node, offset: int, wrap: bool, batch_dims: int) -> Lowered:
    item = Spec(x.shape[batch_dims:], dtypes.BOOL)

    def spared_cells(be: Primitives) -> Stack:
        cells = be.xp.ones((1, item.size), item.dtype)
        Diagonal.of(item.shape, offset, wrap).zero(cells)
        return cells.reshape(item.shape)

    def pullback(g: Node) -> Sequence[Node]:
        dx = gradient_call("fill_diagonal_grad", {"out_grad": g}, offset=offset, wrap=wrap, batch_dims=batch_dims)
        return [*dx, where(spared, 0, g)]

    spared = graph.one(spared_cells, [], item)
    return [where(spared, x, value)], pullback


def _count(x: Node, axes: Shape) -> float:
    return float(math.prod(x.shape[axis] for axis in axes))


def _nansum(x: Node, axes: Shape) -> Node:
    return where(apply("isnan", x), 0, x).reduce("sum", axes)


def _nanmean(x: Node, axes: Shape) -> Node:
    return _nansum(x, axes) / apply("logical_not", apply("isnan", x)).cast(x.dtype).reduce("sum", axes)


def _frobenius_norm(x: Node, axes: Shape) -> Node:
    """Over the largest cell, so that the squares stay in range."""
    size = apply("absolute", x)
    peak = size.reduce("max", axes)
    scale = where(apply("logical_and", apply("isfinite", peak), apply("greater", peak, 0)), peak, 1)
    return apply("sqrt", apply("square", size / scale).reduce("sum", axes)) * scale


def _logsumexp(x: Node, axes: Shape) -> Node:
    peak = x.reduce("max", axes)
    shift = where(apply("isfinite", peak), peak, 0)
    return apply("log", apply("exp", x - shift).reduce("sum", axes)) + shift


_FORWARD: dict[str, Callable[[Node, Shape], Node]] = {
    "sum": lambda x, axes: x.reduce("sum", axes),
    "mean": lambda x, axes: x.reduce("sum", axes) / _count(x, axes),
    "nansum": _nansum,
    "nanmean": _nanmean,
    **dict.fromkeys(["max", "amax"], lambda x, axes: x.reduce("max", axes)),
    **dict.fromkeys(["min", "amin"], lambda x, axes: x.reduce("min", axes)),
    "prod": lambda x, axes: x.reduce("prod", axes),
    "frobenius_norm": _frobenius_norm,
    "logsumexp": _logsumexp,
}
