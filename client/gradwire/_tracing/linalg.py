"""Products, factorisations and solves."""

from typing import Any, NamedTuple

import numpy as np

from gradwire._tracing.reductions import inexact
from gradwire._tracing.shapes import reshaped, rows_of, with_common_batch
from gradwire._tracing.trace import Place, untraceable
from gradwire._tracing.tracer import Tracer, common_dtype, lift, step, steps, supports
from gradwire_graph.rules.program import OP
from gradwire_proto.dtypes import EXACT
from gradwire_proto.errors import InvalidArgumentError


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
        raise InvalidArgumentError(f"{OP}: matmul: shapes {a.shape} and {b.shape} do not match\n  {Place.of_user()}")
    dtype, columns = common_dtype(a, b), b.shape[-1:] if b.ndim > 1 else ()
    # BLAS has no integers. Doubles hold their products exactly, up to 2**53.
    a, b = (inexact(lift(each, dtype)) for each in (a, b))
    if b.ndim <= 2:  # one product, however many matrices a has
        out, shape = step("matmul", rows_of(a), b if columns else b[:, None]), a.shape[:-1] + columns
    else:
        out = step("matmul", *with_common_batch(a if a.ndim > 1 else a[None], b))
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
supports("linalg.inv")(lambda a: step("inverse", inexact(a)))
supports("linalg.det")(lambda a: step("det", inexact(a)))
supports("linalg.slogdet")(lambda a: SlogdetResult(*steps("slogdet", inexact(a))))


@supports("linalg.cholesky")
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    return _cholesky(inexact(a).mT.conj()).mT.conj() if upper else step("cholesky", inexact(a))


@supports("linalg.qr")
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise untraceable(f"qr's mode {mode!r} is not supported", "use 'reduced', 'complete' or 'r'")
    factors = QRResult(*steps("qr", inexact(a), complete=mode == "complete"))
    return factors.R if mode == "r" else factors


def solved(op: str, a: Any, b: Any, **options: bool) -> Any:
    """As in NumPy 2, b is a vector only if it has one dimension."""
    a, b = inexact(a), inexact(b)
    a, b = (lift(each, common_dtype(a, b)) for each in (a, b))
    if b.ndim == 1:
        return solved(op, a, b[:, None], **options)[..., 0]
    return step(op, *with_common_batch(a, b), **options)


supports("linalg.solve")(lambda a, b: solved("solve", a, b))
