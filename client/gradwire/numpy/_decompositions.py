"""Eigenvalues, singular values, and what is computed from them."""

from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, step, steps
from gradwire._trace.concrete.undecided import truth_of, undecided
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import invalid_in_numpy
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._eig import EigResult
from gradwire.numpy._shapes import broadcast, flat
from gradwire_graph.checks import Shape
from gradwire_graph.ops.decompositions import Eigh, EighByDriver, FromLower, Svd
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.ops.pseudo_inverse import PseudoInverse, Residuals
from gradwire_proto.dtypes import INT32


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def adjoint(a: Any) -> Any:
    return np.conjugate(a).mT


def from_lower(a: Any) -> Any:
    """The Hermitian matrix that has the same lower triangle."""
    x = step(FromLower(), inexact(a))
    return np.tril(x, -1) + adjoint(np.tril(x, -1)) + np.tril(np.triu(x)).real


def _as_read(a: Any, hermitian: bool) -> Any:
    """Of a matrix that is said to be Hermitian, NumPy reads the lower triangle."""
    return from_lower(a) if hermitian else inexact(a)


def eigh_by(op: Eigh, a: Any, lower: bool) -> EigResult:
    return EigResult(*steps(op, step(FromLower(), inexact(a) if lower else adjoint(inexact(a)))))


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@supports("linalg.eigh")
def _eigh(a: Any, UPLO: str = "L") -> EigResult:
    return eigh_by(Eigh() if _is_lower(UPLO) else EighByDriver("evd", lower=False), a, _is_lower(UPLO))


supports("linalg.eigvalsh")(lambda a, UPLO="L": eigh_by(Eigh(), a, _is_lower(UPLO)).eigenvalues)


@supports("linalg.svd")
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    x = _as_read(a, hermitian)
    factors = SVDResult(*steps(Svd(bool(full_matrices and compute_uv) and len(set(x.shape[-2:])) > 1), x))
    return factors if compute_uv else factors.S


supports("linalg.svdvals")(lambda x: svd(x, compute_uv=False))


def pseudo_inverse(a: Any, relative: Any, absolute: Any = 0) -> tuple[Any, Any, Any]:
    """Also gives the rank and the singular values. Those at or below the cutoff count as zero."""
    s = svd(a := inexact(a), compute_uv=False)
    kept = s > _cutoff(s, relative, absolute)
    return step(PseudoInverse(), broadcast(a, kept.shape[:-1] + a.shape[-2:]), kept), np.sum(kept, -1), s


def rounding_of(a: Any) -> float:
    """The usual cutoff, as a share of the largest singular value."""
    return float(max(a.shape[-2:]) * np.finfo(a.dtype).eps)


def _cutoff(s: Any, relative: Any, absolute: Any) -> Any:
    """It has no derivative, so a tie for the largest value is no kink."""
    relative, absolute = (lift(each, s.dtype)[..., None] for each in (relative, absolute))
    return absolute + relative * np.max(step(StopGradient(), s), -1, keepdims=True, initial=0)


@supports("linalg.pinv")
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    x = _as_read(a, hermitian)
    return pseudo_inverse(x, rcond if rcond is not None else rounding_of(x) if rtol is None else rtol)[0]


@supports("linalg.matrix_rank")
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    x = np.atleast_2d(_as_read(A, hermitian))
    relative = 0 if tol is not None else rounding_of(x) if rtol is None else rtol
    return pseudo_inverse(x, relative, 0 if tol is None else tol)[1]


def least_squares(a: Any, b: Any, rcond: Any, *, one_residual_is_scalar: bool) -> tuple[Any, Any, Any, Any]:
    dtype = common_dtype(inexact(a), inexact(b))
    a, b = lift(a, dtype), lift(b, dtype)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise invalid_in_numpy(f"lstsq: a has shape {a.shape} and b {b.shape}; expected (m, n), and (m,) or (m, k)")
    eps = float(np.finfo(dtype).eps)
    inverse, rank, s = pseudo_inverse(a, rounding_of(a) if rcond is None else np.where(lift(rcond) < 0, eps, rcond))
    x = inverse @ b
    squares = np.sum(abs(b - a @ x) ** 2, 0)
    residuals = squares if one_residual_is_scalar else flat(squares)
    return x, _if_overdetermined(residuals, rank, a.shape), lift(rank, INT32), s


supports("linalg.lstsq")(lambda a, b, rcond=None: least_squares(a, b, rcond, one_residual_is_scalar=False))


def _if_overdetermined(residuals: Any, rank: Any, shape: Shape) -> Any:
    """There are none unless the matrix is tall and its columns are independent."""

    def decide() -> Any:
        is_full = truth_of(rank == shape[1])
        if is_full is None:
            return step(Residuals(), residuals, rank == shape[1])
        return residuals if is_full else flat(residuals)[:0]

    return undecided(residuals, decide) if shape[0] > shape[1] else flat(residuals)[:0]
