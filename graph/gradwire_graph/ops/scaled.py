"""Numbers as a mantissa and a power of two, for products whose partial results would overflow or underflow."""

from gradwire_graph.graph import Node
from gradwire_graph.ops.elementwise import Exponent, Ldexp, clip, largest_part, partwise
from gradwire_graph.ops.shape_ops import Concatenate
from gradwire_proto.dtypes import INT32, INT64

# This many mantissas, each between 1/2 and √2 in size, multiply without leaving float32's range.
_BLOCK = 64
# Any mantissa times a larger power of two than this is 0 or inf.
_MAX_POWER = 4096


def split(x: Node) -> tuple[Node, Node]:
    """The mantissa, and the power as int64."""
    power = Exponent()(largest_part(x)).astype(INT64)
    return scale(x, -power), power


def scale(x: Node, power: Node) -> Node:
    power = clip(power, -_MAX_POWER, _MAX_POWER).astype(INT32)
    return partwise(lambda part: Ldexp()(part, power), x)


def scaled_product(x: Node, axis: int) -> tuple[Node, Node]:
    """The product along an axis, which is kept and must not be negative, as a mantissa and a power."""
    mantissa, power = split(x)
    total_power = power.reduce("sum", axis, keepdims=True)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    while (length := mantissa.shape[axis]) != 1:
        blocks = max(1, -(-length // _BLOCK))
        block = -(-length // blocks)
        if padding := blocks * block - length:
            mantissa = Concatenate(axis)(mantissa, x.graph.full((*before, padding, *after), 1, x.dtype))
        mantissa, power = split(mantissa.reshape((*before, blocks, block, *after)).reduce("prod", axis + 1))
        total_power += power.reduce("sum", axis, keepdims=True)
    return mantissa, total_power
