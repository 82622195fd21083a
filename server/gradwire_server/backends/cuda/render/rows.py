"""Writes a kernel of rows. A block takes a row for each team of lanes at every step, and keeps its totals in registers.

What does not vary from row to row is computed first. It stays in registers while there are any to spare, and
otherwise in a table in shared memory.
"""

from collections import Counter
from collections.abc import Iterator
from typing import cast

from gradwire_server.backends.cuda.instructions import combiner, stored_type_of, type_of
from gradwire_server.backends.cuda.loops import TOTAL_BYTES, Shares
from gradwire_server.backends.cuda.render.staging import Staging, stagings_of
from gradwire_server.backends.cuda.render.text import SharedMemory, Writer
from gradwire_server.backends.cuda.sources import SHARED_BYTES, THREADS
from gradwire_server.compiler.kernel import LANE, ROW, Element, Instruction, Kernel, Output
from gradwire_server.compiler.registers import FEW_REGISTERS, peak_registers, registers_of

_MAX_TABLE_BYTES = SHARED_BYTES // 2
# The count of registers is rough, so values that could be in the table take none of the last ones.
_MOST_FILLED = 150


class RowWriter(Writer):
    kind = "rows"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._lanes = cast(int, kernel.sizes[LANE])
        self._rows_per_step = THREADS // self._lanes
        self._varying = [ROW in loops for loops in kernel.dependencies()]
        self._totals = {n: each for n, each in enumerate(kernel.outputs) if each.is_total}
        self._shared, self._is_in_loop = SharedMemory(), False
        needed = peak_registers(kernel.body, kernel.outputs, self._varying)
        self.resident_blocks = 2 if needed <= FEW_REGISTERS else 1
        self._table: set[int] = set()
        for number in self._without_registers((FEW_REGISTERS if needed <= FEW_REGISTERS else _MOST_FILLED) - needed):
            dtype = kernel.body[number].dtype
            if self._shared.nbytes < _MAX_TABLE_BYTES:
                # Volatile, or the compiler would move its loads out of the loop, into registers that are not there.
                self._shared.take(f"table{number}", f"volatile {type_of(dtype)}", self._lanes * dtype.itemsize)
                self._table.add(number)
        self._staged: dict[int, Staging] = {}
        for operand, staging in stagings_of(kernel).items():
            dtype = kernel.operands[operand].dtype
            if self._shared.nbytes + (nbytes := self._rows_per_step * staging.pitch * dtype.itemsize) <= SHARED_BYTES:
                self._shared.take(f"tile{operand}", stored_type_of(dtype), nbytes)
                self._staged[operand] = staging
        self.geometry = Shares(1, max(self._shared.nbytes, THREADS * TOTAL_BYTES))

    def _without_registers(self, spare: int) -> list[int]:
        """The values from before the loop that do not fit so many registers. It keeps those that it uses most."""
        body = self._kernel.body
        inside = [each for each, varies in zip(body, self._varying, strict=True) if varies]
        uses = Counter(
            n for each in inside for n in each.arguments if not self._varying[n] and body[n].name != "constant"
        )
        left_over = []
        for number, _ in uses.most_common():
            spare -= registers_of(body[number])
            if spare < 0:
                left_over.append(number)
        return left_over

    def lines(self) -> Iterator[str]:
        numbers, per_step = range(len(self._kernel.body)), self._rows_per_step
        yield from self._shared.declarations
        yield "const Index i0 = blockIdx.x;"
        yield f"const int i{LANE} = threadIdx.x % {self._lanes}, seat = threadIdx.x / {self._lanes};"
        yield from self._definitions(number for number in numbers if not self._varying[number])
        if self._table:
            yield from (f"if (seat == 0) table{number}[i{LANE}] = v{number};" for number in sorted(self._table))
            yield "__syncthreads();"
        for number, output in self._totals.items():
            yield f"{self._type(output)} total{number} = {self._identity(output)};"

        yield "#pragma unroll 1"
        yield f"for (Index first = i0 * {per_step}; first < n{ROW}; first += n0 * {per_step}) {{"
        self._is_in_loop = True
        yield from self._step()
        self._is_in_loop = False
        yield "}"
        yield from self._merged_totals()

    def _step(self) -> Iterator[str]:
        """A team past the last row repeats that row, since the whole warp must take part in each shuffle."""
        outputs, ready = self._kernel.outputs, self._ready_outputs()
        written = {output.element.operand for output in outputs}
        yield f"const int rows = int(lesser(n{ROW} - first, Index({self._rows_per_step})));"
        yield "const bool active = seat < rows;"
        yield "const int row = active ? seat : rows - 1;"
        yield f"const Index i{ROW} = first + row;"
        if self._staged:
            yield "__syncthreads();"
            yield from (self._copy("load_rows", operand) for operand in self._staged if operand not in written)
            yield "__syncthreads();"
        for number, varies in enumerate(self._varying):
            if varies:
                yield from self._definitions([number])
            for each in ready.get(number, ()):
                yield self._output(each, outputs[each])
        if written & self._staged.keys():
            yield "__syncthreads();"
            yield from (self._copy("store_rows", operand) for operand in self._staged if operand in written)

    def _output(self, number: int, output: Output) -> str:
        if number in self._totals:
            return f"if (active) total{number} = {self._combined(str(output.combine), f'total{number}', output.value)};"
        writes = " && ".join(["active", *self._has_element(output.element)])
        return f"if ({writes}) {self._store(output, self._name(output.value))}"

    def _merged_totals(self) -> Iterator[str]:
        if self._totals:
            yield "__syncthreads();"
        for number, output in self._totals.items():
            total, has_element = f"total{number}", self._has_element(output.element)
            width = self._lanes if LANE in self._kernel.moving_loops(output.element) else 1
            if has_element:
                yield f"if (!({has_element[0]})) {total} = {self._identity(output)};"
            yield f"{total} = merged_in_block<{width}>({total}, {self._combiner(output)}());"
            yield f"if ({' && '.join([f'threadIdx.x < {width}', *has_element])}) {self._store(output, total)}"

    def _copy(self, function: str, operand: int) -> str:
        first, width, stride, pitch = self._staged[operand]
        start = f"p{operand} + (first * {stride} + {first})"
        return f"{function}<{self._rows_per_step}, {width}, {stride}, {pitch}>(tile{operand}, {start}, rows);"

    def _name(self, number: int) -> str:
        return f"table{number}[i{LANE}]" if self._is_in_loop and number in self._table else f"v{number:d}"

    def _value(self, instruction: Instruction) -> str:
        name, dtype, arguments, attribute = instruction
        if name == "across":
            return f"across<{self._lanes}>({self._name(arguments[0])}, {combiner(str(attribute), dtype)}())"
        if name == "from_lane":
            return f"from_lane<{self._lanes}>({self._name(arguments[0])}, {attribute:d})"
        return super()._value(instruction)

    def _guarded(self, element: Element, value: str, guards: list[str]) -> str:
        return super()._guarded(element, value, [*guards, *self._has_element(element)])

    def _has_element(self, element: Element) -> list[str]:
        return [f"i{LANE} < {element.lanes:d}"] if element.lanes else []

    def _in_memory(self, element: Element) -> str:
        if (staging := self._staged.get(element.operand)) is None:
            return super()._in_memory(element)
        within_row = self._offset(element, ["", "", f"i{LANE}"])
        return f"tile{element.operand}[row * {staging.pitch} + int({within_row} - {staging.first})]"
