"""Builds a kernel's instructions. Arithmetic on scalars adds instructions, so a function reads as its formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from gradwire_proto.dtypes import BOOL, Array, DType
from gradwire_server.compiler.kernel import Instruction

Operand: TypeAlias = "Scalar | float"

_FOLDED: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "equal", "not_equal", "less", "less_equal")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
}


class Builder:
    """An instruction that is added twice is kept once."""

    def __init__(self) -> None:
        self._numbers: dict[Instruction, int] = {}

    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(self._numbers)

    def number(self, instruction: Instruction) -> int:
        return self._numbers.setdefault(instruction, len(self._numbers))

    def add(self, name: str, dtype: DType, *arguments: Scalar, attribute: Hashable = None) -> Scalar:
        instruction = Instruction(name, dtype, tuple([each.number for each in arguments]), attribute)
        return Scalar(self, self.number(instruction), dtype)

    def constant(self, value: float, dtype: DType) -> Scalar:
        return self.add("constant", dtype, attribute=int.from_bytes(np.array(value, dtype).tobytes(), "little"))


class FoldingBuilder(Builder):
    """It works out what needs only constant integers and bools, as the indices of an unrolled loop are."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[int, Array] = {}

    def value_of(self, scalar: Scalar) -> Array | None:
        return self._values.get(scalar.number)

    def add(self, name: str, dtype: DType, *arguments: Scalar, attribute: Hashable = None) -> Scalar:
        if arguments and (first := self.value_of(arguments[0])) is not None:
            if name == "where":
                return arguments[1] if first else arguments[2]
            if name == "cast" or (name == "bitcast" and dtype.kind != "f"):
                return self.constant((first.astype if name == "cast" else first.view)(dtype).item(), dtype)
            if name in _FOLDED and (second := self.value_of(arguments[1])) is not None:
                return self.constant(_FOLDED[name](first, second).item(), dtype)
        scalar = super().add(name, dtype, *arguments, attribute=attribute)
        if name == "constant" and dtype.kind != "f":
            self._values[scalar.number] = np.array(attribute, f"u{dtype.itemsize}").view(dtype)
        return scalar


class Scalar:
    """A bool, an integer, a float32 or a float64. A number that meets one takes its dtype."""

    __slots__ = "builder", "dtype", "number"

    def __init__(self, builder: Builder, number: int, dtype: DType) -> None:
        self.builder, self.number, self.dtype = builder, number, dtype

    def like(self, other: Operand) -> Scalar:
        return other if isinstance(other, Scalar) else self.builder.constant(other, self.dtype)

    def apply(self, name: str, *others: Operand) -> Scalar:
        return self.builder.add(name, self.dtype, self, *map(self.like, others))

    def polynomial(self, terms: tuple[float, ...]) -> Scalar:
        """The terms are in rising order."""
        return self.builder.add("polynomial", self.dtype, self, attribute=terms)

    def compare(self, name: str, other: Operand) -> Scalar:
        return self.builder.add(name, BOOL, self, self.like(other))

    def __add__(self, other: Operand) -> Scalar:
        return self.apply("or" if self.dtype == BOOL else "add", other)

    def __sub__(self, other: Operand) -> Scalar:
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Scalar:
        return self.apply("and" if self.dtype == BOOL else "multiply", other)

    def __truediv__(self, other: Operand) -> Scalar:
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __neg__(self) -> Scalar:
        return self.apply("negative")

    def __abs__(self) -> Scalar:
        if self.dtype.kind == "f":
            return self.apply("absolute")
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __and__(self, other: Operand) -> Scalar:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Scalar:
        return self.apply("or", other)

    def __invert__(self) -> Scalar:
        return self.apply("xor", True)

    def __lshift__(self, other: Operand) -> Scalar:
        return self.apply("left_shift", other)

    def __rshift__(self, other: Operand) -> Scalar:
        return self.apply("right_shift", other)

    def __lt__(self, other: Operand) -> Scalar:
        return self.compare("less", other)

    def __le__(self, other: Operand) -> Scalar:
        return self.compare("less_equal", other)

    def __gt__(self, other: Operand) -> Scalar:
        # With `<`, Python would ask a subclass for its `>` first, and come back here.
        return self.like(other).compare("less", self)

    def __ge__(self, other: Operand) -> Scalar:
        return self.like(other).compare("less_equal", self)

    def equals(self, other: Operand) -> Scalar:
        return self.compare("equal", other)

    def isnan(self) -> Scalar:
        return self.compare("not_equal", self)

    def isfinite(self) -> Scalar:
        return abs(self) < np.inf if self.dtype.kind == "f" else self.builder.constant(True, BOOL)

    def at_most(self, most: float) -> Scalar:
        """NaN stays NaN."""
        return where(self > most, most, self)

    def chosen(self, condition: Scalar, other: Operand) -> Scalar:
        """Itself where the condition holds, and the other elsewhere."""
        return where(condition, self, other)

    @property
    def real(self) -> Scalar:
        return self

    def conj(self) -> Scalar:
        return self

    def astype(self, dtype: DType) -> Scalar:
        if dtype == self.dtype:
            return self
        return self.compare("not_equal", 0) if dtype == BOOL else self.builder.add("cast", dtype, self)

    def view(self, dtype: DType) -> Scalar:
        return self.builder.add("bitcast", dtype, self)

    def bits(self) -> Scalar:
        return self.view(np.dtype(f"u{self.dtype.itemsize}"))

    def with_sign_of(self, other: Scalar) -> Scalar:
        sign = 1 << (8 * self.dtype.itemsize - 1)
        return (abs(self).bits() | (other.bits() & sign)).view(self.dtype)


def where(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    """At least one of the choices must be a scalar."""
    model = a if isinstance(a, Scalar) else b
    assert isinstance(model, Scalar)
    return condition.builder.add("where", model.dtype, condition, model.like(a), model.like(b))


def all_of(conditions: list[Scalar]) -> Scalar:
    return functools.reduce(Scalar.__and__, conditions)


def neutral(combine: str, dtype: DType) -> float:
    """What a reduction starts from."""
    if combine in ("add", "multiply"):
        return 1 if combine == "multiply" else 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return combine == "minimum"
    return math.inf if combine == "minimum" else -math.inf
