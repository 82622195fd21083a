"""How work is shared among blocks and threads."""

from typing import NamedTuple

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.sources import SHARED_BYTES, THREADS

_WARP = 32
_RESIDENT_BLOCKS = 8  # that a multiprocessor can hold at once
_CELLS_PER_THREAD = 4  # at least, so that a thread has several loads in flight


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grid_for(device: Device, cells: int) -> int:
    """Blocks for a kernel that loops over its cells: a few waves of them at most."""
    return min(ceil_div(cells, THREADS * _CELLS_PER_THREAD), 4 * _RESIDENT_BLOCKS * device.multiprocessors)


class SharedMatrices(NamedTuple):
    """A launch of a kernel that keeps, for each item, some small matrices in shared memory."""

    per_block: int
    shared_bytes: int

    @classmethod
    def fit(cls, dtype: DType, *shapes: tuple[int, int]) -> "SharedMatrices | None":
        """None if one item does not fit. Rows are padded as in matrices.cuh."""
        item_bytes = dtype.itemsize * sum(rows * (columns | 1) for rows, columns in shapes)
        if item_bytes > SHARED_BYTES:
            return None
        # Enough items to give each thread a few cells, while leaving room for other blocks.
        largest = max(rows * columns for rows, columns in shapes)
        per_block = max(1, min(_CELLS_PER_THREAD * THREADS // largest, SHARED_BYTES // 2 // item_bytes))
        return cls(per_block, per_block * item_bytes)


class Teams(NamedTuple):
    """A launch of the reduction skeleton; reductions.cu explains the terms."""

    width: int
    team: int
    segments: int
    blocks: int

    @classmethod
    def of(cls, device: Device, count: int, reduced: int, inner: int) -> "Teams":
        columns = _power_of_two(inner)
        team = min(_power_of_two(ceil_div(reduced, _CELLS_PER_THREAD)), THREADS // min(columns, _WARP))
        width = min(columns, THREADS // team)
        tiles = ceil_div(count, THREADS // (width * team)) * ceil_div(inner, width)
        # Segments cost two more launches, so only slices that leave the GPU idle for long are cut.
        segments = 1
        if tiles < 2 * device.multiprocessors:
            segments = max(1, min(_RESIDENT_BLOCKS * device.multiprocessors // tiles, reduced // (team * 32)))
        return cls(width, team, segments, tiles * segments)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
