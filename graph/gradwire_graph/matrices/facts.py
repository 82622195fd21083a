"""What is known of a matrix from the steps that made it, such as that it is triangular or symmetric."""

from typing import NamedTuple

from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.linalg import Cholesky, LuUnpack, Qr
from gradwire_graph.ops.linalg.definite import DefiniteInverse, HermitianProduct
from gradwire_graph.ops.shape_ops import Transpose
from gradwire_graph.ops.sources import diagonals, value_of

# How many steps back a matrix is followed.
_DEPTH = 8


class Facts(NamedTuple):
    """A matrix is its source, perhaps transposed or conjugated, and perhaps with zeros in place of a triangle."""

    source: Node
    is_transposed: bool = False
    is_conjugated: bool = False
    is_lower: bool = False  # it is zero above its diagonal
    is_upper: bool = False  # it is zero below its diagonal


def facts_of(x: Node, depth: int = _DEPTH) -> Facts:
    """What the last few steps that made a matrix say about it. Its graph must not be finished."""
    op = x.op
    if not depth:
        return Facts(x)
    if transposes_matrices(op):
        facts = facts_of(x.inputs[0], depth - 1)
        return facts._replace(is_transposed=not facts.is_transposed, is_lower=facts.is_upper, is_upper=facts.is_lower)
    if op.name == "conjugate":
        facts = facts_of(x.inputs[0], depth - 1)
        return facts._replace(is_conjugated=not facts.is_conjugated)
    if op.name == "where" and x.inputs[1].shape == x.shape and value_of(x.inputs[2]) == 0:
        mask, kept, _ = x.inputs
        if mask is diagonals(x, None, 0):
            return facts_of(kept, depth - 1)._replace(is_lower=True)
        if mask is diagonals(x, 0, None):
            return facts_of(kept, depth - 1)._replace(is_upper=True)
    if isinstance(op, Qr | LuUnpack):
        is_second = x is op.results(*x.inputs)[1]
        return Facts(x, is_lower=isinstance(op, LuUnpack) and not is_second, is_upper=is_second)
    return Facts(x, is_lower=isinstance(op, Cholesky))


def is_symmetric(x: Node, depth: int = _DEPTH) -> bool:
    """Whether it equals its transpose, whatever the inputs are. One number for each matrix counts too."""
    op = x.op
    if set(x.shape[-2:]) <= {1}:
        return True
    if isinstance(op, DefiniteInverse | HermitianProduct):
        return not x.is_complex
    if op.name == "add" and transposes_matrices(x.inputs[1].op) and x.inputs[1].inputs[0] is x.inputs[0]:
        return True
    return depth > 0 and isinstance(op, Elementwise) and all(is_symmetric(each, depth - 1) for each in x.inputs)


def transposes_matrices(op: Op) -> bool:
    rank = len(op.axes) if isinstance(op, Transpose) else 0
    return rank >= 2 and op == Transpose((*range(rank - 2), rank - 1, rank - 2))
