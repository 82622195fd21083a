"""The gradients of solving A X = B, for a general or a triangular A."""

from gradwire_graph.rules.base import Plan
from gradwire_server.ops import factors
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack
from gradwire_server.ops.layout import Layout, Signature


def layout(plan: Plan) -> Layout:
    a, out = plan.results
    if out.size == 0:
        return Layout.of_nothing(plan)
    square = a.shape[-2:]
    columns = out.shape[-2:] if len(out.shape) == len(a.shape) else (square[0], 1)
    inputs = {"a": square, "out": columns, "out_grad": columns}
    return Layout.of(plan, inputs, square, columns, params=tuple(plan.params.values()), temporaries=8)


def general(be: Primitives, signature: Signature, a: Stack, x: Stack, dx: Stack) -> Outcome:
    """dB = A⁻ᴴ dX, and dA = −dB Xᴴ."""
    lu = factors.LU.of(be, a)
    db = lu.solve(be, dx, adjoint=True)
    return Outcome((be.matmul(db, x, adjoint_b=True, alpha=-1.0), db), lu.faults(be))


def triangular(be: Primitives, signature: Signature, a: Stack, x: Stack, dx: Stack) -> Outcome:
    """The same, with dA kept to A's triangle."""
    (lower,) = signature.params
    db, faults = factors.solve_triangular(be, a, dx, lower, adjoint=True)
    da = be.matmul(db, x, adjoint_b=True, alpha=-1.0)
    return Outcome((be.xp.where(factors.triangle(be, a.shape[1], lower), da, be.xp.zeros((), da.dtype)), db), faults)


def _explain(plan: Plan, item: int, fault: int) -> str:
    return factors.singular(plan.results[0].shape[:-2], item, fault)


GENERAL = Op(layout, general, _explain)
TRIANGULAR = Op(layout, triangular, _explain)
