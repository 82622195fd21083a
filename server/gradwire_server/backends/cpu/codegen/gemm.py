"""Matrix products that read their operands where they lie.

BLAS first copies both operands into a layout of its own. For a tile of rows and a thin matrix, that copy costs several
times the arithmetic. Here a block of the result stays in registers, and each step of the sum multiplies a few vectors
from a row of the right matrix by single elements from a column of the left one.
"""

import itertools
from typing import NamedTuple

from gradwire_proto.dtypes import INT64, DType
from gradwire_server.backends.cpu.codegen import access
from gradwire_server.backends.cpu.codegen.access import Lanes, Place
from gradwire_server.backends.cpu.codegen.ir import POINTER, Function, Module, Value, where
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.processor import Processor

# Each row of a block takes a register for its address.
_MAX_ROWS = 8
# A processor overlaps about this many multiply-adds, so a smaller block takes no less time for each step.
_IN_FLIGHT = 8
_PREFETCH_BYTES = 8192


class Block(NamedTuple):
    """The part of the result that is in registers at once."""

    processor: Processor
    dtype: DType
    rows: int
    vectors: int  # in each row
    by_columns: bool  # whether the result is column-major

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // self.dtype.itemsize

    def cost(self, m: int, n: int, k: int) -> int:
        """Of a whole product, in multiply-adds of vectors."""
        blocks = -(-m // self.rows) * -(-n // (self.vectors * self.lanes))
        loads = self.rows + self.vectors  # each takes as long as one and a half multiply-adds
        step = max(self.rows * self.vectors, 3 * loads // 2, _IN_FLIGHT)
        return blocks * (k * step + self.vectors * (4 * self.lanes if self.by_columns else 2 * self.rows))


def blocks_for(processor: Processor, dtype: DType, m: int, by_columns: bool) -> list[Block]:
    """The blocks that fit in registers. There are none for a processor that cannot mask its loads."""
    if dtype.kind != "f" or processor.vector_bytes < 32:
        return []
    blocks = []
    registers, widest = (32, 4) if processor.has_avx512 else (16, 3)
    for vectors in range(1, widest + 1):
        # Beside the block are one row from the right matrix, and one element from the left.
        rows = min(_MAX_ROWS, (registers - 1) // vectors - 1)
        if m <= 2 * rows:
            rows = m if m <= rows else -(-m // 2)
        blocks.append(Block(processor, dtype, rows, vectors, by_columns))
    return blocks


def address(block: Block) -> int:
    """A kernel for c ← a b, where the rows of b are contiguous.

    Its arguments are m, n and k; a, with its strides down and across; b, with its stride down; and c, with the one of
    its strides that is not 1.
    """
    if block not in _COMPILED:
        module = Module(block.processor)
        _Writer(Function(module, "gemm"), block).write()
        _COMPILED.setdefault(block, MachineCode(module))  # if two threads race, both use the first one's
    return _COMPILED[block].address("gemm")


# There are about a hundred blocks, so their code is kept for good.
_COMPILED: dict[Block, MachineCode] = {}


class _Writer:
    def __init__(self, function: Function, block: Block) -> None:
        self._function, self._block = function, block
        words, positions = function.parameter(POINTER), itertools.count()

        def read(*dtypes: DType) -> list[Value]:
            return [access.read_word(words, next(positions), dtype) for dtype in dtypes]

        self._m, self._n, self._k = read(INT64, INT64, INT64)
        self._a, self._a_down, self._a_across = read(POINTER, INT64, INT64)
        self._b, self._b_down = read(POINTER, INT64)
        self._c, self._c_step = read(POINTER, INT64)

    def write(self) -> None:
        block, n = self._block, self._n
        if block.processor.has_avx512:
            self._panels(n, block.vectors, masked=True)
        else:
            # Masks are slow here, so they are only for a result that is narrower than one vector.
            self._panels(where(n < block.lanes, 0, n), block.vectors, masked=False)
            self._panels(where(n < block.lanes, n, 0), 1, masked=True)
        self._function.finish()

    def _panels(self, width: Value, vectors: int, *, masked: bool) -> None:
        """Without masks, a vector that would pass the end of a row moves back, and repeats some columns."""
        function, block, zero = self._function, self._block, self._function.constant(0)

        def panel(first_column: Value, _: list[Value]) -> list[Value]:
            columns = [first_column + vector * block.lanes for vector in range(vectors)]
            if masked:
                masks = [Lanes(block.lanes, access.first_lanes(width - column, block.lanes)) for column in columns]
            else:
                columns = [column.intrinsic("smin", width - block.lanes) for column in columns]
                masks = [Lanes(block.lanes)] * vectors
            return function.loop(zero, self._m, block.rows, lambda row, _: self._multiply(row, columns, masks))

        function.loop(zero, width, vectors * block.lanes, panel)

    def _multiply(self, first_row: Value, columns: list[Value], masks: list[Lanes]) -> list[Value]:
        function, block, dtype = self._function, self._block, self._block.dtype
        # Rows past the end repeat the last one, so the last block needs no code of its own.
        rows = [(first_row + row).intrinsic("smin", self._m - 1) for row in range(block.rows)]
        # Long rows are fetched a whole block ahead.
        distance = (self._a_down * block.rows).intrinsic("smax", _PREFETCH_BYTES // dtype.itemsize)
        ahead = self._a.advanced(first_row * self._a_down + distance, dtype)

        def step(term: Value, totals: list[Value]) -> list[Value]:
            # LLVM cannot see through "freeze". Otherwise it gives each row a pointer of its own to move on.
            a_column = self._a.advanced(term * self._a_across, dtype).unary("freeze")
            b_row = self._b.advanced(term * self._b_down, dtype)
            right = [
                access.load(Place(b_row.advanced(column, dtype), dtype, 1), mask)
                for column, mask in zip(columns, masks, strict=True)
            ]
            # Rows that are read side by side defeat the processor's own prefetching.
            access.prefetch(ahead.advanced(term * block.rows, dtype))
            updated: list[Value] = []
            for row in rows:
                left = access.load(Place(a_column.advanced(row * self._a_down, dtype), dtype, 0), Lanes(1))
                for vector in right:
                    updated.append(left.intrinsic("fmuladd", vector, totals[len(updated)]))
            return updated

        zeros = [function.constant(0, dtype).spread(block.lanes)] * (block.rows * len(columns))
        totals = function.loop(function.constant(0), self._k, 1, step, zeros)
        for vector, (column, mask) in enumerate(zip(columns, masks, strict=True)):
            results = totals[vector :: len(columns)]
            if block.by_columns:
                self._store_columns(results, first_row, column)
                continue
            for row, result in zip(rows, results, strict=True):
                access.store(Place(self._c.advanced(row * self._c_step + column, dtype), dtype, 1), mask, result)
        return []

    def _store_columns(self, rows: list[Value], first_row: Value, first_column: Value) -> None:
        block, dtype = self._block, self._block.dtype
        padded = rows + rows[-1:] * (_MAX_ROWS - len(rows))
        inside = access.first_lanes((self._m - first_row).intrinsic("smin", block.rows), _MAX_ROWS)
        for lane in range(block.lanes):
            column = first_column + lane
            with self._function.only_if(column < self._n):
                place = Place(self._c.advanced(column * self._c_step + first_row, dtype), dtype, 1)
                access.store(place, Lanes(_MAX_ROWS, inside), access.column_of(padded, block.lanes, lane))
