"""Rewrites that make a graph smaller. They run while it is differentiated, so each keeps derivatives as well as values.

None changes what becomes of NaN or inf, which is why 0·x and x − x stay as they are.
"""

from collections.abc import Sequence

import numpy as np

from gradwire_graph.graph import OPS, Node, Op, Rewrite, infer
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.linalg import Matmul
from gradwire_graph.ops.reductions import FrobeniusNorm, Reduction
from gradwire_graph.ops.shape_ops import Broadcast, Concatenate, Reshape, Slice, Transpose
from gradwire_graph.ops.sources import Constant, value_of
from gradwire_proto.dtypes import FLOAT64, compute_dtype
from gradwire_server.compiler.tasks import SHORT

# Each multiplication rounds, so higher powers are left to `pow`.
MAX_EXPONENT = 16


def fold_constants(op: Op, *inputs: Node) -> Node | None:
    for node in inputs:
        if not isinstance(node.op, Constant):
            return None
    (spec,) = infer(op, *[node.spec for node in inputs])
    with np.errstate(all="ignore"):
        return inputs[0].graph.constant(op.evaluate(*[node.op.evaluate() for node in inputs]), spec.dtype)


def broadcast_last(op: Op, *inputs: Node) -> Node | None:
    """f(broadcast(x)) is broadcast(f(x)), which computes each value once."""
    if not any(isinstance(node.op, Broadcast) for node in inputs):
        return None
    (spec,) = infer(op, *[node.spec for node in inputs])
    return op(*map(unbroadcast, inputs)).broadcast_to(spec.shape) if spec.size else None


def times_one(op: Op, a: Node, b: Node) -> Node | None:
    """Not for complex numbers, where 1·(inf + 0i) has a NaN in it."""
    if a.is_complex:
        return None
    if value_of(b) == 1:
        return a
    return b if value_of(a) == 1 else None


def double_negative(op: Op, x: Node) -> Node | None:
    return x.inputs[0] if x.op == op else None


def size_of_negative(op: Op, x: Node) -> Node | None:
    return op(x.inputs[0]) if x.op.name == "negative" else None


def known_condition(op: Op, condition: Node, a: Node, b: Node) -> Node | None:
    if (known := value_of(condition)) is None:
        return None
    return (a if known else b).broadcast_to(np.broadcast_shapes(a.shape, b.shape))


def whole_power(op: Op, x: Node, y: Node) -> Node | None:
    exponent = value_of(y)
    if exponent is None or exponent.imag or not exponent.real.is_integer() or not 0 < abs(exponent) <= MAX_EXPONENT:
        return None
    return repeated_product(x, int(exponent.real))


def repeated_product(x: Node, exponent: int) -> Node:
    """By squaring. The reciprocal comes first, so that nothing overflows unless the result does."""
    if exponent < 0:
        return repeated_product(1 / x, -exponent)
    if exponent == 1:
        return x
    square = OPS["square"]()(repeated_product(x, exponent // 2))
    return square * x if exponent % 2 else square


def squared_norm(op: Op, norm: Node) -> Node | None:
    """A sum of squares overflows only if the result does, so it needs neither the norm's scaling nor its root.

    It also has the second derivative at 0 that the root would hide.
    """
    if isinstance(norm.op, Reshape) and (squares := squared_norm(op, norm.inputs[0])):
        return squares.reshape(norm.shape)
    if not isinstance(norm.op, FrobeniusNorm) and norm.op.name != "absolute":
        return None
    (x,) = norm.inputs
    squares = op(x.real) + op(x.imag) if x.is_complex else op(x)
    return squares.reduce("sum", *norm.op.axes) if isinstance(norm.op, FrobeniusNorm) else squares


def norm_times_itself(op: Op, a: Node, b: Node) -> Node | None:
    return squared_norm(OPS["square"](), a) if a is b and a.dtype.kind == "f" else None


def merge_broadcasts(op: Broadcast, x: Node) -> Node | None:
    return unbroadcast(x).broadcast_to(op.dims) if isinstance(x.op, Broadcast) or op.dims == x.shape else None


def merge_reshapes(op: Reshape, x: Node) -> Node | None:
    if op.dims == x.shape:
        return x
    return x.inputs[0].reshape(op.dims) if isinstance(x.op, Reshape) else None


def merge_transposes(op: Transpose, x: Node) -> Node | None:
    if isinstance(x.op, Transpose):
        return x.inputs[0].transpose(tuple([x.op.axes[axis] for axis in op.axes]))
    moved = [axis for axis in op.axes if x.shape[axis] != 1]
    return x.reshape(tuple([x.shape[axis] for axis in op.axes])) if moved == sorted(moved) else None


def whole_slice(op: Slice, x: Node) -> Node | None:
    return x if op.dims == x.shape and not any(op.starts) else None


def move_of_scalar(op: Op, x: Node) -> Node | None:
    """However an array of one repeated value is rearranged, it is that value, broadcast."""
    scalar = unbroadcast(x)
    if scalar.shape or (scalar is x and not isinstance(x.op, Constant)):
        return None
    return scalar.broadcast_to(infer(op, x.spec)[0].shape)


def keep_batch(op: Reshape, product: Node) -> Node | None:
    """Small matrices that were joined for one product stay apart, so that it fuses with the work on each."""
    if not isinstance(product.op, Matmul) or len(product.shape) != 2 or not isinstance(product.inputs[0].op, Reshape):
        return None
    (a,), b = product.inputs[0].inputs, product.inputs[1]
    if b.shape[0] == 1 and a.shape[-1:] != (1,):  # the reshape that made columns of them has been merged away
        a = a.reshape((*a.shape, 1))
    if len(a.shape) < 3 or a.shape[-1] != b.shape[0] or max(a.shape[-2], *b.shape) > SHORT:
        return None
    return (a @ b.broadcast_to(a.shape[:-2] + b.shape)).reshape(op.dims)


def sum_of_columns(op: Reduction, x: Node) -> Node | None:
    """The columns are added as they are computed, and need not be put together first."""
    if not isinstance(x.op, Concatenate) or x.op.axis not in op.axes or not are_columns(x.op, x.inputs):
        return None
    if x.dtype.kind not in "fc":
        return None
    # Over other axes too, the sum may be long, and its terms must then keep their digits.
    dtype = x.dtype if len(op.axes) == 1 else compute_dtype(x.dtype, FLOAT64)
    first, *others = [column.astype(dtype) for column in x.inputs]
    return op(sum(others, first)).astype(x.dtype)


def are_columns(op: Concatenate, parts: Sequence[Node]) -> bool:
    """Whether they are a few, and each takes one place along the axis, as in `np.stack`."""
    return 1 < len(parts) <= SHORT and all(part.shape[op.axis] == 1 for part in parts)


def unbroadcast(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Broadcast) else x


def joined(*tables: dict[str, list[Rewrite]]) -> dict[str, list[Rewrite]]:
    """One table, in which the rules of an earlier table are tried first."""
    rules: dict[str, list[Rewrite]] = {}
    for table in tables:
        for name, own in table.items():
            rules.setdefault(name, []).extend(own)
    return rules


RULES = joined(
    {name: [broadcast_last, fold_constants] for name, op in OPS.items() if issubclass(op, Elementwise)},
    {
        "multiply": [times_one, norm_times_itself],
        "negative": [double_negative],
        "absolute": [size_of_negative],
        "where": [known_condition],
        "power": [whole_power],
        "square": [squared_norm],
        "sum": [sum_of_columns],
        "broadcast": [merge_broadcasts],
        "reshape": [merge_reshapes, move_of_scalar, keep_batch],
        "transpose": [merge_transposes, move_of_scalar],
        "slice": [whole_slice, move_of_scalar],
    },
)
