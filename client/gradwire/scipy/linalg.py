"""`scipy.linalg`, with batches as in `numpy.linalg`."""

import functools
from typing import Any

import numpy as np

from gradwire import functions
from gradwire._trace.arrays.tracer import common_dtype, has_tracer, lift, step, steps
from gradwire._trace.transforms.scan import scan
from gradwire._trace.user_code.places import invalid_in_numpy
from gradwire.numpy import _decompositions
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._decompositions import adjoint, eigh_by, from_lower, least_squares
from gradwire.numpy._eig import complex_eig, real_with
from gradwire.numpy._shapes import broadcast, flat, iota, reshaped
from gradwire.scipy._mirror import fallback, mirrors
from gradwire_graph.checks import Shape
from gradwire_graph.ops.decompositions import Eigh, EighByDriver, LuFactor
from gradwire_graph.ops.linalg import LuUnpack
from gradwire_graph.ops.matrix_functions import Expm, Logm, Sqrtm
from gradwire_proto.dtypes import INT32

__getattr__ = fallback("linalg")
_mirror = mirrors("linalg")


@_mirror
def inv(a: Any) -> Any:
    return np.linalg.inv(lift(a))


@_mirror
def det(a: Any) -> Any:
    return np.linalg.det(lift(a, common_dtype(lift(a), np.ones(1))))  # SciPy's is always in double precision


@_mirror
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.norm(lift(a), ord, axis, keepdims)


@_mirror
def solve(a: Any, b: Any, lower: bool = False, *, assume_a: str | None = None, transposed: bool = False) -> Any:
    """As in SciPy, a matrix that is assumed to have a structure is read only in part."""
    a, kind = lift(a), (assume_a or "general").replace("positive definite", "pos")
    if kind == "pos":
        return cho_solve(cho_factor(a.mT if transposed else a, lower != transposed), lift(b))
    bands = {
        "diagonal": (0, 0),
        "tridiagonal": (1, 1),
        "upper triangular": (0, a.shape[-1]),
        "lower triangular": (a.shape[-1], 0),
    }
    if kind[:3] == "sym" and a.dtype.kind == "c":
        half = np.tril(a, -1) if lower else np.triu(a, 1)
        a = half + half.mT + np.tril(np.triu(a))
    elif kind[:3] in ("sym", "her"):
        a = from_lower(a if lower else adjoint(a))
    elif kind in bands:
        a = np.triu(np.tril(a, bands[kind][1]), -bands[kind][0])
    return np.linalg.solve(a.mT if transposed else a, lift(b))


@_mirror
def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False) -> Any:
    return functions.solve_triangular(a, b, trans, lower, unit_diagonal)


@_mirror
def solve_banded(l_and_u: tuple[int, int], ab: Any, b: Any) -> Any:
    """It is solved as a dense matrix."""
    (below, above), bands = l_and_u, lift(ab)
    n = bands.shape[-1]
    offsets = [k for k in range(-below, above + 1) if abs(k) < n]
    diagonals = [np.diag(bands[above - k, max(k, 0) : n + min(k, 0)], k) for k in offsets]
    return np.linalg.solve(functools.reduce(np.add, diagonals), lift(b))


@_mirror
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    """It is solved as one system with an unknown for each element, so it suits small matrices."""
    a, b, q = map(lift, (a, b, q))
    left, right = (np.eye(len(x), dtype=x.dtype, like=x) for x in (a, b))
    return reshaped(np.linalg.solve(np.kron(a, right) + np.kron(left, b.T), flat(q)), q.shape)


@_mirror
def cholesky(a: Any, lower: bool = False) -> Any:
    return np.linalg.cholesky(lift(a)) if lower else adjoint(np.linalg.cholesky(adjoint(lift(a))))


@_mirror
def cho_factor(a: Any, lower: bool = False) -> tuple[Any, bool]:
    return cholesky(lift(a), lower), lower


@_mirror
def cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> Any:
    factor = lift(c_and_lower[0]) if c_and_lower[1] else adjoint(lift(c_and_lower[0]))
    columns = lift(b)[:, None] if np.ndim(b) == 1 else lift(b)
    x = functions.solve_triangular(factor, functions.solve_triangular(factor, columns, lower=True), "C", lower=True)
    return x[..., 0] if np.ndim(b) == 1 else x


@_mirror
def lu(a: Any, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Any, ...]:
    packed, order = steps(LuFactor(), inexact(a))
    (lower, upper), places = steps(LuUnpack(), packed), np.argsort(order)
    if permute_l:
        return np.take_along_axis(lower, places[..., None], -2), upper
    p = lift(places, INT32) if p_indices else lift(places[..., None] == iota(order.shape[-1]), packed.real.dtype)
    return p, lower, upper


@_mirror
def lu_factor(a: Any) -> tuple[Any, Any]:
    packed, order = steps(LuFactor(), inexact(a))
    return packed, _swaps_for(order, min(packed.shape[-2:]))


@_mirror
def lu_solve(lu_and_piv: tuple[Any, Any], b: Any, trans: int = 0) -> Any:
    packed, columns = lift(lu_and_piv[0]), lift(b)[:, None] if np.ndim(b) == 1 else lift(b)
    order = _order_from(lu_and_piv[1], packed.shape[-2])
    by_l = functools.partial(functions.solve_triangular, packed, trans=trans, lower=True, unit_diagonal=True)
    by_u = functools.partial(functions.solve_triangular, packed, trans=trans)

    def in_order(x: Any, rows: Any) -> Any:
        rank = max(x.ndim, rows.ndim + 1)
        x, rows = (each[(None,) * (rank - each.ndim)] for each in (x, lift(rows)[..., None]))
        return np.take_along_axis(x, rows, -2)

    x = in_order(by_l(by_u(columns)), np.argsort(order)) if trans else by_u(by_l(in_order(columns, order)))
    return x[..., 0] if np.ndim(b) == 1 else x


def _swaps_for(order: Any, count: int) -> Any:
    """LAPACK's pivots: the row that each row in turn was swapped with."""
    rows = iota(order.shape[-1])

    def swap(current: Any, turn: Any) -> tuple[Any, Any]:
        other = np.argmax(current == np.take(order, turn, -1)[..., None], -1)
        return _swapped(current, turn, other), lift(other, INT32)

    return np.moveaxis(scan(swap, broadcast(rows, order.shape), iota(count))[1], 0, -1)


def _order_from(pivots: Any, n: int) -> Any:
    """The rows in the order that LAPACK's pivots leave them in."""
    swaps = np.moveaxis(lift(pivots) if has_tracer(pivots) else np.asarray(pivots), -1, 0)
    if len(swaps) != n:
        raise invalid_in_numpy(f"lu_solve: there are {len(swaps)} pivots for a matrix of order {n}")
    start = broadcast(iota(n), (*swaps.shape[1:], n))
    return scan(lambda order, pair: (_swapped(order, *pair), None), start, (iota(n), swaps))[0]


def _swapped(order: Any, row: Any, other: Any) -> Any:
    rows, other = iota(order.shape[-1]), other[..., None]
    return np.take_along_axis(order, np.where(rows == row, other, np.where(rows == other, row, rows)), -1)


@_mirror
def qr(a: Any, *, mode: str = "full") -> Any:
    q, r = np.linalg.qr(lift(a), {"economic": "reduced", "full": "complete", "r": "complete"}.get(mode, mode))  # type: ignore[call-overload]
    return (r,) if mode == "r" else (q, r)


@_mirror
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Any = None,
    driver: str | None = None,
) -> Any:
    """With b = L Lᴴ, the generalised problem is the plain one for L⁻¹ a L⁻ᴴ."""
    subset = () if subset_by_index is None else tuple(map(int, subset_by_index))
    if subset and not 0 <= subset[0] <= subset[1] < np.shape(a)[-1]:
        raise ValueError(f"Requested eigenvalue indices are not valid: {subset}, for order {np.shape(a)[-1]}")
    op = Eigh() if eigvals_only else _eigh_op(driver, bool(lower), subset, is_generalised=b is not None)
    if b is None:
        w, v = eigh_by(op, a, lower)
    else:
        a, b = (lift(each) if lower else adjoint(lift(each)) for each in (a, b))
        whiten = functools.partial(functions.solve_triangular, np.linalg.cholesky(b), lower=True)
        w, v = eigh_by(op, whiten(adjoint(whiten(from_lower(a)))), lower=True)
        v = whiten(v, "C")
    chosen = slice(subset[0], subset[1] + 1) if subset else slice(None)
    return w[..., chosen] if eigvals_only else (w[..., chosen], v[..., chosen])


def _eigh_op(driver: str | None, lower: bool, subset: Shape, *, is_generalised: bool) -> Eigh:
    """Each driver gives the vectors signs of its own. A generalised one ends with the plain one of the same suffix."""
    usual = "evr" if not is_generalised else "evx" if subset else "evd"
    return EighByDriver(driver.replace("gv", "ev") if driver else usual, lower, subset)


@_mirror
def eigvalsh(a: Any, b: Any = None, *, lower: bool = True, subset_by_index: Any = None) -> Any:
    return eigh(a, b, lower=lower, eigvals_only=True, subset_by_index=subset_by_index)


@_mirror
def eig(a: Any) -> Any:
    """Unlike NumPy's, the values are always complex."""
    w, v = complex_eig(x := lift(a))
    return w, v if x.dtype.kind == "c" else real_with(w, v)


@_mirror
def eigvals(a: Any) -> Any:
    return complex_eig(a).eigenvalues


@_mirror
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return _decompositions.svd(a, full_matrices, compute_uv)


@_mirror
def svdvals(a: Any) -> Any:
    return _decompositions.svd(a, compute_uv=False)


@_mirror
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    relative = _decompositions.rounding_of(inexact(a)) if rtol is None else rtol
    inverse, rank, _ = _decompositions.pseudo_inverse(a, relative, 0 if atol is None else atol)
    return (inverse, rank) if return_rank else inverse


@_mirror
def lstsq(a: Any, b: Any, cond: Any = None, *, lapack_driver: str | None = None) -> Any:
    x, residuals, rank, s = least_squares(a, b, -1 if cond is None else cond, one_residual_is_scalar=True)
    return (x, flat(x)[:0], rank, None) if lapack_driver == "gelsy" else (x, residuals, rank, s)


@_mirror
def polar(a: Any, side: str = "right") -> tuple[Any, Any]:
    if side not in ("right", "left"):
        raise ValueError("`side` must be either 'right' or 'left'")
    u, _, vh = _decompositions.svd(a, full_matrices=False)
    unitary = u @ vh
    return unitary, adjoint(unitary) @ lift(a) if side == "right" else lift(a) @ adjoint(unitary)


@_mirror
def expm(A: Any) -> Any:
    return step(Expm(), inexact(A))


@_mirror
def sqrtm(A: Any) -> Any:
    return step(Sqrtm(), inexact(A))


@_mirror
def logm(A: Any) -> Any:
    return step(Logm(), inexact(A))


@_mirror
def block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(lift(each)) for each in arrs]
    dtype, batch = common_dtype(*blocks), np.broadcast_shapes(*[block.shape[:-2] for block in blocks])
    out = np.zeros((*batch, *np.sum([block.shape[-2:] for block in blocks], 0)), dtype, like=blocks[0])
    row = column = 0
    for block in blocks:
        out[..., row : row + block.shape[-2], column : column + block.shape[-1]] = block
        row, column = row + block.shape[-2], column + block.shape[-1]
    return out


@_mirror
def toeplitz(c: Any, r: Any = None) -> Any:
    column = np.atleast_1d(lift(c))
    row = np.conjugate(column) if r is None else np.atleast_1d(lift(r))
    batch, m, n = np.broadcast_shapes(column.shape[:-1], row.shape[:-1]), column.shape[-1], row.shape[-1]
    values = np.concatenate([broadcast(row, (*batch, n))[..., :0:-1], broadcast(column, (*batch, m))], -1)
    return values[..., iota(m)[:, None] - iota(n) + (n - 1)]
