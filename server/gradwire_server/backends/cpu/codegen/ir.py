"""Writes LLVM's intermediate representation as text.

No optimisation pass runs on it, since those would take most of the time to compile. Instead, an expression is written
only once, and in the outermost loop that has all its operands.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from gradwire_proto.dtypes import BOOL, EXACT, FLOAT32, FLOAT64, INT32, INT64, DType
from gradwire_server.backends.cpu.codegen.processor import Processor

POINTER: DType = np.dtype("V8")
UINT8: DType = np.dtype(np.uint8)

_TYPES = {dtype: f"i{8 * dtype.itemsize}" for dtype in EXACT}
_TYPES |= {BOOL: "i1", FLOAT32: "float", FLOAT64: "double", POINTER: "ptr"}
# For floats, signed integers and unsigned integers.
_COMPARISONS = {"==": ("oeq", "eq", "eq"), "!=": ("une", "ne", "ne"), "<": ("olt", "slt", "ult")}
_COMPARISONS["<="] = ("ole", "sle", "ule")

Number: TypeAlias = "Value | float"


def type_of(dtype: DType, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def suffix_of(dtype: DType, lanes: int = 1) -> str:
    """A type as the names of intrinsics spell it."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else _TYPES[dtype]
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


class Module:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.definitions: dict[str, str] = {}  # by name

    def __str__(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on Intel's processors.
        bits = 8 * self.processor.vector_bytes
        attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
        return "\n".join([f'target triple = "{self.processor.triple}"', *self.definitions.values(), attributes])


class Value:
    """A scalar or a vector. Its operators take numbers too, and spread a scalar over the other operand's lanes."""

    __slots__ = ("depth", "dtype", "function", "lanes", "name")

    def __init__(self, function: "Function", name: str, dtype: DType, lanes: int = 1, depth: int = 0) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.depth = depth  # how many loops surround its definition

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"

    def like(self, number: Number) -> "Value":
        return number if isinstance(number, Value) else self.function.constant(number, self.dtype)

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        if self.is_constant:
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        if self.dtype == BOOL and not self.function.module.processor.has_avx512:
            # LLVM would keep the bools packed, and unpack them at each use. A comparison stays as wide as its lanes.
            is_double = 8 * lanes <= self.function.module.processor.vector_bytes
            return self.convert("sext", INT64 if is_double else INT32).spread(lanes) < 0
        text = f"insertelement {type_of(self.dtype, lanes)} poison, {self}, i32 0"
        return self.function.emit(text, self.dtype, lanes, self).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks lanes from this vector, followed by the other."""
        other = other or self
        text = f"shufflevector {self}, {other}, {self.function.vector(lanes, INT32)}"
        return self.function.emit(text, self.dtype, len(lanes), self, other)

    def lane(self, index: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.function.emit(f"extractelement {self}, i32 {index}", self.dtype, 1, self)

    def halves(self) -> tuple["Value", "Value"]:
        if self.lanes == 2:
            return self.lane(0), self.lane(1)
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def unary(self, opcode: str) -> "Value":
        return self.function.emit(f"{opcode} {self}", self.dtype, self.lanes, self)

    def binary(self, opcode: str, other: Number, gives: DType | None = None) -> "Value":
        a, b = aligned(self, self.like(other))
        return self.function.emit(f"{opcode} {a}, {b.name}", self.dtype if gives is None else gives, a.lanes, a, b)

    def compare(self, relation: str, other: Number) -> "Value":
        floats, signed, unsigned = _COMPARISONS[relation]
        opcode = {"f": f"fcmp {floats}", "i": f"icmp {signed}"}.get(self.dtype.kind, f"icmp {unsigned}")
        return self.binary(opcode, other, BOOL)

    def convert(self, opcode: str, dtype: DType) -> "Value":
        return self.function.emit(f"{opcode} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes, self)

    def view(self, dtype: DType) -> "Value":
        return self.convert("bitcast", dtype)

    def intrinsic(self, name: str, *others: Number) -> "Value":
        operands = aligned(self, *map(self.like, others))
        lanes = operands[0].lanes
        return self.function.call(f"llvm.{name}.{suffix_of(self.dtype, lanes)}", self.dtype, lanes, *operands)

    def advanced(self, offset: "Value | int", dtype: DType) -> "Value":
        """A pointer, moved on by so many elements."""
        if isinstance(offset, int):
            if offset == 0:
                return self
            offset = self.function.constant(offset)
        text = f"getelementptr {type_of(UINT8 if dtype == BOOL else dtype)}, {self}, {offset}"
        return self.function.emit(text, POINTER, offset.lanes, self, offset)

    def _arithmetic(self, opcode: str, other: Number) -> "Value":
        return self.binary(f"f{opcode}" if self.dtype.kind == "f" else opcode, other)

    def __add__(self, other: Number) -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: Number) -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: Number) -> "Value":
        return self._arithmetic("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> "Value":
        return self.binary("fdiv", other)

    def __neg__(self) -> "Value":
        return self.unary("fneg") if self.dtype.kind == "f" else self.like(0) - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __and__(self, other: Number) -> "Value":
        return self.binary("and", other)

    def __or__(self, other: Number) -> "Value":
        return self.binary("or", other)

    def __xor__(self, other: Number) -> "Value":
        return self.binary("xor", other)

    def __lshift__(self, other: Number) -> "Value":
        return self.binary("shl", other)

    def __rshift__(self, other: Number) -> "Value":
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Number) -> "Value":
        return self.compare("<", other)

    def __le__(self, other: Number) -> "Value":
        return self.compare("<=", other)

    def __gt__(self, other: Number) -> "Value":
        return self.like(other) < self


def aligned(*values: Value) -> list[Value]:
    lanes = max([value.lanes for value in values])
    return [value.spread(lanes) for value in values]


def where(condition: Value, a: Number, b: Number) -> Value:
    """At least one of the two choices must be a Value."""
    model = a if isinstance(a, Value) else b
    assert isinstance(model, Value)
    condition, a, b = aligned(condition, model.like(a), model.like(b))
    return a.function.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes, condition, a, b)


class _Scope:
    """The body of a function or a loop."""

    def __init__(self, label: str) -> None:
        self.label = label  # of the block that is being written
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}


class Function:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self._name = module, name
        self._parameters: list[Value] = []
        self._scopes = [_Scope("entry")]
        self._numbers = itertools.count()

    def parameter(self, dtype: DType, lanes: int = 1) -> Value:
        self._parameters.append(self._fresh(dtype, lanes, 0))
        return self._parameters[-1]

    def finish(self, result: Value | None = None) -> None:
        head = f"define {result.type if result else 'void'} @{self._name}({', '.join(map(str, self._parameters))}) #0"
        lines = [head + " {", "entry:", *self._scopes[0].lines, f"ret {result or 'void'}", "}"]
        self.module.definitions[self._name] = "\n".join(lines)

    def constant(self, number: float, dtype: DType = INT64) -> Value:
        if dtype.kind != "f":
            return Value(self, str(int(number)), dtype)
        # LLVM spells a float of either width with the bits of a double.
        return Value(self, "0x" + struct.pack(">d", dtype.type(number)).hex(), dtype)

    def vector(self, integers: Sequence[int], dtype: DType) -> Value:
        scalar = type_of(dtype)
        return Value(self, f"<{', '.join([f'{scalar} {int(each)}' for each in integers])}>", dtype, len(integers))

    def emit(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """An expression that depends on nothing but its operands."""
        depth = max([operand.depth for operand in operands], default=0)
        scope = self._scopes[depth]
        value = scope.known.get(text)
        if value is None:
            value = scope.known[text] = self._fresh(dtype, lanes, depth)
            scope.lines.append(f"{value.name} = {text}")
        # LLVM's integers have no sign, so one expression can serve two dtypes.
        return value if value.dtype == dtype else Value(self, value.name, dtype, lanes, depth)

    def call(self, name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """A call of a function that has no effects."""
        self._declare(name, type_of(dtype, lanes), operands)
        text = f"call {type_of(dtype, lanes)} @{name}({', '.join(map(str, operands))})"
        return self.emit(text, dtype, lanes, *operands)

    def perform(self, name: str, *operands: Value) -> None:
        """A call of a function that has only effects."""
        self._declare(name, "void", operands)
        self.effect(f"call void @{name}({', '.join(map(str, operands))})")

    def _declare(self, name: str, result: str, operands: Sequence[Value]) -> None:
        if name not in self.module.definitions:
            self.module.definitions[name] = f"declare {result} @{name}({', '.join([each.type for each in operands])})"

    def effect(self, text: str) -> None:
        """A statement, which stays in the current loop."""
        self._scopes[-1].lines.append(text)

    def pinned(self, pointer: Value) -> Value:
        """A copy of a pointer to memory that changes. A load through it stays where it is, and is not reused."""
        copy = self._fresh(POINTER, 1, len(self._scopes) - 1)
        self.effect(f"{copy.name} = getelementptr i8, {pointer}, i64 0")
        return copy

    def loop(
        self,
        start: Value,
        stop: Value,
        step: "Value | int",
        body: Callable[[Value, list[Value]], list[Value]],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """Runs `carried = body(index, carried)` for each index in range(start, stop, step), and gives the last."""
        outer, depth, number = self._scopes[-1], len(self._scopes), next(self._numbers)
        top, end = f"loop{number}", f"end{number}"
        entered = start < stop
        self._scopes.append(inner := _Scope(top))
        index, *inside = (self._fresh(each.dtype, each.lanes, depth) for each in (start, *carried))
        updated = body(index, inside)
        following = index + step
        again = following < stop
        self._scopes.pop()

        def merged(value: Value, first: Value, later: Value) -> str:
            return f"{value.name} = phi {value.type} [{first.name}, %{outer.label}], [{later.name}, %{inner.label}]"

        results = [self._fresh(each.dtype, each.lanes, depth - 1) for each in carried]
        outer.lines += [f"br {entered}, label %{top}, label %{end}", f"{top}:", merged(index, start, following)]
        outer.lines += [*map(merged, inside, carried, updated), *inner.lines]
        outer.lines += [f"br {again}, label %{top}, label %{end}", f"{end}:", *map(merged, results, carried, updated)]
        outer.label = end
        return results

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """The effects that are written meanwhile are skipped unless the condition holds."""
        scope, number = self._scopes[-1], next(self._numbers)
        top = f"then{number}"
        self._scopes.append(inner := _Scope(top))
        yield
        self._scopes.pop()
        scope.label = f"end{number}"
        scope.lines += [f"br {condition}, label %{top}, label %{scope.label}", f"{top}:"]
        scope.lines += [*inner.lines, f"br label %{scope.label}", f"{scope.label}:"]

    def return_if_set(self, flag: Value) -> None:
        """Returns here unless the byte at this address, which another thread may write, is zero."""
        scope, number = self._scopes[-1], next(self._numbers)
        scope.label = f"go_on{number}"
        scope.lines += [f"%flag{number} = load volatile i8, {flag}", f"%set{number} = icmp ne i8 %flag{number}, 0"]
        scope.lines += [f"br i1 %set{number}, label %stop{number}, label %{scope.label}"]
        scope.lines += [f"stop{number}:", "ret void", f"{scope.label}:"]

    def _fresh(self, dtype: DType, lanes: int, depth: int) -> Value:
        return Value(self, f"%v{next(self._numbers)}", dtype, lanes, depth)
