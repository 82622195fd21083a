"""The gradients of reductions.

Every call is brought to items of shape (reduced, inner), so formulas and kernels reduce one axis. The
formulas work in double precision, which keeps counts exact and sums clear of rounding.
"""

import math
from collections.abc import Callable
from typing import Any

from gradwire_graph.rules.base import Plan
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack, widen
from gradwire_server.ops.layout import MAX_FORMULA_CELLS, Layout, Signature
from gradwire_server.ops.product import prod_grad

_SYNONYMS = {"max": "amax", "min": "amin"}


def layout(plan: Plan) -> Layout:
    kind, shape = plan.params["kind"], plan.specs["x"].shape
    reduced = [axis for axis in plan.params["axes"] if shape[axis] > 1]
    # Kept axes after the last reduced one stay innermost, and the other kept axes count the items.
    split = reduced[-1] + 1 if reduced else max(len(shape) - 1, 0)
    order = (*(axis for axis in range(split) if axis not in reduced), *reduced, *range(split, len(shape)))
    item = (math.prod(shape[axis] for axis in reduced), math.prod(shape[split:]))
    temporaries = {"sum": 0, "mean": 1, "prod": 20}.get(kind, 10)
    if kind != "sum" and math.prod(item) > MAX_FORMULA_CELLS:
        temporaries = 0 if plan.specs["x"].dtype == plan.compute else 2  # a kernel's casts in and out
    return Layout.of(
        plan,
        {"x": item if "x" in plan.read else None, "out_grad": (1, item[1])},
        item,
        params=(_SYNONYMS.get(kind, kind),),
        temporaries=temporaries,
        moves_only=kind == "sum",
        order=None if order == tuple(range(len(shape))) else order,
    )


def formula(be: Primitives, signature: Signature, x: Stack | None, g: Stack) -> Outcome:
    (kind,) = signature.params
    if kind == "sum":
        dx = g
    elif kind == "mean":
        dx = _divide(be.xp, widen(be, g), float(signature.results[0].shape[0]))
    else:
        dx = _FORMULAS[kind](be.xp, widen(be, x), widen(be, g))
    return Outcome((dx,))


def _divide(xp: Any, a: Stack, by: Stack) -> Stack:
    """a / by, for a real `by`. Complex division would turn an inf in one part into a NaN in the other."""
    if a.dtype.kind != "c":
        return a / by
    real = a.real / by
    quotient = xp.empty(real.shape, a.dtype)
    quotient.real, quotient.imag = real, a.imag / by
    return quotient


def _share(xp: Any, cells: Stack, g: Stack) -> Stack:
    return xp.where(cells, _divide(xp, g, xp.sum(cells, axis=1, keepdims=True)), 0)


def _amax(xp: Any, x: Stack, g: Stack) -> Stack:
    """The cells that tie for the maximum share g. If a slice has NaNs, they share it."""
    nan = xp.isnan(x)
    ties = x == xp.max(x, axis=1, keepdims=True)
    return _share(xp, xp.where(xp.any(nan, axis=1, keepdims=True), nan, ties), g)


def _frobenius_norm(xp: Any, x: Stack, g: Stack) -> Stack:
    """Re(g)·x/‖x‖, from x over its largest part so that the squares stay in range. 0 where x = 0."""
    size = xp.maximum(xp.abs(x.real), xp.abs(x.imag)) if x.dtype.kind == "c" else xp.abs(x)
    peak = xp.max(size, axis=1, keepdims=True)
    x = _divide(xp, x, peak)
    norm = xp.sqrt(xp.sum(xp.abs(x) ** 2, axis=1, keepdims=True))
    return xp.where(peak == 0, 0, x / norm * g.real)


def _logsumexp(xp: Any, x: Stack, g: Stack) -> Stack:
    """g·softmax(x), from x − max. Cells at +inf share g, and cells at −inf get 0, even if all are."""
    peak = xp.max(x, axis=1, keepdims=True)
    weight = xp.exp(xp.where(x == peak, 0, x - peak))
    dx = weight * (g / xp.sum(weight, axis=1, keepdims=True))
    return xp.where(((x == -math.inf) & (peak == peak)) | ((peak == math.inf) & (x != peak)), 0, dx)


_FORMULAS: dict[str, Callable[[Any, Stack, Stack], Stack]] = {
    "nansum": lambda xp, x, g: xp.where(xp.isnan(x), 0, g),
    "nanmean": lambda xp, x, g: _share(xp, ~xp.isnan(x), g),
    "amax": _amax,
    "amin": lambda xp, x, g: _amax(xp, -x, g),
    "prod": prod_grad,
    "frobenius_norm": _frobenius_norm,
    "logsumexp": _logsumexp,
}

OP = Op(layout, formula)
