"""The gradients: for each, how a call is laid out as a stack of items, and its formula."""

import functools

from gradwire_proto.rules.base import Plan
from gradwire_server.ops import fill_diagonal, inverse, lu_unpack, qr, reductions
from gradwire_server.ops.base import Op
from gradwire_server.ops.layout import Layout

OPS: dict[str, Op] = {
    "inverse_grad": inverse.OP,
    "lu_unpack_grad": lu_unpack.OP,
    "qr_grad": qr.OP,
    "reduce_grad": reductions.OP,
    "fill_diagonal_grad": fill_diagonal.OP,
}


@functools.lru_cache(maxsize=4096)
def layout_of(plan: Plan) -> Layout:
    return OPS[plan.op].layout(plan) if plan.result_bytes else Layout.of_nothing(plan)
