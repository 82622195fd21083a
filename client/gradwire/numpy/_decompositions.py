"""Eigenvalues, singular values, and what is computed from them."""

from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.dispatch import supports
from gradwire._trace.places import invalid_in_numpy
from gradwire._trace.tracer import common_dtype, lift, step, steps
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._shapes import reshaped
from gradwire_graph.ops.decompositions import Eig, Eigh, FromLower, Svd
from gradwire_proto.dtypes import INT32


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def adjoint(a: Any) -> Any:
    return np.conjugate(a).mT


def _as_read(a: Any, hermitian: bool) -> Any:
    """Of a matrix that is said to be Hermitian, NumPy reads the lower triangle."""
    x = inexact(a)
    return np.tril(x, -1) + adjoint(np.tril(x, -1)) + np.tril(np.triu(x)).real if hermitian else x


@supports("linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> EigResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return EigResult(*steps(Eigh(), step(FromLower(), inexact(a) if UPLO.upper() == "L" else adjoint(inexact(a)))))


supports("linalg.eigvalsh")(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)
supports("linalg.eig")(lambda a: EigResult(*steps(Eig(), inexact(a))))
supports("linalg.eigvals")(lambda a: steps(Eig(), inexact(a))[0])


@supports("linalg.svd")
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    x = _as_read(a, hermitian)
    factors = SVDResult(*steps(Svd(bool(full_matrices and compute_uv) and len(set(x.shape[-2:])) > 1), x))
    return factors if compute_uv else factors.S


supports("linalg.svdvals")(lambda x: svd(x, compute_uv=False))


def pseudo_inverse(a: Any, relative: Any, absolute: Any = 0) -> tuple[Any, Any, Any]:
    """Also gives the rank and the singular values. Those at or below the cutoff count as zero."""
    u, s, vh = svd(a, full_matrices=False)
    kept = s > _cutoff(s, relative, absolute)
    return (adjoint(vh) * np.where(kept, 1 / np.where(kept, s, 1), 0)[..., None, :]) @ adjoint(u), np.sum(kept, -1), s


def rounding_of(a: Any) -> float:
    """The usual cutoff, as a share of the largest singular value."""
    return float(max(a.shape[-2:]) * np.finfo(a.dtype).eps)


def _cutoff(s: Any, relative: Any, absolute: Any) -> Any:
    relative, absolute = (lift(each, s.dtype)[..., None] for each in (relative, absolute))
    return absolute + relative * np.max(s, -1, keepdims=True, initial=0)


@supports("linalg.pinv")
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    x = _as_read(a, hermitian)
    return pseudo_inverse(x, rcond if rcond is not None else rounding_of(x) if rtol is None else rtol)[0]


@supports("linalg.matrix_rank")
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    x = np.atleast_2d(_as_read(A, hermitian))
    relative = 0 if tol is not None else rounding_of(x) if rtol is None else rtol
    return pseudo_inverse(x, relative, 0 if tol is None else tol)[1]


@supports("linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, Any, Any]:
    """A tall matrix always gets its residuals, since their shape cannot wait for its rank."""
    dtype = common_dtype(inexact(a), inexact(b))
    a, b = lift(a, dtype), lift(b, dtype)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise invalid_in_numpy(f"lstsq: a has shape {a.shape} and b {b.shape}; expected (m, n), and (m,) or (m, k)")
    eps = float(np.finfo(dtype).eps)
    inverse, rank, s = pseudo_inverse(a, rounding_of(a) if rcond is None else np.where(lift(rcond) < 0, eps, rcond))
    x = inverse @ b
    squares = np.sum(abs(b - a @ x) ** 2, 0)
    return x, reshaped(squares, (squares.size,))[: squares.size * (len(a) > a.shape[1])], lift(rank, INT32), s
