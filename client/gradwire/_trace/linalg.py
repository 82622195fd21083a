"""Products, factorisations and solves."""

from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.places import at_user_line, untraceable
from gradwire._trace.reductions import inexact
from gradwire._trace.shapes import reshaped, rows_of, with_common_batch
from gradwire._trace.tracer import Tracer, common_dtype, lift, step, steps, supports
from gradwire_graph.graph import Op
from gradwire_graph.ops.linalg import Cholesky, Det, Inverse, Matmul, Qr, Slogdet, Solve
from gradwire_proto.dtypes import EXACT
from gradwire_proto.errors import InvalidArgumentError

_MATMUL = Matmul()


class QRResult(NamedTuple):
    Q: Tracer
    R: Tracer


class SlogdetResult(NamedTuple):
    sign: Tracer
    logabsdet: Tracer


@supports("matmul", "linalg.matmul")
def _matmul(x1: Any, x2: Any) -> Tracer:
    a, b = lift(x1), lift(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise at_user_line(InvalidArgumentError, f"matmul: shapes {a.shape} and {b.shape} do not match")
    dtype, columns = common_dtype(a, b), b.shape[-1:] if b.ndim > 1 else ()
    # BLAS has no integers. Doubles hold their products exactly, up to 2**53.
    if not a.dtype == b.dtype == dtype or dtype in EXACT:
        a, b = (inexact(lift(each, dtype)) for each in (a, b))
    if b.ndim <= 2:  # one product, however many matrices a has
        out, shape = step(_MATMUL, rows_of(a), b if columns else reshaped(b, (*b.shape, 1))), a.shape[:-1] + columns
    else:
        out = step(_MATMUL, *with_common_batch(a if a.ndim > 1 else a[None], b))
        shape = out.shape if a.ndim > 1 else out.shape[:-2] + columns
    return lift(reshaped(out, shape), dtype if dtype in EXACT else None)


@supports("dot")
def _dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return _matmul(a, b)
    columns = np.moveaxis(b, -2, -1)
    return reshaped(_matmul(a, rows_of(columns).T), a.shape[:-1] + columns.shape[:-1])


supports("vdot")(lambda a, b: _matmul(np.conjugate(lift(a)).ravel(), lift(b).ravel()))
supports("outer", "linalg.outer")(lambda a, b: lift(a).ravel()[:, None] * lift(b).ravel())
supports("linalg.inv")(lambda a: step(Inverse(), inexact(a)))
supports("linalg.det")(lambda a: step(Det(), inexact(a)))
supports("linalg.slogdet")(lambda a: SlogdetResult(*steps(Slogdet(), inexact(a))))


@supports("linalg.cholesky")
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    return _cholesky(inexact(a).mT.conj()).mT.conj() if upper else step(Cholesky(), inexact(a))


@supports("linalg.qr")
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise untraceable(f"qr's mode {mode!r} is not supported", "use 'reduced', 'complete' or 'r'")
    factors = QRResult(*steps(Qr(complete=mode == "complete"), inexact(a)))
    return factors.R if mode == "r" else factors


def solved(op: Op, a: Any, b: Any) -> Any:
    """As in NumPy 2, b is a vector only if it has one dimension."""
    a, b = inexact(a), inexact(b)
    a, b = (lift(each, common_dtype(a, b)) for each in (a, b))
    if b.ndim == 1:
        return solved(op, a, b[:, None])[..., 0]
    return step(op, *with_common_batch(a, b))


supports("linalg.solve")(lambda a, b: solved(Solve(), a, b))
