"""Matrix products that copy the right matrix, one narrow panel at a time, for processors with AVX-512.

As in `gemm`, a block of the result stays in registers, and the left matrix is read where it lies. The copy lets the
right matrix be large, or column-major, or complex. A complex row x is copied as x and i·x, so that (a + ib)·x is
a·x + b·(i·x), and the rest is a real product with twice the columns and twice the terms.
"""

import itertools
from typing import NamedTuple

from threadpoolctl import threadpool_info

from gradwire_proto.dtypes import INT64, DType, real_dtype
from gradwire_server.backends.cpu.codegen import access
from gradwire_server.backends.cpu.codegen.access import Lanes, Place
from gradwire_server.backends.cpu.codegen.ir import POINTER, Function, Module, Value
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.processor import Processor
from gradwire_server.backends.cpu.codegen.substitution import times_i

# The rows of a block, for each number of vectors in a row.
_ROWS = {1: 8, 2: 8, 3: 8, 4: 6}
# A panel has so many rows of real numbers. It is kept on the stack, in at most 64 KiB.
_DEPTH = 256
# So many rows of the left matrix go through every panel before the next rows do, so that they stay in the cache.
_BAND = 768
# With fewer rows than this, the copies take longer than the arithmetic.
_MIN_ROWS = 16
# A result of this size stays in the cache.
_SMALL_RESULT_BYTES = 256 << 10
# A product with few terms does little but write its result, which BLAS does faster, unless it is small
# and complex.
_FEW_TERMS = 64
# OpenBLAS keeps to older kernels if it does not know the processor, or if OPENBLAS_CORETYPE tells it to.
_BLAS_LACKS_AVX512 = any(
    library["internal_api"] == "openblas"
    and str(library.get("architecture")).lower() not in ("skylakex", "cooperlake", "sapphirerapids")
    for library in threadpool_info()
)


class _Variant(NamedTuple):
    processor: Processor
    dtype: DType
    vectors: int  # in each row of a panel
    by_columns: bool  # whether the right matrix is column-major


def suits(processor: Processor, dtype: DType, m: int, n: int, k: int) -> bool:
    """Whether to use a kernel from here for an m × k matrix times a k × n one.

    For a small result it matches or beats BLAS. For a large one it is up to a third slower than OpenBLAS's kernels for
    AVX-512, and up to twice as fast as its older ones.
    """
    row_bytes = n * dtype.itemsize
    if not processor.has_avx512 or m < _MIN_ROWS or row_bytes < processor.vector_bytes:
        return False
    is_small = m * row_bytes <= _SMALL_RESULT_BYTES
    if k <= _FEW_TERMS:
        return is_small and dtype.kind == "c"
    return is_small or _BLAS_LACKS_AVX512


def address(processor: Processor, dtype: DType, columns: int, by_columns: bool) -> int:
    """A kernel for c ← a b, where the rows of c are contiguous, and so are those of b or else its columns.

    Its arguments are m, n and k; a, with its strides down and across; b, with the one of its strides that is not 1;
    and c, with its stride down.
    """
    vectors = -(-columns * dtype.itemsize // processor.vector_bytes)
    panels = -(-vectors // max(_ROWS))
    variant = _Variant(processor, dtype, -(-vectors // panels), by_columns)
    if variant not in _COMPILED:
        module = Module(processor)
        _Writer(Function(module, "panels"), variant).write()
        _COMPILED.setdefault(variant, MachineCode(module))  # if two threads race, both use the first one's
    return _COMPILED[variant].address("panels")


# There are 32 variants, so their code is kept for good.
_COMPILED: dict[_Variant, MachineCode] = {}


class _Span(NamedTuple):
    """The terms and the columns of one panel, in real numbers."""

    first_term: Value
    terms: Value
    columns: list[Value]  # the first of each vector


class _Writer:
    def __init__(self, function: Function, variant: _Variant) -> None:
        self._function, self._variant, self._zero = function, variant, function.constant(0)
        self._dtype, self._parts = real_dtype(variant.dtype), 2 if variant.dtype.kind == "c" else 1
        self._lanes = variant.processor.vector_bytes // self._dtype.itemsize
        words, positions = function.parameter(POINTER), itertools.count()

        def read(*dtypes: DType) -> list[Value]:
            return [access.read_word(words, next(positions), dtype) for dtype in dtypes]

        self._m, self._n, self._k = read(INT64, INT64, INT64)
        self._a, self._a_down, self._a_across = read(POINTER, INT64, INT64)
        self._b, self._b_step, self._c, self._c_down = read(POINTER, INT64, POINTER, INT64)
        self._panel = Value(function, "%panel", POINTER)
        function.effect(
            f"%panel = alloca i8, i32 {_DEPTH * variant.vectors * variant.processor.vector_bytes}, align 64"
        )

    def write(self) -> None:
        function, variant, zero, lanes = self._function, self._variant, self._zero, self._lanes
        depth = _DEPTH // self._parts

        def band(top: Value, _: list[Value]) -> list[Value]:
            return function.loop(zero, self._k, depth, lambda first_term, _: panels(top, first_term))

        def panels(top: Value, first_term: Value) -> list[Value]:
            bottom, terms = (top + _BAND).intrinsic("smin", self._m), (self._k - first_term).intrinsic("smin", depth)

            def panel(first: Value, _: list[Value]) -> list[Value]:
                span = _Span(first_term, terms, [first + vector * lanes for vector in range(variant.vectors)])
                (self._copy_columns if variant.by_columns else self._copy_rows)(span)
                return function.loop(top, bottom, _ROWS[variant.vectors], lambda row, _: self._multiply(row, span))

            return function.loop(zero, self._n * self._parts, variant.vectors * lanes, panel)

        function.loop(zero, self._m, _BAND, band)
        function.finish()

    def _copy_rows(self, span: _Span) -> None:
        def copy(term: Value, _: list[Value]) -> list[Value]:
            start = (span.first_term + term) * self._b_step
            for vector, column in enumerate(span.columns):
                x = access.load(self._place(self._b, start, column), self._mask(column))
                for part, form in enumerate([x, times_i(x)] if self._parts == 2 else [x]):
                    access.store(self._in_panel(term * self._parts + part, vector), Lanes(self._lanes), form)
            return []

        self._function.loop(self._zero, span.terms, 1, copy)

    def _copy_columns(self, span: _Span) -> None:
        """Squares are transposed in registers. Columns past the end repeat the last one."""
        function, lanes, parts = self._function, self._lanes, self._parts

        def copy_square(vector: Value, row: Value) -> list[Value]:
            first = (span.columns[0] + vector * lanes) >> (parts - 1)
            mask, columns = Lanes(lanes, access.first_lanes(span.terms * parts - row, lanes)), []
            for column in range(lanes // parts):
                start = (first + column).intrinsic("smin", self._n - 1) * self._b_step + span.first_term
                x = access.load(self._place(self._b, start, row), mask)
                if parts == 2:  # the real parts of x and i·x are (re, −im), and their imaginary parts are (im, re)
                    x = x.shuffle([lane + lane % 2 * lanes for lane in range(lanes)], -x)
                columns += [x, times_i(x)] if parts == 2 else [x]
            for number, each in enumerate(access.as_rows(columns)):
                access.store(self._in_panel(row + number, vector), Lanes(lanes), each)
            return []

        def copy(vector: Value, _: list[Value]) -> list[Value]:
            return function.loop(self._zero, span.terms * parts, lanes, lambda row, _: copy_square(vector, row))

        function.loop(self._zero, function.constant(len(span.columns)), 1, copy)

    def _multiply(self, first_row: Value, span: _Span) -> list[Value]:
        """Adds one panel's terms to a block of c. Rows past the end repeat the last one."""
        function, vectors = self._function, range(len(span.columns))
        rows = [(first_row + row).intrinsic("smin", self._m - 1) for row in range(_ROWS[len(vectors)])]
        corner = self._a.advanced(span.first_term * self._a_across * self._parts, self._dtype)

        def step(term: Value, totals: list[Value]) -> list[Value]:
            # LLVM cannot see through "freeze". Otherwise it gives each row a pointer of its own to move on.
            a_column = corner.advanced(term * (self._a_across * self._parts), self._dtype).unary("freeze")
            # The rows of the next block take turns to be fetched.
            access.prefetch(self._place(a_column, (first_row + len(rows) + (term & 7)) * self._a_down, 0).pointer)
            for part in range(self._parts):
                places = [self._in_panel(term * self._parts + part, vector) for vector in vectors]
                right = [access.load(place, Lanes(self._lanes)) for place in places]
                updated: list[Value] = []
                for row in rows:
                    left = access.load(self._place(a_column, row * self._a_down, part), Lanes(1))
                    for vector in right:
                        updated.append(left.intrinsic("fmuladd", vector, totals[len(updated)]))
                totals = updated
            return totals

        block = [
            (self._place(self._c, row * self._c_down, column), self._mask(column))
            for row in rows
            for column in span.columns
        ]
        for place, _ in block:
            access.prefetch(place.pointer)
        zeros = [function.constant(0, self._dtype).spread(self._lanes)] * len(block)
        totals = function.loop(self._zero, span.terms, 1, step, zeros)
        # Every load comes before any store, since rows may repeat.
        totals = [total + access.load(*each, span.first_term > 0) for total, each in zip(totals, block, strict=True)]
        for (place, mask), total in zip(block, totals, strict=True):
            access.store(place, mask, total)
        return []

    def _place(self, matrix: Value, elements: Value, reals: Value | int) -> Place:
        return Place(matrix.advanced(elements * self._parts, self._dtype).advanced(reals, self._dtype), self._dtype, 1)

    def _in_panel(self, row: Value, vector: Value | int) -> Place:
        start = self._panel.advanced(row * (self._variant.vectors * self._lanes), self._dtype)
        return Place(start.advanced(vector * self._lanes, self._dtype), self._dtype, 1)

    def _mask(self, column: Value) -> Lanes:
        return Lanes(self._lanes, access.first_lanes(self._n * self._parts - column, self._lanes))
