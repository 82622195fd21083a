"""Copies between two layouts, in blocks that are turned in registers. A gather would take a step for each element.

A block is read as pieces of 16 bytes, one from each of several rows of the source, and written as whole vectors.
Shuffles within 16 bytes are the cheapest that a processor has, and these are all that it takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradwire_proto.dtypes import FLOAT64, DType
from gradwire_server.backends.cpu.codegen import access
from gradwire_server.backends.cpu.codegen.access import Lanes, Place
from gradwire_server.backends.cpu.codegen.ir import Function, Value, where
from gradwire_server.compiler.kernel import Element, Form, Kernel

_PIECE_BYTES = 16
# A stack's rows are fetched this far ahead, so that they arrive while the kernels between two copies compute.
_ROWS_AHEAD = 32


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

    def write(self) -> None:
        source, target = self._sides
        # The longer loop goes outside, so that short rows are read or written in order.
        outer = [loop for loop in range(len(self._sizes)) if loop not in (source.loop, target.loop)]
        order = [*outer, *sorted((source.loop, target.loop), reverse=True)]
        steps = {source.loop: 2 * self._piece // source.parts, target.loop: self._lanes // target.parts}
        too_short = (self._sizes[source.loop] < steps[source.loop]) | (self._sizes[target.loop] < steps[target.loop])
        self._nest(order, steps, too_short ^ True, {})
        self._nest(order, {}, too_short, {})

    def _nest(self, order: list[int], steps: dict[int, int], wanted: Value, at: dict[int, Value]) -> list[Value]:
        """In blocks with these steps, or element by element. The last block moves back, and repeats some elements."""
        if len(at) == len(order):
            (self._copy_block if steps else self._copy_element)(at)
            return []
        loop = order[len(at)]
        size, step = self._sizes[loop], steps.get(loop, 1)

        def iteration(index: Value, _: list[Value]) -> list[Value]:
            return self._nest(order, steps, wanted, at | {loop: index.intrinsic("smin", size - step)})

        return self._function.loop(self._function.constant(0), size if at else where(wanted, size, 0), step, iteration)

    def _copy_element(self, at: dict[int, Value]) -> None:
        for part in range(self._parts):
            source, target = (self._place(operand, at, 0, 0, part) for operand in (0, 1))
            access.store(target, Lanes(1), access.load(source, Lanes(1)))

    def _copy_block(self, at: dict[int, Value]) -> None:
        (source, target), piece = self._sides, self._piece
        rows = [self._place(0, at, target.loop, *divmod(lane, target.parts)) for lane in range(self._lanes)]
        if target.loop > source.loop:
            self._fetch_ahead(0, at, target.loop, self._lanes // target.parts)
        else:
            self._fetch_ahead(1, at, source.loop, 2 * piece // source.parts)
        for first in 0, piece:
            pieces = [access.load(_advanced(row, first, self._dtype), Lanes(piece)) for row in rows]
            vectors = [_joined(pieces[number::piece]) for number in range(piece)]
            for _ in range(piece.bit_length() - 1):
                pairs = zip(vectors[: piece // 2], vectors[piece // 2 :], strict=True)
                vectors = [_interleaved(a, b, piece, half) for a, b in pairs for half in (0, piece // 2)]
            for column, vector in enumerate(vectors, first):
                access.store(self._place(1, at, source.loop, *divmod(column, source.parts)), Lanes(self._lanes), vector)

    def _fetch_ahead(self, operand: int, at: dict[int, Value], loop: int, rows: int) -> None:
        for row in range(rows):
            access.prefetch(self._place(operand, at | {loop: at[loop] + _ROWS_AHEAD}, loop, row, 0).pointer)

    def _place(self, operand: int, at: dict[int, Value], loop: int, further: int, part: int) -> Place:
        """Of one part of the element that is so many further along a loop."""
        pointer, strides = self._operands[operand]
        for each, index in at.items():
            pointer = pointer.advanced(index * strides[each], self._stored)
        for stride, count in (strides[loop], further), (strides[-1], part):
            pointer = pointer.advanced(stride * count if count else 0, self._stored)
        return Place(pointer, self._dtype, 1)


def _advanced(place: Place, count: int, dtype: DType) -> Place:
    return place._replace(pointer=place.pointer.advanced(count, dtype))


def _joined(pieces: list[Value]) -> Value:
    return pieces[0] if len(pieces) == 1 else pieces[0].shuffle(range(2 * pieces[0].lanes), pieces[1])


def _interleaved(a: Value, b: Value, piece: int, start: int) -> Value:
    """Within each piece, half of a's elements alternate with half of b's."""
    firsts = [first + start + step for first in range(0, a.lanes, piece) for step in range(piece // 2)]
    return a.shuffle([lane for first in firsts for lane in (first, a.lanes + first)], b)
