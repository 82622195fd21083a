"""How work is shared among blocks and threads. A wave is as many of a kernel's blocks as the GPU holds at once."""

import functools
from typing import NamedTuple

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cuda.sources import SHARED_BYTES, THREADS

# No multiprocessor holds more threads than this. A kernel's registers often allow fewer.
MAX_RESIDENT_BLOCKS = 2048 // THREADS
WARP = 32
_STEPS_PER_THREAD = 4  # fewer would not repay a thread's start, and its share of a merge
_STEPS_PER_SEGMENT = 8  # for each thread; fewer would not repay the second merge
_MAX_LONE_STEPS = 1024  # a thread takes no more, while its team could be larger


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def grid_for(wave: int, steps: int) -> int:
    """Blocks for a kernel that loops over the grid: a few waves of them at most."""
    return min(ceil_div(steps, THREADS), 4 * wave)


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
        # Enough items to give each thread a few elements, while leaving room for other blocks.
        largest = max(rows * columns for rows, columns in shapes)
        per_block = max(1, min(_STEPS_PER_THREAD * THREADS // largest, SHARED_BYTES // 2 // item_bytes))
        return cls(per_block, per_block * item_bytes)


class Teams(NamedTuple):
    """A launch of a reduction; teams.cuh explains the terms."""

    size: int
    segments: int
    blocks: int


def max_partials(wave: int, *, along_rows: bool) -> int:
    """A bound on the results that a launch's segments leave, however large it is: one for each team and lane."""
    return wave if along_rows else wave * WARP


@functools.lru_cache(maxsize=4096)
def teams_for(wave: int, positions: int, steps: int, lanes: int, *, along_rows: bool, repeats: bool = False) -> Teams:
    """A team that `repeats` its sweep has no segments. It is kept large, so that its block's data stays cached."""
    size = _power_of_two(ceil_div(steps, _STEPS_PER_THREAD))
    if along_rows:
        size = min(max(size, min(_power_of_two(steps), WARP)), THREADS)
    else:
        # Teams side by side read a warp's worth of neighbours. If they fill the GPU alone, members only add merging.
        neighbours = min(_power_of_two(positions), WARP // lanes)
        enough = max(ceil_div(2 * wave * THREADS, positions), ceil_div(steps, _MAX_LONE_STEPS))
        size = min(size, THREADS if repeats else _power_of_two(enough), THREADS // neighbours)
    tiles = ceil_div(positions, THREADS // size)
    segments = 1 if repeats else max(1, min(wave // tiles, steps // (size * _STEPS_PER_SEGMENT)))
    return Teams(size, segments, tiles * segments)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
