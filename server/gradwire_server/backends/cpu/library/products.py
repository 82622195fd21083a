"""Matrix products, shared between threads along the batch, the result, or the sum."""

import array
import ctypes
import itertools
import math

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu.codegen import panels
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.library.parallel import MIN_FLOPS, PIECE
from gradwire_server.backends.cpu.pool import Pool

# A sum of more terms than this is cut into runs, whose totals are added in double precision.
MAX_RUN = 2048
# An operand that BLAS cannot take as it stands is copied, in tiles of at most this many elements.
MAX_COPY = 4 * PIECE
# Reading an element from memory takes about as long as this many flops.
_FLOPS_PER_ELEMENT = 24

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def matmul(pool: Pool, a: Array, b: Array, out: Array) -> None:
    """out ← a b. The operands may have any strides."""
    (count, m, k), n = a.shape, b.shape[2]
    threads = parallel.useful_threads(pool, count * (2 * m * n * k + _FLOPS_PER_ELEMENT * (m * k + k * n + m * n + 64)))
    if is_long_sum(m, n, k):
        _sum_in_runs(pool, a, b, out, threads)
    elif threads == 1:
        with np.errstate(all="ignore"):
            _multiply(a, b, out)
    else:
        groups = _batch_groups(count, threads)
        down, across = _grid(m, n, threads // math.gcd(groups, threads))
        shares = parallel.shares(0, count, groups), parallel.shares(0, m, down), parallel.shares(0, n, across)

        def multiply(tile: tuple[slice, ...]) -> None:
            items, rows, columns = tile
            _multiply(a[items, rows], b[items, :, columns], out[items, rows, columns])

        parallel.each(pool, list(itertools.product(*shares)), multiply)


def is_long_sum(m: int, n: int, k: int) -> bool:
    return k > MAX_RUN and m * n <= PIECE


def _batch_groups(count: int, threads: int) -> int:
    """How many ways to cut the batch. If it is too short to share out evenly, its matrices are cut as well."""
    return threads if count >= 8 * threads else math.gcd(count, threads)


def _grid(m: int, n: int, tiles: int) -> tuple[int, int]:
    """Tiles down and across a product. Each packs its own copy of the operands, and square ones pack the least."""
    grids = [(tiles // across, across) for across in range(1, tiles + 1) if tiles % across == 0]
    return min(grids, key=lambda grid: m / grid[0] + n / grid[1])


def _sum_in_runs(pool: Pool, a: Array, b: Array, out: Array, threads: int) -> None:
    (count, m, k), n = a.shape, b.shape[2]
    spans = parallel.shares(0, k, threads // _batch_groups(count, threads))

    def multiply(a: Array, b: Array, out: Array) -> None:
        totals = np.zeros((len(spans), *out.shape), np.promote_types(out.dtype, np.float64))
        parallel.each(pool, range(len(spans)), lambda i: _add_runs(a[:, :, spans[i]], b[:, spans[i]], totals[i]))
        out[...] = totals.sum(axis=0)

    parallel.in_pieces(
        pool, multiply, a, b, out, elements=m * n, flops=2 * m * n * k + _FLOPS_PER_ELEMENT * k * (m + n)
    )


def _add_runs(a: Array, b: Array, total: Array) -> None:
    """total ← total + a b. Many runs go to NumPy at once, as another batch axis."""
    (count, m, k), n = a.shape, b.shape[2]
    # NumPy keeps the GIL unless a result has some hundreds of elements, so a small result takes more and shorter runs.
    length, start = MAX_RUN if m * n >= 64 else MAX_RUN // 8, 0
    while start < k:
        length = min(length, k - start)
        runs = min((k - start) // length, PIECE // total.size)
        span = slice(start, start + runs * length)
        sums = np.empty((count, runs, m, n), a.dtype)
        _multiply(
            a[:, :, span].reshape(count, m, runs, -1).swapaxes(1, 2), b[:, span].reshape(count, runs, -1, n), sums
        )
        total += sums.sum(axis=1, dtype=total.dtype)
        start = span.stop


def _multiply(a: Array, b: Array, out: Array) -> None:
    if a.shape[-1] == 1:
        np.multiply(a, b, out=out)
    elif _suits_panels(a, b, out):
        for item in np.ndindex(out.shape[:-2]):
            _by_panels(a[item], b[item], out[item])
    elif _needs_large_copy(a) or _needs_large_copy(b):
        out[...] = 0
        for item in np.ndindex(out.shape[:-2]):
            _add_in_tiles(a[item], b[item], out[item])
    else:
        np.matmul(a, b, out=out)


def _suits_panels(a: Array, b: Array, out: Array) -> bool:
    """Each matrix must repay a call from Python. NumPy does only half the work of a matrix times its transpose."""
    (m, k), n, size = a.shape[-2:], b.shape[-1], a.itemsize
    if 2 * m * n * k < MIN_FLOPS or not panels.suits(host_processor(), a.dtype, m, n, k):
        return False
    is_gram = m == n and a.ctypes.data == b.ctypes.data and a.strides == b.swapaxes(-1, -2).strides
    return size in b.strides[-2:] and out.strides[-1] == size and not is_gram


def _by_panels(a: Array, b: Array, out: Array) -> None:
    (a_down, a_across), (b_down, b_across), (out_down, _) = ([s // x.itemsize for s in x.strides] for x in (a, b, out))
    by_columns = b_across != 1
    operands = a.ctypes.data, a_down, a_across, b.ctypes.data, b_across if by_columns else b_down
    words = array.array("q", [*out.shape, len(b), *operands, out.ctypes.data, out_down])
    _KERNEL(panels.address(host_processor(), a.dtype, out.shape[1], by_columns))(words.buffer_info()[0])


def _needs_large_copy(a: Array) -> bool:
    (m, n), (down, across), size = a.shape[-2:], a.strides[-2:], a.itemsize
    if m * n <= MAX_COPY:
        return False
    return not ((across == size and down >= n * size) or (down == size and across >= m * size))


def _add_in_tiles(a: Array, b: Array, out: Array) -> None:
    """out ← out + a b, halving the longest side until the operands are small enough for NumPy to copy."""
    (m, k), n = a.shape, b.shape[1]
    if max(a.size, b.size, out.size) <= MAX_COPY:
        out += a @ b
        return
    longest = max(m, n, k)
    for half in parallel.shares(0, longest, 2):
        if longest == m:
            _add_in_tiles(a[half], b, out[half])
        elif longest == n:
            _add_in_tiles(a, b[:, half], out[:, half])
        else:
            _add_in_tiles(a[:, half], b[half], out)
