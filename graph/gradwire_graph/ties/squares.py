"""The square of a root is smooth where the root is not. So (‖x‖ / c)² gets the derivatives of Σx² / c²."""

from typing import NamedTuple

from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.graph import Function, Graph, Node, Op, Step, apply, where
from gradwire_graph.ops.elementwise import Cast
from gradwire_graph.ops.indexing import Gather
from gradwire_graph.ops.reductions import FrobeniusNorm
from gradwire_graph.ops.shape_ops import Broadcast, Diagonal, Reshape, Slice, Transpose
from gradwire_graph.ops.sources import value_of
from gradwire_graph.subgraph import HigherOrder
from gradwire_graph.ties.pinned import pinned
from gradwire_proto.dtypes import REAL


class _Root(NamedTuple):
    """A node that equals factor·√square. Both broadcast to its shape."""

    factor: Node
    square: Node


def without_squared_roots(function: Function) -> Function:
    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, HigherOrder):
            return graph.add(op if isinstance(op, CustomVjp) else op.with_functions(without_squared_roots), inputs)
        out, *others = step = graph.add(op, inputs)
        if others or out.dtype not in REAL:
            return step
        if smooth := _squared(out, roots):
            return (pinned(out, smooth),)
        if root := _new_root(out) or _scaled_root(out, roots):
            roots[out] = root
        return step

    roots: dict[Node, _Root] = {}
    with Graph() as graph:
        return graph.finish_as_copy(function, add)


def _new_root(out: Node) -> _Root | None:
    one = out.graph.constant(1, out.dtype)
    match out.op.name, out.inputs:
        case "sqrt", [x]:
            return _Root(one, x)
        case "power", [x, exponent] if value_of(exponent) == 0.5:
            return _Root(one, x)
        case "hypot", [a, b]:
            return _Root(one, a * a + b * b)
        case "absolute", [x]:
            return _Root(one, (x.conj() * x).real)
        case _, [x] if isinstance(out.op, FrobeniusNorm):
            return _Root(one, (x.conj() * x).real.reduce("sum", *out.op.axes))
    return None


def _scaled_root(out: Node, roots: dict[Node, _Root]) -> _Root | None:
    """For a step that only scales, masks or moves a root."""
    op = out.op
    match op.name, out.inputs:
        case "multiply" | "divide", [x, scale] if x in roots:
            return _Root(op(roots[x].factor, scale), roots[x].square)
        case "multiply", [scale, x] if x in roots:
            return _Root(scale * roots[x].factor, roots[x].square)
        case "negative", [x] if x in roots:
            return _Root(-roots[x].factor, roots[x].square)
        case "where", [condition, x, zero] if x in roots and value_of(zero) == 0:
            return _masked(condition, roots[x])
        case "where", [condition, zero, x] if x in roots and value_of(zero) == 0:
            return _masked(~condition, roots[x])
        case _, [x, *index] if x in roots and isinstance(op, _MOVES):
            return _Root(*[op(part.broadcast_to(x.shape), *index) for part in roots[x]])
    return None


def _masked(kept: Node, root: _Root) -> _Root:
    return _Root(where(kept, root.factor, 0), where(kept, root.square, 0))


def _squared(out: Node, roots: dict[Node, _Root]) -> Node | None:
    """The step without its root, if it is an even power of one."""
    match out.op.name, out.inputs:
        case "square", [x] if x in roots:
            return _product(roots[x], roots[x])
        case "multiply", [x, y] if x in roots and y in roots and roots[x].square is roots[y].square:
            return _product(roots[x], roots[y])
        case "power", [x, y] if x in roots and (exponent := value_of(y)) and exponent.real % 2 == 0:
            return apply("power", _product(roots[x], roots[x]), exponent.real / 2)
    return None


def _product(a: _Root, b: _Root) -> Node:
    return a.factor * b.factor * a.square


_MOVES = Broadcast, Cast, Diagonal, Gather, Reshape, Slice, Transpose
