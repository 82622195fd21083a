"""Steps on stacks of matrices."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.spec import Spec
from gradwire_server.ops import factors
from gradwire_server.ops.base import Primitives, Stack
from gradwire_server.programs import moves
from gradwire_server.programs.calls import gradient_call
from gradwire_server.programs.graph import Graph, Lowered, Node, where

# A factorisation's workspace, in copies of its largest argument or result.
_TEMPORARIES = 5


def matmul(graph: Graph, a: Node, b: Node) -> Lowered:
    return [_product(a, b)], lambda g: [_product(g, b, adjoint_b=True), _product(a, g, adjoint_a=True)]


def inverse(graph: Graph, a: Node) -> Lowered:
    def run(be: Primitives, a: Stack) -> Sequence[Stack]:
        lu = factors.LU.of(be, a)
        return lu.inverse(be), lu.faults(be)

    (out,) = _on_stacks(run, [a], [a.spec], factors.singular)
    return [out], lambda g: gradient_call("inverse_grad", {"out": out, "out_grad": g})


def qr(graph: Graph, a: Node, complete: bool) -> Lowered:
    *batch, m, n = a.shape
    k = m if complete else min(m, n)
    specs = Spec((*batch, m, k), a.dtype), Spec((*batch, k, n), a.dtype)
    if n == 0:
        q, r = _band(graph, m, k, 0, 0).cast(a.dtype).broadcast(specs[0].shape), graph.full(specs[1].shape, 0, a.dtype)
    else:
        q, r = _on_stacks(lambda be, a: be.qr(a, complete=complete), [a], specs)
    return [q, r], lambda dq, dr: gradient_call("qr_grad", {"q": q, "r": r, "q_grad": dq, "r_grad": dr})


def lu_unpack(graph: Graph, x: Node) -> Lowered:
    *batch, m, n = x.shape
    k, starts, steps = min(m, n), (0,) * len(x.shape), (1,) * len(x.shape)
    (left,), (top,) = (moves.take_slice(graph, x, starts, steps, (*batch, *dims))[0] for dims in ((m, k), (k, n)))
    lower = where(_band(graph, m, k, -m, -1), left, _band(graph, m, k, 0, 0).cast(x.dtype))
    upper = where(_band(graph, k, n, 0, n), top, 0)
    return [lower, upper], lambda dl, du: gradient_call("lu_unpack_grad", {"l_grad": dl, "u_grad": du, "x": x})


def solve(graph: Graph, a: Node, b: Node) -> Lowered:
    """As `solve_grad`, but the backward pass reuses the factors, and may do without dA."""
    count, n, _ = (stack := a.stacked()).shape
    specs = stack.spec, Spec((count, n), np.int64), Spec(count, bool), Spec(count, bool)
    lu = graph.emit(lambda m, a: factors.LU.of(m.primitives, a), [stack], specs, workspace=3 * a.spec.nbytes)

    def solved(b: Node, adjoint: bool) -> Node:
        def run(be: Primitives, b: Stack, *parts: Stack) -> Sequence[Stack]:
            return factors.LU(*parts).solve(be, b, adjoint=adjoint), factors.LU(*parts).faults(be)

        return _on_stacks(run, [b], [b.spec], factors.singular, lu)[0]

    def pullback(g: Node) -> Sequence[Node]:
        db = solved(g, adjoint=True)
        return _product(-db, out, adjoint_b=True), db

    out = solved(b, adjoint=False)
    return [out], pullback


def solve_triangular(graph: Graph, a: Node, b: Node, lower: bool) -> Lowered:
    n = a.shape[-1]

    def solved(b: Node, adjoint: bool) -> Node:
        run = functools.partial(factors.solve_triangular, lower=lower, adjoint=adjoint)
        return _on_stacks(run, [a, b], [b.spec], factors.singular)[0]

    def pullback(g: Node) -> Sequence[Node]:
        db = solved(g, adjoint=True)
        return where(_band(graph, n, n, *((-n, 0) if lower else (0, n))), _product(-db, out, adjoint_b=True), 0), db

    out = solved(b, adjoint=False)
    return [out], pullback


def cholesky(graph: Graph, a: Node) -> Lowered:
    (out,) = _on_stacks(factors.cholesky, [a], [a.spec], factors.not_positive)
    return [out], lambda g: gradient_call("cholesky_grad", {"out": out, "out_grad": g})


def det(graph: Graph, a: Node) -> Lowered:
    spec = Spec(a.shape[:-2], a.dtype)
    if a.shape[-1] == 0:
        out = [graph.full(spec.shape, 1, a.dtype)]
    else:
        out = _on_stacks(lambda be, a: [factors.LU.of(be, a).det(be)], [a], [spec])
    return out, lambda g: gradient_call("det_grad", {"x": a, "out_grad": g})


def slogdet(graph: Graph, a: Node) -> Lowered:
    specs = Spec(a.shape[:-2], a.dtype), Spec(a.shape[:-2], dtypes.real_dtype(a.dtype))
    if a.shape[-1] == 0:
        out = [graph.full(spec.shape, value, spec.dtype) for spec, value in zip(specs, (1, 0), strict=True)]
    else:
        out = _on_stacks(lambda be, a: factors.LU.of(be, a).slogdet(be), [a], specs)

    def pullback(d_sign: Node | None, d_log: Node | None) -> Sequence[Node | None]:
        if d_log is None and a.dtype in dtypes.REAL:
            return [None]
        return gradient_call("slogdet_grad", {"x": a, "sign_grad": d_sign, "logabsdet_grad": d_log})

    return out, pullback


def _product(a: Node, b: Node, *, adjoint_a: bool = False, adjoint_b: bool = False) -> Node:
    shape = (*a.shape[:-2], a.shape[-1 if adjoint_a else -2], b.shape[-2 if adjoint_b else -1])
    if a.spec.size == 0:
        return a.graph.full(shape, 0, a.dtype)

    def run(be: Primitives, a: Stack, b: Stack) -> Stack:
        (a, flag_a), (b, flag_b) = _untransposed(a, adjoint_a), _untransposed(b, adjoint_b)
        return be.matmul(a, b, adjoint_a=flag_a, adjoint_b=flag_b)

    stacks = a.stacked(), b.stacked()
    spec = Spec((stacks[0].shape[0], *shape[-2:]), a.dtype)
    return a.graph.one(run, stacks, spec, a.spec.nbytes + b.spec.nbytes).reshape(shape)


def _untransposed(a: Stack, adjoint: bool) -> tuple[Stack, bool]:
    """BLAS takes a real transposed view by a flag, which saves its copy."""
    if a.dtype.kind == "f" and a.strides[1] == a.itemsize != a.strides[2]:
        return a.swapaxes(1, 2), not adjoint
    return a, adjoint


def _band(graph: Graph, *options: int) -> Node:
    return moves.band(graph, *options)[0][0]


def _on_stacks(
    run: Callable[..., Sequence[Stack]],
    matrices: Sequence[Node],
    specs: Sequence[Spec],
    explain: Callable[[tuple[int, ...], int, int], str] | None = None,
    others: Sequence[Node] = (),
) -> list[Node]:
    """Runs run(primitives, *matrices, *others), with the batch dimensions of the matrices and results as one."""
    batch, stacks = matrices[0].shape[:-2], [each.stacked() for each in matrices]
    results = matrices[0].graph.emit(
        lambda machine, *arrays: run(machine.primitives, *arrays),
        [*stacks, *others],
        [Spec((stacks[0].shape[0], *spec.shape[len(batch) :]), spec.dtype) for spec in specs],
        workspace=_TEMPORARIES * max(spec.nbytes for spec in (*specs, *[each.spec for each in matrices])),
        explain=functools.partial(explain, batch) if explain else None,
    )
    return [result.reshape(spec.shape) for result, spec in zip(results, specs, strict=True)]
