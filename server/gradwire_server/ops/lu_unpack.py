"""The gradient of unpacking L and U from the matrix that holds both."""

from gradwire_graph.rules.base import Plan
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack
from gradwire_server.ops.layout import Layout, Signature


def layout(plan: Plan) -> Layout:
    return Layout.of_matrices(plan, ("l_grad", "u_grad"), temporaries=3, moves_only=True)


def formula(be: Primitives, signature: Signature, dl: Stack | None, du: Stack | None) -> Outcome:
    """dA is dL below the diagonal, and dU on and above it."""
    xp = be.xp
    m, n = signature.results[0].shape
    k = min(m, n)
    count = max(1 if grad is None else grad.shape[0] for grad in (dl, du))
    da = xp.zeros((count, m, n), signature.compute)
    if du is not None:
        da[:, :k] = xp.where(xp.arange(k)[:, None] <= xp.arange(n), du, da[:, :k])
    if dl is not None:
        da[:, :, :k] = xp.where(xp.arange(m)[:, None] > xp.arange(k), dl, da[:, :, :k])
    return Outcome((da,))


OP = Op(layout, formula)
