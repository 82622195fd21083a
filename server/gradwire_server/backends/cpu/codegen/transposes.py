"""Copies between two layouts, in blocks that are turned in registers. A gather would take a step for each element.

A block is read as pieces of 16 bytes, one from each of several rows of the source, and written as whole vectors.
Shuffles within 16 bytes are the cheapest that a processor has, and these are all that it takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradwire_proto.dtypes import FLOAT64
from gradwire_server.backends.cpu.codegen import access
from gradwire_server.backends.cpu.codegen.access import Lanes, Place
from gradwire_server.backends.cpu.codegen.ir import UINT8, Function, Value, where
from gradwire_server.compiler.kernel import Element, Form, Kernel

_PIECE_BYTES = 16
# A stack's rows are fetched this far ahead, so that they arrive while the kernels between two copies compute.
_ROWS_AHEAD = 16


class Side(NamedTuple):
    """The source or the target."""

    loop: int  # the one along which it is contiguous
    parts: int  # how many numbers lie side by side for each step of that loop: 2 if they are a complex number's


def sides_of(kernel: Kernel) -> tuple[Side, Side] | None:
    """If the kernel only copies an array to one that is contiguous along another loop."""
    if kernel.form is not Form.NEST or len(kernel.operands) != 2 or len(kernel.body) != len(kernel.outputs):
        return None
    for element, value, combine, *_ in kernel.outputs:
        if combine or kernel.body[value].name != "load" or kernel.body[value].attribute != Element(0, element.at):
            return None
    (dtype, _), rank, sides = kernel.operands[0], len(kernel.sizes), []
    for other_dtype, strides in kernel.operands:
        parts = 2 if strides[rank:] == (1,) else 1
        if other_dtype != dtype or len(strides) != rank + len(kernel.body) - 1 or parts not in strides[:rank]:
            return None
        sides.append(Side(strides.index(parts), parts))
    source, target = sides
    both_planar = len(kernel.body) == 2 and source.parts == target.parts == 1
    if source.loop == target.loop or both_planar or dtype.itemsize * min(source.parts, target.parts) not in (4, 8):
        return None
    is_narrow = any((kernel.sizes[loop] or 32) * parts * dtype.itemsize < 32 for loop, parts in sides)
    is_broadcast = kernel.operands[0].strides[target.loop] == 0
    return None if is_narrow or is_broadcast else (source, target)


class Transposer:
    def __init__(
        self,
        function: Function,
        kernel: Kernel,
        sides: tuple[Side, Side],
        sizes: Sequence[Value | int],
        operands: Sequence[tuple[Value, list[Value | int]]],
    ) -> None:
        self._function, self._operands, self._sides = function, operands, sides
        self._sizes = [function.constant(size) if isinstance(size, int) else size for size in sizes]
        self._stored = self._dtype = kernel.operands[0].dtype
        self._parts = len(kernel.body)
        if sides[0].parts == sides[1].parts == 2:  # a complex64 moves as one float64
            self._dtype, self._parts = FLOAT64, 1
            self._sides = sides[0]._replace(parts=1), sides[1]._replace(parts=1)
        self._piece = _PIECE_BYTES // self._dtype.itemsize
        self._lanes = min(32, function.module.processor.vector_bytes) // self._dtype.itemsize
        source, target = self._sides
        self._steps = {source.loop: 2 * self._piece // source.parts, target.loop: self._lanes // target.parts}
        # The kernel's last loop is its longest. It goes outside, so that short rows are read or written in order.
        others = [loop for loop in range(len(sizes)) if loop not in self._steps]
        self._order = [*others, *sorted(self._steps, reverse=True)]

    def write(self) -> None:
        first, second = (self._sizes[loop] < step for loop, step in self._steps.items())
        too_short = first | second
        self._nest(self._steps, too_short, {})
        self._nest({}, too_short ^ True, {})

    def _nest(self, steps: dict[int, int], skipped: Value, at: dict[int, Value]) -> list[Value]:
        """In blocks with these steps, or element by element. The last block moves back, and repeats some elements."""
        if len(at) == len(self._order):
            (self._copy_block if steps else self._copy_element)(at)
            return []
        loop = self._order[len(at)]
        size, step = self._sizes[loop], steps.get(loop, 1)

        def iteration(index: Value, _: list[Value]) -> list[Value]:
            return self._nest(steps, skipped, at | {loop: index.intrinsic("smin", size - step)})

        return self._function.loop(self._function.constant(0), where(skipped, 0, size), step, iteration)

    def _copy_element(self, at: dict[int, Value]) -> None:
        for part in range(self._parts):
            source, target = (self._place(operand, at, part) for operand in (0, 1))
            access.store(target, Lanes(1), access.load(source, Lanes(1)))

    def _copy_block(self, at: dict[int, Value]) -> None:
        piece, lanes = self._piece, self._lanes
        self._fetch_ahead(at)
        rows, columns = self._lines(0, at, lanes), self._lines(1, at, 2 * piece)
        for first in 0, piece:
            starts = [row._replace(pointer=row.pointer.advanced(first, self._dtype)) for row in rows]
            pieces = [access.load(start, Lanes(piece)) for start in starts]
            vectors = [_joined(pieces[number::piece]) for number in range(piece)]
            for _ in range(piece.bit_length() - 1):
                pairs = zip(vectors[: piece // 2], vectors[piece // 2 :], strict=True)
                vectors = [_interleaved(a, b, piece, half) for a, b in pairs for half in (0, piece // 2)]
            for column, vector in zip(columns[first:], vectors, strict=False):
                access.store(column, Lanes(lanes), vector)

    def _lines(self, operand: int, at: dict[int, Value], count: int) -> list[Place]:
        """Where a block's contiguous runs start. Each is found from the last, so that no register holds an offset."""
        (loop, parts), strides = self._sides[1 - operand], self._operands[operand][1]
        first, lines = self._place(operand, at), list[Place]()
        while len(lines) < count:
            lines += [first, first._replace(pointer=first.pointer.advanced(strides[-1], self._stored))][:parts]
            first = first._replace(pointer=first.pointer.advanced(strides[loop], self._stored))
        return lines

    def _fetch_ahead(self, at: dict[int, Value]) -> None:
        """Each block fetches its share of some later rows, of the operand whose rows the inner loop runs along."""
        inner, outer = sorted(side.loop for side in self._sides)
        operand = 0 if self._sides[0].loop == inner else 1
        ahead = self._place(operand, at | {outer: at[outer] + _ROWS_AHEAD, inner: at[inner] * self._steps[outer]})
        for offset in range(0, 2 * _PIECE_BYTES * self._lanes, access.LINE_BYTES):
            access.prefetch(ahead.pointer.advanced(offset, UINT8))

    def _place(self, operand: int, at: dict[int, Value], part: int = 0) -> Place:
        pointer, strides = self._operands[operand]
        for loop, index in at.items():
            pointer = pointer.advanced(index * strides[loop], self._stored)
        return Place(pointer.advanced(strides[-1] if part else 0, self._stored), self._dtype, 1)


def _joined(pieces: list[Value]) -> Value:
    return pieces[0] if len(pieces) == 1 else pieces[0].shuffle(range(2 * pieces[0].lanes), pieces[1])


def _interleaved(a: Value, b: Value, piece: int, start: int) -> Value:
    """Within each piece, half of a's elements alternate with half of b's."""
    firsts = [first + start + step for first in range(0, a.lanes, piece) for step in range(piece // 2)]
    return a.shuffle([lane for first in firsts for lane in (first, a.lanes + first)], b)
