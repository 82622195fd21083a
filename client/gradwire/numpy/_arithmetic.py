"""Elementwise functions, with NumPy's promotion."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.labels import USE_TO_NUMPY, library_of
from gradwire._trace.arrays.tracer import Tracer, common_dtype, is_number, lift, literal, sample, shared_dtype, step
from gradwire._trace.arrays.views import Derived, as_base, viewed
from gradwire._trace.concrete.conversions import concrete
from gradwire._trace.dispatch.table import new_arrays, supports
from gradwire._trace.user_code.errstate import not_a_formula
from gradwire._trace.user_code.places import untraceable
from gradwire_graph.graph import Op
from gradwire_graph.ops import OPS
from gradwire_proto.dtypes import BOOL, COMPLEX, EXACT, FLOAT64, HALF, DType, compute_dtype

ARITHMETIC = (
    "add subtract multiply divide negative exp expm1 log log2 log10 log1p sqrt cbrt square logaddexp hypot copysign "
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh "
    "floor_divide remainder fmod left_shift right_shift"
)
_TESTS = "equal not_equal less less_equal greater greater_equal isnan isfinite absolute"
_LOGIC = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_xor": "not_equal"}


@functools.cache
def _op(name: str) -> Op:
    return OPS[name]()


def result_dtype(ufunc: Any, *operands: Any) -> DType:
    if (dtype := shared_dtype(operands)) is not None:
        return dtype
    with np.errstate(all="ignore"):
        return np.asarray(ufunc(*map(sample, operands))).dtype


def inexact(a: Any) -> Any:
    x = lift(a)
    return lift(x, FLOAT64) if x.dtype in EXACT else x


def complex_of(real: Any, imag: Any) -> Any:
    dtype = compute_dtype(common_dtype(real, imag))
    return _apply("complex", dtype, real, imag)


def _apply(name: str, dtype: DType, *operands: Any) -> Any:
    return step(_op(name), *[lift(operand, dtype) for operand in operands])


def _arithmetic(name: str, *operands: Any) -> Any:
    return _apply(name, result_dtype(getattr(np, name), *operands), *operands)


def _test(name: str, *operands: Any) -> Any:
    dtype = common_dtype(*operands)
    # NumPy compares with a Python integer that the array's dtype cannot hold.
    if any(_is_beyond(x, dtype) for x in operands):
        return _beyond_range(name, dtype, *operands)
    if dtype == FLOAT64 and {lift(x).dtype.kind for x in operands if not is_number(x)} == {"i", "u"}:
        # Doubles cannot tell large integers apart, but they do show which of the two is negative.
        exact, (a, b) = _apply(name, np.dtype(np.uint64), *operands), map(lift, operands)
        return np.where((a < 0) | (b < 0), _apply(name, FLOAT64, a, b), exact)
    return _apply(name, dtype, *operands)


def _is_beyond(operand: Any, dtype: DType) -> bool:
    return type(operand) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def _beyond_range(name: str, dtype: DType, a: Any, b: Any) -> Any:
    """Every element compares with such a number as zero does."""
    answer = getattr(np, name)(*[x if type(x) is int else np.zeros((), dtype) for x in (a, b)])
    return np.broadcast_to(literal(answer, BOOL), np.broadcast_shapes(np.shape(a), np.shape(b)))


def _extreme(name: str, opposite: str, a: Any, b: Any) -> Any:
    """A value between two equal bounds is constant. Sharing at both ties would pass it a quarter of the gradient."""
    result = _arithmetic(name, a, b)
    for inner, bound in (a, b), (b, a):
        if type(inner) is Tracer and inner._node.op.name == opposite and result.dtype not in EXACT:
            first, second = map(Tracer, inner._node.inputs)
            return np.where((first == second) & (first == bound), lift(bound, result.dtype), result)
    return result


def _bits(name: str, a: Any, b: Any) -> Any:
    dtype = getattr(np, name)(sample(a), sample(b)).dtype
    return _apply(_LOGIC[name] if dtype == BOOL else name, dtype, a, b)


for _names, _handler in (ARITHMETIC.split(), _arithmetic), (_TESTS.split(), _test), (list(_LOGIC), _bits):
    for _name in _names:
        supports(_name)(functools.partial(_handler, _name))
supports("maximum")(functools.partial(_extreme, "maximum", "minimum"))
supports("minimum")(functools.partial(_extreme, "minimum", "maximum"))
for _name, _as in {"and": "logical_and", "or": "logical_or", "xor": "not_equal", "not": "logical_not"}.items():
    supports(f"logical_{_name}")(functools.partial(_apply, _as, BOOL))


def _formula(*names: str) -> Callable[[Callable[..., Any]], None]:
    """Registers a ufunc as a formula, whose operands come in the result's dtype."""

    def register(formula: Callable[..., Any]) -> None:
        def handler(*operands: Any) -> Any:
            with np.errstate(all="ignore"):
                dtype = getattr(np, names[0])(*map(sample, operands)).dtype
            wide = compute_dtype(dtype) if dtype in HALF else dtype  # so that it is rounded only once
            return lift(formula(*[lift(lift(each, dtype), wide) for each in operands]), dtype)

        supports(*names)(handler)

    return register


def _partwise(function: Callable[[Any], Any], z: Any) -> Any:
    return complex_of(function(z.real), function(z.imag)) if z.dtype in COMPLEX else function(z)


def _floor(x: Any) -> Any:
    return x if x.dtype in EXACT else step(_op("floor"), x)


def _trunc(x: Any) -> Any:
    return x if x.dtype in EXACT else np.copysign(_floor(abs(x)), step(_op("stop_gradient"), x))


_formula("floor")(_floor)
_formula("ceil")(lambda x: x if x.dtype in EXACT else -_floor(-x))
_formula("trunc", "fix")(_trunc)
_formula("rint")(lambda x: _partwise(lambda part: step(_op("rint"), part), x))
_formula("sign")(lambda x: step(_op("phase" if x.dtype in COMPLEX else "sign"), x))
_formula("fabs")(abs)
_formula("reciprocal")(lambda x: 1 / x)
_formula("exp2")(lambda x: np.power(lift(2.0, x.dtype), x))
_formula("logaddexp2")(lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2))
_formula("deg2rad", "radians")(lambda x: x * (math.pi / 180))
_formula("rad2deg", "degrees")(lambda x: x * (180 / math.pi))
_formula("fmax")(lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.maximum(a, b))))
_formula("fmin")(lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.minimum(a, b))))
_formula("heaviside")(lambda x, at_zero: np.where(x == 0, at_zero, np.sign(x) / 2 + 0.5))
_formula("float_power")(lambda x, y: np.power(x, y))
supports("divmod")(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))
supports("signbit")(lambda x: step(_op("signbit"), inexact(x)))
supports("isinf")(lambda x: (abs(x.real) == math.inf) | (abs(x.imag) == math.inf))
supports("isposinf")(lambda x: np.equal(x, math.inf))
supports("isneginf")(lambda x: np.equal(x, -math.inf))
supports("isreal")(lambda x: lift(x).imag == 0)
supports("iscomplex")(lambda x: lift(x).imag != 0)
supports("positive")(lift)
supports("angle")(lambda z, deg=False: np.arctan2(lift(z).imag, lift(z).real) * (180 / math.pi if deg else 1))
supports("nextafter")(functools.partial(_arithmetic, "nextafter"))


@supports("modf")
def _modf(a: Any) -> Any:
    x = lift(a, result_dtype(np.fabs, a))
    whole = np.trunc(x)
    return np.where(np.signbit(x), -(whole - x), x - whole), whole  # a fraction of zero has the sign of x


@supports("invert")
def _invert(x: Any) -> Any:
    ones = np.invert(np.zeros((), x.dtype))
    return np.logical_not(x) if x.dtype == BOOL else np.bitwise_xor(x, literal(ones, x.dtype))


@supports("power")
def _power(x: Any, y: Any) -> Any:
    dtype = result_dtype(np.power, x, y)
    if is_number(y) and y == 2:
        return _apply("square", dtype, x)
    if dtype in EXACT and is_number(y) and 0 < y < 64:
        return functools.reduce(functools.partial(_apply, "multiply", dtype), [lift(x, dtype)] * y)
    if dtype in EXACT:
        return _apply("integer_power", dtype, x, y)
    # The compiler turns such a power into products and a square root.
    return _apply("power", dtype, x, literal(y, dtype) if _is_whole_or_half(y) else y)


def _is_whole_or_half(exponent: Any) -> bool:
    return isinstance(exponent, int | float | np.integer | np.floating) and (2 * float(exponent)).is_integer()


@supports("round", "around")
def _round(a: Any, decimals: int = 0) -> Any:
    x, factor = lift(a), 10.0 ** abs(decimals)
    if x.dtype in EXACT and decimals >= 0:
        return x
    return lift(np.rint(x * factor) / factor if decimals >= 0 else np.rint(x / factor) * factor, x.dtype)


@supports("sinc")
def _sinc(x: Any) -> Any:
    """Near zero it is a series, since the quotient's derivatives cancel there."""
    angle = inexact(x) * math.pi
    small = abs(angle) < 0.5
    square, divisor = np.where(small, angle, 0) ** 2, np.where(small, 1, angle)
    series = functools.reduce(lambda rest, k: 1 - square / (2 * k * (2 * k + 1)) * rest, range(7, 0, -1), 1)
    return np.where(small, series, np.sin(divisor) / divisor)


@supports("where")
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(lift(condition))
    dtype = common_dtype(*choices)
    if dtype.kind in "iu":  # NumPy's own says what becomes of a Python integer that the dtype cannot hold
        choices = tuple([np.where(True, x, np.zeros((), dtype)) if _is_beyond(x, dtype) else x for x in choices])
    return step(_op("where"), lift(condition, BOOL), *[lift(each, dtype) for each in choices])


@supports("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


@supports("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = lift(a)
    for limit, bound in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        if library_of(limit):
            raise untraceable("clip would give its result the labels of a bound", USE_TO_NUMPY)
        clips_nothing = _is_beyond(limit, x.dtype) and (limit < 0) == (bound is np.maximum)
        x = x if limit is None or clips_nothing else bound(x, limit)
    return x


@supports("nan_to_num")
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    def finite(part: Any) -> Any:
        largest = float(np.finfo(part.dtype).max)
        conditions = np.isnan(part), part == math.inf, part == -math.inf
        values = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        return _select(conditions, [lift(each, part.dtype) for each in values], part)

    return lift(x) if lift(x).dtype in EXACT else _partwise(finite, lift(x))


@supports("isclose")
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = inexact(a), inexact(b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


supports("allclose")(lambda *args, **options: np.all(_isclose(*args, **options)))
supports("array_equal")(lambda a1, a2: np.shape(a1) == np.shape(a2) and np.all(lift(a1) == lift(a2)))


@supports("conjugate")
def _conjugate(x: Any) -> Any:
    return step(_op("conjugate"), lift(x)) if x.dtype in COMPLEX else lift(x, result_dtype(np.conjugate, x))


@supports("real", views=True)
def _real(val: Any) -> Any:
    if (x := as_base(val)).dtype not in COMPLEX:
        return x
    return _part_of(x, "real", lambda z, real: complex_of(real, z.imag))


@supports("imag", views=True)
def _imag(val: Any) -> Any:
    if (x := as_base(val)).dtype not in COMPLEX:
        return np.broadcast_to(literal(0, x.dtype), x.shape)
    return _part_of(x, "imag", lambda z, imag: complex_of(z.real, imag))


def _part_of(z: Any, name: str, write: Callable[[Any, Any], Any]) -> Any:
    read = functools.partial(step, _op(name))
    return viewed(Derived(z, read, write)) if z._array else read(z)


@supports("real_if_close", views=True)
def _real_if_close(a: Any, tol: float = 100) -> Any:
    if (x := as_base(a)).dtype not in COMPLEX:
        return x
    limit = tol * np.finfo(x.dtype).eps if tol > 1 else tol
    return x.real if concrete(np.all(abs(x.imag) < limit)) else x


@supports("astype", views=True)
@not_a_formula
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if not copy and np.dtype(dtype) == x.dtype:
        return as_base(x)
    if np.dtype(dtype).kind in "OSUMm":
        raise untraceable(f"a traced array cannot have the dtype {np.dtype(dtype)}", "keep it an array of numbers")
    return new_arrays(lift(x, np.dtype(dtype)), as_base(x)._array)
