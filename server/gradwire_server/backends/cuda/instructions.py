"""A kernel's instructions as CUDA C: the expression for each, in terms of its arguments."""

import math
from typing import cast

import numpy as np

from gradwire_proto.dtypes import BOOL, FLOAT32, DType
from gradwire_server.compiler.kernel import Instruction, truncation_dtype
from gradwire_server.compiler.scalars import neutral

_FUNCTIONS = {"absolute": "fabs", "hypot": "hypotenuse", "arctan2": "atan2"} | {
    name: name for name in ("sqrt", "power", "fmod", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "threefry")
}

# {0}, {1} and {2} are the arguments, and {T} is the result's type. Signed overflow is undefined in C, so arithmetic
# is done in {W}, which for an integer is an unsigned type that is too wide to be promoted to int.
_EXPRESSIONS = {
    "cast": "{T}({0})",
    "bitcast": "bitcast<{T}>({0})",
    "where": "{0} ? {1} : {2}",
    "add": "{T}({W}({0}) + {W}({1}))",
    "subtract": "{T}({W}({0}) - {W}({1}))",
    "multiply": "{T}({W}({0}) * {W}({1}))",
    "negative": "{T}(-{W}({0}))",
    "divide": "{0} / {1}",
    "quotient": "{T}({0} / ({1} ? {1} : 1))",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "and": "{T}({0} & {1})",
    "or": "{T}({0} | {1})",
    "xor": "{T}({0} ^ {1})",
    "left_shift": "{T}({W}({0}) << ({1} & (8 * sizeof({T}) - 1)))",
    "right_shift": "{T}({0} >> ({1} & (8 * sizeof({T}) - 1)))",
}
_COMBINERS = {"add": "Add<{W}>", "multiply": "Multiply<{W}>", "maximum": "Maximum", "minimum": "Minimum"}


def type_of(dtype: DType) -> str:
    return {"?": "bool", "f": "float", "d": "double"}.get(dtype.char) or _integer_type(dtype)


def stored_type_of(dtype: DType) -> str:
    """A bool in memory may be any byte, which C's bool may not."""
    return "u8" if dtype == BOOL else type_of(dtype)


def expression(instruction: Instruction, arguments: list[str], source: DType) -> str:
    """The instruction's value, where `source` is the dtype of its first argument."""
    name, dtype = instruction.name, instruction.dtype
    if name == "polynomial":
        terms = [_literal(term, dtype) for term in cast(tuple[float, ...], instruction.attribute)]
        return f"polynomial({', '.join(arguments + terms)})"
    if name in _FUNCTIONS:
        return f"{_FUNCTIONS[name]}({', '.join(arguments)})"
    if name == "cast" and source.kind == "f" and dtype.kind != "f":
        via = truncation_dtype(dtype)
        function = "truncated_unsigned" if via.kind == "u" else f"truncated<{type_of(via)}>"
        arguments = [f"{function}({arguments[0]})"]
    return _EXPRESSIONS[name].format(*arguments, T=type_of(dtype), W=_wrapping_type(dtype))


def combiner(combine: str, dtype: DType) -> str:
    return _COMBINERS[combine].format(W=_wrapping_type(dtype))


def identity(combine: str, dtype: DType) -> str:
    return _literal(neutral(combine, dtype), dtype)


def constant(bits: int, dtype: DType) -> str:
    if dtype.kind != "f":
        return f"{type_of(dtype)}({bits:#x}ull)"
    value = float(np.array(bits, f"u{dtype.itemsize}").view(dtype))
    if math.isfinite(value):
        return value.hex() + ("f" if dtype == FLOAT32 else "")
    return f"bitcast<{type_of(dtype)}>(u{8 * dtype.itemsize}({bits:#x}ull))"


def _literal(value: float, dtype: DType) -> str:
    return constant(int(np.array(value, dtype).view(f"u{dtype.itemsize}")), dtype)


def _integer_type(dtype: DType) -> str:
    return {"i": "i", "u": "u"}[dtype.kind] + str(8 * dtype.itemsize)


def _wrapping_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return type_of(dtype)
    return "u64" if dtype.itemsize == 8 else "u32"
