"""The shape rule of each kind of step in a program. Each takes its arguments' specs and the step's options."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from gradwire_graph.checks import check_blas_size, check_dtype, check_matrix, check_square, check_tensor
from gradwire_graph.rules import fill_diagonal
from gradwire_graph.rules.base import Verdict
from gradwire_graph.rules.reductions import KINDS, check_axes
from gradwire_proto import dtypes
from gradwire_proto.dtypes import BOOL, COMPLEX, EXACT, INEXACT, REAL, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

Shape = tuple[int, ...]
Options = tuple[tuple[str, Hashable], ...]

_NUMBERS = INEXACT + EXACT[1:]
_ORDERED = REAL + EXACT


class Function(NamedTuple):
    arity: int
    dtypes: tuple[DType, ...]
    result: Callable[[DType], DType] = lambda dtype: dtype


def _each(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS = {
    **_each("add multiply", Function(2, dtypes.ALL)),
    **_each("subtract", Function(2, _NUMBERS)),
    **_each("divide power", Function(2, INEXACT)),
    **_each("negative square", Function(1, _NUMBERS)),
    **_each("exp expm1 log log1p sqrt tanh sin cos", Function(1, INEXACT)),
    **_each("absolute", Function(1, dtypes.ALL, dtypes.real_dtype)),
    **_each("sign", Function(1, REAL + EXACT[1:])),
    **_each("maximum minimum", Function(2, _ORDERED)),
    **_each("equal not_equal", Function(2, dtypes.ALL, lambda _: BOOL)),
    **_each("less less_equal greater greater_equal", Function(2, _ORDERED, lambda _: BOOL)),
    **_each("logical_and logical_or", Function(2, (BOOL,))),
    **_each("logical_not", Function(1, (BOOL,))),
    **_each("isnan isfinite", Function(1, dtypes.ALL, lambda _: BOOL)),
    **_each("where", Function(3, dtypes.ALL)),
    **_each("conjugate", Function(1, COMPLEX)),
    **_each("real imag", Function(1, COMPLEX, dtypes.real_dtype)),
}


def check_step(op: str, arguments: tuple[Spec, ...], options: Options) -> Verdict:
    arity, rule = STEPS[op]
    if arity is not None:
        _check_arity(arguments, arity)
    verdict = rule(*arguments, **dict(options))
    for result in verdict.results:
        check_tensor("the result", result, required=True)
    for argument in arguments if verdict.flops else ():
        check_blas_size("an argument", argument)
    return verdict


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's own refuses shapes that are too large for it, in words about something else."""
    rank = max(map(len, shapes))
    sizes = [set(dims) - {1} for dims in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)]
    if any(len(each) > 1 for each in sizes):
        raise InvalidArgumentError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(max(each, default=1) for each in sizes)


def _elementwise(*arguments: Spec, function: str) -> Verdict:
    arity, allowed, result = FUNCTIONS[function]
    _check_arity(arguments, arity)
    if function == "where":
        check_dtype("the condition", arguments[0], (BOOL,))
    dtype = _one_dtype(*arguments[function == "where" :])
    check_dtype("an argument", arguments[-1], allowed)
    return _gives(broadcast_shapes(*[each.shape for each in arguments]), result(dtype))


def _cast(x: Spec, dtype: str) -> Verdict:
    if x.dtype in COMPLEX and np.dtype(dtype) not in COMPLEX:
        raise InvalidArgumentError(f"a cast from {x.dtype} to {dtype} would drop the imaginary part; take .real first")
    return _gives(x.shape, np.dtype(dtype))


def _broadcast(x: Spec, dims: Shape) -> Verdict:
    if broadcast_shapes(x.shape, dims) != dims:
        raise InvalidArgumentError(f"shape {x.shape} does not broadcast to {dims}")
    return _gives(dims, x.dtype)


def _reshape(x: Spec, dims: Shape) -> Verdict:
    check_tensor("the result", Spec(dims, x.dtype), required=True)
    if math.prod(dims) != x.size:
        raise InvalidArgumentError(f"shape {x.shape} cannot become {dims}")
    return _gives(dims, x.dtype)


def _transpose(x: Spec, axes: Shape) -> Verdict:
    if sorted(axes) != list(range(len(x.shape))):
        raise InvalidArgumentError(f"axes {axes} are not an order of the axes of shape {x.shape}")
    return _gives(tuple(x.shape[axis] for axis in axes), x.dtype)


def _slice(x: Spec, starts: Shape, steps: Shape, dims: Shape) -> Verdict:
    if not len(starts) == len(steps) == len(dims) == len(x.shape) or not all(
        step and (count == 0 or (0 <= start < size and 0 <= start + (count - 1) * step < size))
        for size, start, step, count in zip(x.shape, starts, steps, dims, strict=True)
    ):
        raise InvalidArgumentError(f"starts {starts}, steps {steps} and dims {dims} do not fit shape {x.shape}")
    return _gives(dims, x.dtype)


def _concatenate(*parts: Spec, axis: int) -> Verdict:
    if not parts or not all(0 <= axis < len(part.shape) for part in parts):
        raise InvalidArgumentError(f"expected at least one array, each with an axis {axis}")
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for part in parts:
        if (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise InvalidArgumentError(f"shapes {parts[0].shape} and {part.shape} differ outside axis {axis}")
    return _gives((*before, sum(part.shape[axis] for part in parts), *after), _one_dtype(*parts))


def _band(rows: int, columns: int, first: int, last: int) -> Verdict:
    return _gives((rows, columns), BOOL)


def _matmul(a: Spec, b: Spec) -> Verdict:
    check_matrix("a", a)
    check_matrix("b", b)
    if b.shape[:-1] != (*a.shape[:-2], a.shape[-1]):
        raise InvalidArgumentError(f"shapes {a.shape} and {b.shape} do not match; expected (..., m, k) and (..., k, n)")
    return _gives((*a.shape[:-1], b.shape[-1]), _one_dtype(a, b), 2 * a.size * b.shape[-1])


def _reduce(x: Spec, kind: str, axes: Shape) -> Verdict:
    check_dtype("x", x, KINDS[kind] + EXACT * (kind in ("max", "min", "amax", "amin", "prod")))
    axes = check_axes(kind, x.shape, axes)
    shape = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
    return _gives(shape, dtypes.real_dtype(x.dtype) if kind == "frobenius_norm" else x.dtype)


def _factor(a: Spec) -> Verdict:
    return Verdict((a,), 2 * check_square("a", a) * a.size)


def _qr(a: Spec, complete: bool) -> Verdict:
    check_matrix("a", a)
    *batch, m, n = a.shape
    k = m if complete else min(m, n)
    q, r = Spec((*batch, m, k), a.dtype), Spec((*batch, k, n), a.dtype)
    return Verdict((q, r), 4 * k * max(q.size, a.size))


def _lu_unpack(x: Spec) -> Verdict:
    return Verdict(_qr(x, complete=False).results)


def _fill_diagonal(x: Spec, value: Spec, **options: int) -> Verdict:
    if value.shape:
        raise InvalidArgumentError(f"the value has shape {value.shape}; expected a scalar")
    _one_dtype(x, value)
    return fill_diagonal.check("x", x, **options)


def _solve(a: Spec, b: Spec, **options: bool) -> Verdict:
    n = check_square("a", a)
    if b.shape[:-1] != a.shape[:-1]:
        raise InvalidArgumentError(f"shapes {a.shape} and {b.shape} do not match; expected (..., n, n) and (..., n, k)")
    return _gives(b.shape, _one_dtype(a, b), (0 if options else n * a.size) + 2 * n * b.size)


def _det(a: Spec) -> Verdict:
    return _gives(a.shape[:-2], a.dtype, check_square("a", a) * a.size)


def _slogdet(a: Spec) -> Verdict:
    det = _det(a)
    return Verdict((*det.results, Spec(a.shape[:-2], dtypes.real_dtype(a.dtype))), det.flops)


def _gives(shape: Shape, dtype: DType, flops: int = 0) -> Verdict:
    return Verdict((Spec(shape, dtype),), flops)


def _check_arity(arguments: tuple[Spec, ...], arity: int) -> None:
    if len(arguments) != arity:
        raise InvalidArgumentError(f"it has {len(arguments)} arguments; expected {arity}")


def _one_dtype(first: Spec, *others: Spec) -> DType:
    for other in others:
        if other.dtype != first.dtype:
            raise InvalidArgumentError(f"its arguments have dtypes {first.dtype} and {other.dtype}; cast one")
    return first.dtype


# Named as the cases of Step.op, each with its number of arguments if that is fixed.
STEPS: dict[str, tuple[int | None, Callable[..., Verdict]]] = {
    "elementwise": (None, _elementwise),
    "cast": (1, _cast),
    "broadcast": (1, _broadcast),
    "reshape": (1, _reshape),
    "transpose": (1, _transpose),
    "slice": (1, _slice),
    "concatenate": (None, _concatenate),
    "band": (0, _band),
    "matmul": (2, _matmul),
    "reduce": (1, _reduce),
    "inverse": (1, _factor),
    "qr": (1, _qr),
    "lu_unpack": (1, _lu_unpack),
    "fill_diagonal": (2, _fill_diagonal),
    "solve": (2, _solve),
    "solve_triangular": (2, _solve),
    "cholesky": (1, _factor),
    "det": (1, _det),
    "slogdet": (1, _slogdet),
}
