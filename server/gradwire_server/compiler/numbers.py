"""Numbers of any dtype inside a kernel: how they are loaded, converted and stored, and what each op does to them.

A complex number is a pair of scalars, and a 16-bit number is a float32 that has been rounded.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from gradwire_graph.graph import Op
from gradwire_graph.ops.randomness import UINT64
from gradwire_proto.dtypes import COMPLEX, HALF, DType, real_dtype
from gradwire_server.compiler import floats, special
from gradwire_server.compiler.complex_numbers import Pair
from gradwire_server.compiler.kernel import Element, Output
from gradwire_server.compiler.scalars import Builder, Scalar, where

# A Scalar or a Pair. The two have the same methods, and one formula serves both.
Number: TypeAlias = Any


def stored_dtype(dtype: DType) -> DType:
    return floats.UINT16 if dtype in HALF else real_dtype(dtype)


def constant(builder: Builder, value: Any, dtype: DType) -> Number:
    if dtype in COMPLEX:
        return Pair(*[builder.constant(part, real_dtype(dtype)) for part in (value.real, value.imag)])
    return floats.half_constant(builder, value, dtype) if dtype in HALF else builder.constant(value, dtype)


def load(builder: Builder, element: Element, dtype: DType, *arguments: Scalar, name: str = "load") -> Number:
    """The parts of a complex number lie along one more unrolled axis."""
    if dtype.kind == "c":
        return Pair(*[load(builder, part, real_dtype(dtype), *arguments, name=name) for part in _parts(element)])
    x = builder.add(name, stored_dtype(dtype), *arguments, attribute=element)
    return floats.decode(x, dtype) if dtype in HALF else x


def store(x: Number, element: Element, dtype: DType, combine: str | None = None) -> list[Output]:
    if dtype.kind == "c":
        real, imag = _parts(element)
        return [Output(real, x.real.number, combine), Output(imag, x.imag.number, combine)]
    return [Output(element, (floats.encode(x, dtype) if dtype in HALF else x).number, combine)]


def convert(x: Number, dtype: DType) -> Number:
    if dtype.kind == "c":
        imag = x.imag if isinstance(x, Pair) else x.like(0)
        return Pair(x.real.astype(real_dtype(dtype)), imag.astype(real_dtype(dtype)))
    return floats.decode(floats.encode(x, dtype), dtype) if dtype in HALF else x.astype(dtype)


def bitcast(x: Scalar, source: DType, dtype: DType) -> Scalar:
    stored = (floats.encode(x, source) if source in HALF else x).view(stored_dtype(dtype))
    return floats.decode(stored, dtype) if dtype in HALF else stored


def apply(op: Op, *inputs: Number) -> Number:
    """An elementwise op. The result is still to be converted to the op's dtype."""
    function = _FUNCTIONS.get(op.name)
    return function(*inputs) if function else inputs[0].apply(op.name, *inputs[1:])


def combined(combine: str, a: Number, b: Number) -> Number:
    return _FUNCTIONS[combine](a, b) if combine in _FUNCTIONS else a.apply(combine, b)


def _parts(element: Element) -> list[Element]:
    return [Element(element.operand, (*element.at, part)) for part in (0, 1)]


def _sign(x: Scalar) -> Scalar:
    negative = x.like(-1) if x.dtype.kind != "u" else x
    return where(x > 0, 1, where(x < 0, negative, abs(x)))


def _shifted(name: str, x: Scalar, count: Scalar) -> Scalar:
    """As in NumPy, a count past the width, or a negative one, shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    beyond = x >> last if name == "right_shift" and x.dtype.kind == "i" else x.like(0)
    return where(count.bits() <= last, x.apply(name, count & last), beyond)


# Any other op is the instruction of the same name.
_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda x: x * x,
    "sign": _sign,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": lambda a, b: a.equals(b),
    "not_equal": lambda a, b: ~a.equals(b),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": lambda a, b: a.apply("xor", b),
    "left_shift": functools.partial(_shifted, "left_shift"),
    "right_shift": functools.partial(_shifted, "right_shift"),
    "isnan": lambda x: x.isnan(),
    "isfinite": lambda x: x.isfinite(),
    "where": lambda condition, a, b: a.chosen(condition, b),
    "cast": lambda x: x,
    "complex": Pair,
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conjugate": lambda z: z.conj(),
    "exponent": floats.exponent,
    "mantissa": floats.mantissa,
    "ldexp": floats.ldexp,
    "threefry": lambda *words: words[0].builder.add("threefry", UINT64, *words),
    **special.FORMULAS,
}
