"""Triangular solves of middling order, for a whole stack in one call. BLAS takes several times as long over each.

Vectors run along the rows of the right-hand side. A few rows of a narrow panel are solved at once, in registers: first
the part of the rows already solved is subtracted, as in a product, and then the small triangle is divided out. It
divides by its pivots, where BLAS multiplies by reciprocals that may overflow.
"""

from typing import NamedTuple

import numpy as np

from gradwire_graph.ops.factorisations import Substitute
from gradwire_proto.dtypes import INT64, DType, real_dtype
from gradwire_server.backends.cpu.codegen import access
from gradwire_server.backends.cpu.codegen.access import Lanes, Place
from gradwire_server.backends.cpu.codegen.ir import POINTER, Function, Module, Value, where
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.processor import Processor
from gradwire_server.backends.cpu.codegen.walker import NativeCall
from gradwire_server.compiler.executable import LibraryCall

# The solved rows of a panel are kept on the stack, in at most 64 KiB.
MAX_ORDER = 256
_ROWS, _VECTORS = 4, 2


class _Variant(NamedTuple):
    processor: Processor
    op: Substitute
    dtype: DType
    narrow: bool  # whether a row is shorter than a vector, and so needs masks


def address(processor: Processor, op: Substitute, dtype: DType, columns: int) -> int:
    """A kernel for x ← t⁻¹ b or t⁻ᴴ b, on row-major stacks. x may be b if the columns fill whole vectors, or just one.

    Its arguments are the number of items, their order, the columns to solve, the columns of b and x; and t, b and x.
    """
    variant = _Variant(processor, op, dtype, columns * dtype.itemsize < processor.vector_bytes)
    if variant not in _COMPILED:
        module = Module(processor)
        _Writer(Function(module, "substitute"), variant).write()
        _COMPILED.setdefault(variant, MachineCode(module))  # if two threads race, both use the first one's
    return _COMPILED[variant].address("substitute")


def substitution_call(call: LibraryCall, processor: Processor) -> NativeCall:
    (t, b), (x,) = call.inputs, call.outputs
    count, order, columns = x.shape
    assert isinstance(call.op, Substitute)
    assert isinstance(columns, int)
    arguments = count, order, columns, columns, t.address, b.address, x.address
    return address(processor, call.op, x.dtype, columns), arguments


# There are 64 variants, so their code is kept for good.
_COMPILED: dict[_Variant, MachineCode] = {}


class _Writer:
    """It counts in real numbers. A complex x is kept as x and i·x, so that (a + ib)·x is a·x + b·(i·x)."""

    def __init__(self, function: Function, variant: _Variant) -> None:
        self._function, self._op, self._narrow = function, variant.op, variant.narrow
        self._dtype, self._parts = real_dtype(variant.dtype), 2 if variant.dtype.kind == "c" else 1
        self._lanes = variant.processor.vector_bytes // self._dtype.itemsize
        self._vectors = 1 if variant.narrow else _VECTORS
        words = function.parameter(POINTER)
        self._count, self._order, columns, step = (access.read_word(words, position) for position in range(4))
        self._width, self._step = columns * self._parts, step * self._parts
        self._t, self._b, self._x = (access.read_word(words, position, POINTER) for position in range(4, 7))
        self._mask = Lanes(self._lanes, access.first_lanes(self._width, self._lanes) if variant.narrow else None)
        self._panel = Value(function, "%panel", POINTER)
        panel_bytes = MAX_ORDER * self._vectors * self._parts * variant.processor.vector_bytes
        function.effect(f"%panel = alloca i8, i32 {panel_bytes}, align 64")

    def write(self) -> None:
        function, zero, lanes = self._function, self._function.constant(0, INT64), self._lanes

        def solve_item(item: Value, _: list[Value]) -> list[Value]:
            def solve_panel(first: Value, _: list[Value]) -> list[Value]:
                # A vector that would pass the end of a row moves back, and repeats some columns.
                last = zero if self._narrow else self._width - lanes
                columns = [(first + vector * lanes).intrinsic("smin", last) for vector in range(self._vectors)]
                return function.loop(zero, self._order, _ROWS, lambda done, _: self._solve_rows(item, columns, done))

            return function.loop(zero, self._width, self._vectors * lanes, solve_panel)

        function.loop(zero, self._count, 1, solve_item)
        function.finish()

    def _solve_rows(self, item: Value, columns: list[Value], done: Value) -> list[Value]:
        """Rows are numbered in the order of their solving. Those past the end repeat the last one's number."""
        rows = [(done + row).intrinsic("smin", self._order - 1) for row in range(_ROWS)]

        def in_stack(pointer: Value, row: Value, column: Value) -> Place:
            offset = (item * self._order + self._in_memory(row)) * self._step + column
            return Place(pointer.advanced(offset, self._dtype), self._dtype, 1)

        def subtract_known(known: Value, totals: list[Value]) -> list[Value]:
            solved = [[access.load(each, Lanes(self._lanes)) for each in kept] for kept in self._in_panel(known)]
            terms = [(self._element(item, row, known), x) for row in rows for x in solved]
            return [_less_product(total, *term) for total, term in zip(totals, terms, strict=True)]

        given = [access.load(in_stack(self._b, row, column), self._mask) for row in rows for column in columns]
        totals = iter(self._function.loop(self._function.constant(0), done, 1, subtract_known, given))
        block: list[list[list[Value]]] = []
        for row in rows:
            vectors = [next(totals) for _ in columns]
            for known, solved in zip(rows, block, strict=False):
                element = self._element(item, row, known)
                vectors = [_less_product(total, element, x) for total, x in zip(vectors, solved, strict=True)]
            if not self._op.unit:
                vectors = [self._divided(x, self._element(item, row, row)) for x in vectors]
            block.append([[x, times_i(x)] if self._parts == 2 else [x] for x in vectors])

        # Backwards, so that the last row overwrites its repeats.
        for row, solved in reversed(list(zip(rows, block, strict=True))):
            for column, forms, places in zip(columns, solved, self._in_panel(row), strict=True):
                access.store(in_stack(self._x, row, column), self._mask, forms[0])
                for form, place in zip(forms, places, strict=True):
                    access.store(place, Lanes(self._lanes), form)
        return []

    def _in_memory(self, row: Value) -> Value:
        return row if self._op.lower != self._op.adjoint else self._order - 1 - row

    def _in_panel(self, row: Value) -> list[list[Place]]:
        """For each vector of a solved row, the places of x and perhaps of i·x."""
        dtype, parts, lanes = self._dtype, self._parts, self._lanes
        start = self._panel.advanced(row * (self._vectors * parts * lanes), dtype)
        return [
            [Place(start.advanced((vector * parts + part) * lanes, dtype), dtype, 1) for part in range(parts)]
            for vector in range(self._vectors)
        ]

    def _element(self, item: Value, row: Value, column: Value) -> list[Value]:
        """The parts of an element of t, or of tᴴ."""
        down, across = (1, self._order) if self._op.adjoint else (self._order, 1)
        first = item * self._order * self._order + self._in_memory(row) * down
        start = self._t.advanced(first * self._parts, self._dtype)
        pointer = start.advanced(self._in_memory(column) * across * self._parts, self._dtype)
        real, *imag = (
            access.load(Place(pointer.advanced(part, self._dtype), self._dtype, 0), Lanes(1))
            for part in range(self._parts)
        )
        return [real, *[-each if self._op.adjoint else each for each in imag]]

    def _divided(self, x: Value, pivot: list[Value]) -> Value:
        """For complex numbers it is Smith's method, with the pivot moved away from both ends of the range."""
        if len(pivot) == 1:
            return x / pivot[0]
        (real, imag), info = pivot, np.finfo(self._dtype)
        upright = abs(imag) <= abs(real)
        large, small = where(upright, real, imag), where(upright, imag, real)
        scale = where(abs(large) < float(info.eps), 1 / float(info.eps), large.like(1))
        scale = where(abs(large) > 2, 0.5, scale)
        ratio = small / large
        turned = x * (where(upright, 1, ratio) * scale) - times_i(x) * (where(upright, ratio, 1) * scale)
        return turned / (large * scale + small * scale * ratio)


def _less_product(total: Value, element: list[Value], forms: list[Value]) -> Value:
    for part, form in zip(element, forms, strict=True):
        total = (-part.spread(form.lanes)).intrinsic("fmuladd", form, total)
    return total


def times_i(x: Value) -> Value:
    return (-x).shuffle([x.lanes + lane - 1 if lane % 2 else lane + 1 for lane in range(x.lanes)], x)
