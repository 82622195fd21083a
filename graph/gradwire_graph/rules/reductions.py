"""The shape rule of `reduce_grad`."""

from gradwire_graph.checks import check_cotangent_dtype, check_dtype
from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# Each kind, and the dtypes that it takes.
KINDS: dict[str, tuple[DType, ...]] = {
    "sum": dtypes.ALL,
    "mean": dtypes.INEXACT,
    "nansum": dtypes.INEXACT,
    "nanmean": dtypes.INEXACT,
    "max": dtypes.REAL,
    "min": dtypes.REAL,
    "amax": dtypes.REAL,
    "amin": dtypes.REAL,
    "prod": dtypes.INEXACT,
    "frobenius_norm": dtypes.INEXACT,
    "logsumexp": dtypes.REAL,
}


def _check(x: Spec, out_grad: Spec, kind: str, axes: tuple[int, ...] | None) -> Verdict:
    if kind not in KINDS:
        raise InvalidArgumentError(f"kind is {kind!r}; expected one of {', '.join(KINDS)}")
    if x.dtype in dtypes.COMPLEX and x.dtype not in KINDS[kind]:
        raise InvalidArgumentError(f"x has dtype {x.dtype}, but {kind} is defined for real numbers only")
    check_dtype("x", x, KINDS[kind])
    check_cotangent_dtype("out_grad", out_grad, "x", x, KINDS[kind])

    axes = check_axes(kind, x.shape, axes)
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    dropped = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
    if out_grad.shape not in (kept, dropped):
        expected = f"{dropped} or {kept}" if axes else f"{dropped}"
        raise InvalidArgumentError(
            f"out_grad has shape {out_grad.shape}; expected {expected}, "
            f"for {kind} over axes {axes} of x with shape {x.shape}"
        )
    unread = ("x",) if kind in ("sum", "mean") else ()
    return Verdict((x,), params={"kind": kind, "axes": axes}, unread=unread)


def check_axes(kind: str, shape: tuple[int, ...], axes: tuple[int, ...] | None) -> tuple[int, ...]:
    axes = sorted_axes(shape, axes)
    if kind in ("max", "min", "amax", "amin"):
        for axis in axes:
            if shape[axis] == 0:
                raise InvalidArgumentError(f"x has shape {shape}, and {kind} of the empty axis {axis} is undefined")
    return axes


def sorted_axes(shape: tuple[int, ...], axes: tuple[int, ...] | None) -> tuple[int, ...]:
    rank = len(shape)
    if axes is None:
        return tuple(range(rank))
    seen: set[int] = set()
    for axis in axes:
        if not -rank <= axis < rank:
            raise InvalidArgumentError(f"axis {axis} is out of range for x with shape {shape}")
        if axis % rank in seen:
            raise InvalidArgumentError(f"axis {axis} is a duplicate: axis {axis % rank} of x is listed twice")
        seen.add(axis % rank)
    return tuple(sorted(seen))


RULE = Rule(_check, tensors=("x", "out_grad"), required=("x", "out_grad"), params=("kind", "axes"), dtypes=dtypes.ALL)
