"""What each of the compiler's arithmetic instructions is in LLVM."""

import ctypes
import functools
import operator
from collections.abc import Callable

import llvmlite.binding as llvm

from gradwire_graph.ops.randomness import UINT64, threefry
from gradwire_proto.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from gradwire_server.backends.cpu.codegen import maths
from gradwire_server.backends.cpu.codegen.ir import POINTER, Function, Value, aligned, suffix_of, type_of, where
from gradwire_server.compiler.kernel import truncation_dtype


def _maximum(a: Value, b: Value) -> Value:
    return _unless_nan(a, where(b < a, a, b))


def _minimum(a: Value, b: Value) -> Value:
    return _unless_nan(a, where(a < b, a, b))


def _unless_nan(a: Value, chosen: Value) -> Value:
    """A comparison with NaN is false, so the choice has already gone to the second operand if that is one."""
    return where(a.binary("fcmp uno", a, BOOL), a, chosen) if a.dtype.kind == "f" else chosen


def _called(name: str, body: Callable[..., Value], *operands: Value) -> Value:
    """`body(*operands)`, through a function that the module's kernels share."""
    first, *_ = values = aligned(*operands)
    module, name = first.function.module, f"{name}.{suffix_of(first.dtype, first.lanes)}"
    if name not in module.definitions:
        shared = Function(module, name)
        shared.finish(body(*[shared.parameter(first.dtype, first.lanes) for _ in values]))
    return first.function.call(name, first.dtype, first.lanes, *values)


def _quotient(a: Value, b: Value) -> Value:
    if a.dtype.itemsize < FLOAT64.itemsize:  # only floats are divided as vectors, and doubles give these exactly
        return cast(cast(a, FLOAT64) / cast(b, FLOAT64), a.dtype)
    # A lane past the end of an array loads a zero, on which the processor would trap.
    return a.binary("sdiv" if a.dtype.kind == "i" else "udiv", b | b.compare("==", 0).convert("zext", b.dtype))


def _threefry(*words: Value) -> Value:
    high, low = threefry(*words)
    return cast(high, UINT64) << 32 | cast(low, UINT64)


def _address_of(function: Function, name: str) -> Value:
    """The linker fills it in, so the code holds in the next process too.

    It is read from a variable, since llvmlite aborts if a direct call needs a table of offsets.
    """
    llvm.add_symbol(f"libm.{name}", ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
    variable = f"declare void @libm.{name}()\n@address.{name} = private global ptr @libm.{name}"
    function.module.definitions[f"libm.{name}"] = variable
    return function.emit(f"load ptr, ptr @address.{name}", POINTER, 1)


def _in_each_lane(name: str, *operands: Value) -> Value:
    """Calls a function of the C library."""
    function, dtype, lanes = operands[0].function, operands[0].dtype, operands[0].lanes
    address = _address_of(function, f"{name}f" if dtype == FLOAT32 else name)

    def call(*scalars: Value) -> Value:
        text = f"call {type_of(dtype)} {address.name}({', '.join(map(str, scalars))})"
        return function.emit(text, dtype, 1, address, *scalars)

    def fill(lane: Value, vector: list[Value]) -> list[Value]:
        result = call(*[function.emit(f"extractelement {each}, {lane}", dtype, 1, lane) for each in operands])
        return [function.emit(f"insertelement {vector[0]}, {result}, {lane}", dtype, lanes, lane)]

    if lanes == 1:
        return call(*operands)
    return function.loop(function.constant(0), function.constant(lanes), 1, fill, operands[:1])[0]


def _usually(quick: Callable[..., tuple[Value, Value]], c_name: str, *operands: Value) -> Value:
    """Calls the C library only for a vector that has an unusual lane, and keeps its result only for such lanes."""
    function, (result, usual) = operands[0].function, quick(*operands)
    needed = cast(across_lanes("maximum", usual ^ True), INT64)

    def slowly(_: Value, results: list[Value]) -> list[Value]:
        return [where(usual, results[0], _in_each_lane(c_name, *operands))]

    return function.loop(function.constant(0), needed, 1, slowly, [result])[0]


def _power(x: Value, y: Value) -> Value:
    if x.function.module.processor.has_fma:
        return _usually(maths.power, "pow", x, y)
    return _in_each_lane("pow", x, y)


MATHS = {each.__name__: each for each in (maths.exp, maths.expm1, maths.log, maths.log1p, maths.tanh)}
C_LIBRARY: dict[str, Callable[..., Value]] = {
    "sin": functools.partial(_usually, maths.sin, "sin"),
    "cos": functools.partial(_usually, maths.cos, "cos"),
    "power": _power,
    "arctan2": functools.partial(_in_each_lane, "atan2"),
    "hypot": functools.partial(_in_each_lane, "hypot"),
    "fmod": functools.partial(_in_each_lane, "fmod"),
}

INLINE: dict[str, Callable[..., Value]] = {
    "where": where,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "term": operator.mul,
    "divide": operator.truediv,
    "quotient": _quotient,
    "negative": operator.neg,
    "absolute": abs,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "maximum": _maximum,
    "minimum": _minimum,
    "equal": lambda a, b: a.compare("==", b),
    "not_equal": lambda a, b: a.compare("!=", b),
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "threefry": _threefry,
    **MATHS,
    **{name: functools.partial(_called, name, body) for name, body in C_LIBRARY.items()},
}
# For kernels with so many exponentials and logarithms that writing each one out would make them slow to compile.
COMPACT = INLINE | {name: functools.partial(_called, name, body) for name, body in MATHS.items()}


def cast(x: Value, dtype: DType) -> Value:
    source, wider = x.dtype, dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    if type_of(source) == type_of(dtype):
        return x.view(dtype)
    if source.kind == dtype.kind == "f":
        return x.convert("fpext" if wider else "fptrunc", dtype)
    if source.kind == "f":
        # A float that is out of range gives what LLVM calls poison, and freezing makes that some ordinary value.
        via = truncation_dtype(dtype)
        return cast(x.convert("fptosi" if via.kind == "i" else "fptoui", via).unary("freeze"), dtype)
    if dtype.kind == "f":
        return (
            where(x, x.function.constant(1, dtype), 0) if source == BOOL else x.convert(_TO_FLOAT[source.kind], dtype)
        )
    return x.convert(("sext" if source.kind == "i" else "zext") if wider else "trunc", dtype)


_TO_FLOAT = {"i": "sitofp", "u": "uitofp"}


def from_bits(function: Function, bits: int, dtype: DType) -> Value:
    if dtype.kind != "f":
        return function.constant(bool(bits) if dtype == BOOL else bits, dtype)
    return Value(function, f"bitcast (i{8 * dtype.itemsize} {int(bits)} to {type_of(dtype)})", dtype)


def combined(combine: str, a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a | b if combine in ("add", "maximum") else a & b
    return INLINE[combine](a, b)


def across_lanes(combine: str, vector: Value, lanes: int = 1) -> Value:
    """Combines its halves until so many lanes are left."""
    while vector.lanes > lanes:
        vector = combined(combine, *vector.halves())
    return vector
