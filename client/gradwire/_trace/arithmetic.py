"""Elementwise functions, with NumPy's promotion."""

import functools
import math
from typing import Any

import numpy as np

from gradwire._trace.places import untraceable
from gradwire._trace.tracer import Tracer, common_dtype, is_number, lift, literal, sample, shared_dtype, step, supports
from gradwire_graph.graph import Op
from gradwire_graph.ops import OPS
from gradwire_proto.dtypes import BOOL, COMPLEX, EXACT, FLOAT64, DType

_ARITHMETIC = "add subtract multiply divide negative exp expm1 log log1p sqrt square sign tanh sin cos maximum minimum"
_TESTS = "equal not_equal less less_equal greater greater_equal isnan isfinite absolute"
_LOGIC = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_not": "invert"}


@functools.cache
def _op(name: str) -> Op:
    return OPS[name]()


def _result_dtype(name: str, *operands: Any) -> DType:
    if (dtype := shared_dtype(operands)) is not None:
        return dtype
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, name)(*map(sample, operands))).dtype


def _apply(name: str, dtype: DType, *operands: Any) -> Tracer:
    return step(_op(name), *[lift(operand, dtype) for operand in operands])


def _arithmetic(name: str, *operands: Any) -> Tracer:
    return _apply(name, _result_dtype(name, *operands), *operands)


def _test(name: str, *operands: Any) -> Tracer:
    dtype = common_dtype(*operands)
    # NumPy compares with a Python integer that the array's dtype cannot hold.
    if dtype.kind in "iu" and any(
        type(x) is int and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in operands
    ):
        dtype = FLOAT64
    return _apply(name, dtype, *operands)


def _logic(name: str, *operands: Any) -> Tracer:
    return _apply(name, BOOL, *operands)


def _bits(name: str, *operands: Any) -> Tracer:
    if common_dtype(*operands) != BOOL:
        raise untraceable("&, | and ~ are supported for conditions only", "compare first, as in (x > 0) & (y > 0)")
    return _logic(name, *operands)


for _names, _handler in (_ARITHMETIC.split(), _arithmetic), (_TESTS.split(), _test), (list(_LOGIC), _logic):
    for _name in _names:
        supports(_name)(functools.partial(_handler, _name))
for _name, _operator in _LOGIC.items():
    supports(_operator)(functools.partial(_bits, _name))


@supports("power")
def _power(x: Any, y: Any) -> Tracer:
    dtype = _result_dtype("power", x, y)
    if is_number(y) and y == 2:
        return _apply("square", dtype, x)
    if dtype in EXACT and is_number(y) and 0 < y < 64:
        return functools.reduce(functools.partial(_apply, "multiply", dtype), [lift(x, dtype)] * y)
    if dtype in EXACT:  # by way of doubles, which may fall just short of the integer
        power: Any = _apply("power", FLOAT64, x, y)
        return lift(power + np.sign(power) / 4, dtype)
    # The compiler turns such a power into products and a square root.
    return _apply("power", dtype, x, literal(y, dtype) if _is_whole_or_half(y) else y)


def _is_whole_or_half(exponent: Any) -> bool:
    return isinstance(exponent, int | float | np.integer | np.floating) and (2 * float(exponent)).is_integer()


@supports("where")
def _where(condition: Any, x: Any, y: Any) -> Tracer:
    dtype = common_dtype(x, y)
    return step(_op("where"), lift(condition, BOOL), lift(x, dtype), lift(y, dtype))


@supports("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bound in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        a = a if limit is None else bound(lift(a), limit)
    return a


@supports("positive", "copy")
def _same(a: Any, order: str = "K") -> Tracer:
    return lift(a)


@supports("conjugate")
def _conjugate(x: Any) -> Tracer:
    return step(_op("conjugate"), lift(x)) if x.dtype in COMPLEX else lift(x)


@supports("real")
def _real(val: Any) -> Tracer:
    return step(_op("real"), lift(val)) if val.dtype in COMPLEX else lift(val)


@supports("imag")
def _imag(val: Any) -> Any:
    return step(_op("imag"), lift(val)) if val.dtype in COMPLEX else np.zeros_like(lift(val))


@supports("astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Tracer:
    return lift(x, np.dtype(dtype))


supports("log2")(lambda x: np.log(x) / math.log(2))
supports("log10")(lambda x: np.log(x) / math.log(10))
supports("iscomplexobj")(lambda x: x.dtype in COMPLEX)
supports("isrealobj")(lambda x: x.dtype not in COMPLEX)
