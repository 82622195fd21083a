"""The gradients: for each, how a call is laid out as a stack of items, and its formula."""

from gradwire_graph.rules.base import Plan, once_per_plan
from gradwire_server.ops import cholesky, determinant, fill_diagonal, inverse, lu_unpack, qr, reductions, solve
from gradwire_server.ops.base import Op
from gradwire_server.ops.layout import Layout

OPS: dict[str, Op] = {
    "inverse_grad": inverse.OP,
    "lu_unpack_grad": lu_unpack.OP,
    "qr_grad": qr.OP,
    "reduce_grad": reductions.OP,
    "fill_diagonal_grad": fill_diagonal.OP,
    "solve_grad": solve.GENERAL,
    "solve_triangular_grad": solve.TRIANGULAR,
    "cholesky_grad": cholesky.OP,
    "det_grad": determinant.DET,
    "slogdet_grad": determinant.SLOGDET,
}


@once_per_plan
def layout_of(plan: Plan) -> Layout:
    if plan.op not in OPS:
        return Layout.of_whole(plan)
    return OPS[plan.op].layout(plan) if plan.result_bytes else Layout.of_nothing(plan)
