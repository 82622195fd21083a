"""Addresses in device memory."""

from collections.abc import Iterable
from typing import NamedTuple

ALIGNMENT = 256


class Pointer(NamedTuple):
    """An address, with the buffer in which every access through it must stay. The test device holds kernels to that."""

    start: int
    nbytes: int
    offset: int = 0  # it may lead outside the buffer, if indices lead back in

    @property
    def address(self) -> int:
        return self.start + self.offset

    def part(self, offset: int, nbytes: int) -> "Pointer":
        return Pointer(self.address + offset, nbytes) if nbytes else NULL

    def split(self, sizes: Iterable[int]) -> list["Pointer"]:
        """Aligned buffers of these sizes, end to end. They take `room_for(sizes)` bytes."""
        parts, offset = [], 0
        for nbytes in sizes:
            parts.append(self.part(offset, nbytes))
            offset += aligned(nbytes)
        return parts


NULL = Pointer(0, 0)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def room_for(sizes: Iterable[int]) -> int:
    return sum(map(aligned, sizes))
