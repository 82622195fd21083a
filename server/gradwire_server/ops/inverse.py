"""The gradient of the matrix inverse."""

from gradwire_graph.rules.base import Plan
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack
from gradwire_server.ops.layout import Layout, Signature


def layout(plan: Plan) -> Layout:
    return Layout.of_matrices(plan, ("out", "out_grad"), temporaries=5)


def formula(be: Primitives, signature: Signature, y: Stack, dy: Stack) -> Outcome:
    """dA = −Yᴴ dY Yᴴ"""
    return Outcome((be.matmul(be.matmul(y, dy, adjoint_a=True), y, adjoint_b=True, alpha=-1.0),))


OP = Op(layout, formula)
