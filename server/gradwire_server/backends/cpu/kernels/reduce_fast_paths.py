"""Shortcuts past the reduction skeleton, for the common shapes and for ordinary numbers.

They keep their sums in registers and stream their results. Each reports the items that it cannot
vouch for (NaNs, say, or a product out of range), and the skeleton then does those.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels import memory, scalars
from gradwire_server.backends.cpu.kernels.base import INDEX, at, compiled, inlined, reads, reordered, select, writes
from gradwire_server.backends.cpu.kernels.memory import (
    LINE_BYTES,
    aligned_zeros,
    before_line,
    fence,
    per_line,
    prefetch,
    write,
)
from gradwire_server.backends.cpu.pool import Pool

_SHORTEST, _LONGEST_ROW = 32, 1 << 16
_BLOCK = 512  # elements summed in the dtype itself, before the sum joins a double
_OVERLAP_LINES = 8
_COLUMNS = 1024
_RUN_BYTES = 1 << 19

Shortcut = Callable[[Pool, Array, Array, Array], Array]


class _Rows(NamedTuple):
    """A kind's gradient along a row. Either step may say False, which leaves the row to the skeleton."""

    prepare: Callable[..., tuple[bool, Any, Any]]  # (row, g) -> whether all is well, and two numbers
    element: Callable[..., Any]  # (x, those numbers) -> the gradient there
    # -> likewise, and a factor for all elements
    finish: Callable[..., tuple[bool, Any]] = lambda elements, g: (True, 1)


def covers(kind: str, dtype: DType, reduced: int, inner: int) -> bool:
    if inner > 1:
        return kind in _SIGNS and inner >= _SHORTEST and _SHORTEST <= reduced < 2**30
    return kind in _ROWS and _SHORTEST <= reduced <= _LONGEST_ROW and (dtype.kind == "f" or kind == "frobenius_norm")


def build(kind: str, dtype: DType, rows: bool) -> Shortcut:
    if not rows:
        return _over_columns(_SIGNS[kind], dtype)
    real = np.finfo(dtype).dtype
    shortcut = _over_rows(_ROWS[kind](real), real)
    # A complex row has the norm of its parts.
    return lambda pool, x, g, dx: shortcut(
        pool, x.reshape(len(x), -1).view(real), g.real, dx.reshape(len(x), -1).view(real)
    )


def _over_rows(kind: _Rows, dtype: DType) -> Shortcut:
    real, line = dtype.type, LINE_BYTES // dtype.itemsize
    prepare, element, finish = map(inlined, kind)

    @inlined
    def fill(out: Array, row: Array, a: Any, b: Any, start: int, count: int) -> None:
        # Four quarters side by side give a long formula's latency something to overlap with.
        part = count // 4
        for index in range(start, start + part):
            i, j, k, m = at(index), at(index + part), at(index + 2 * part), at(index + 3 * part)
            out[i], out[j], out[k], out[m] = (
                element(row[i], a, b),
                element(row[j], a, b),
                element(row[k], a, b),
                element(row[m], a, b),
            )
        for index in range(start + 4 * part, start + count):
            out[at(index)] = element(row[at(index)], a, b)

    @compiled(reads(dtype, 2), reads(dtype, 1), writes(dtype, 1), writes(np.dtype(bool), 1), INDEX, INDEX, INDEX)
    def sweep(x: Array, g: Array, dx: Array, left: Array, streamed: int, first: int, last: int) -> None:
        n = x.shape[1]
        out, previous, factor = aligned_zeros(n, dx), aligned_zeros(n, dx), real(1)
        for index in range(first, last):
            row = x[index]
            well, a, b = prepare(row, g[index])
            # A few lines at a time, fetch the next row, compute this one and write the last: all three overlap.
            done, block = 0, before_line(dx, (index - 1) * n)
            while done < n:
                block = min(block, n - done)
                for ahead in range(done, done + block, line):
                    prefetch(x, (index + 1) * n + ahead)
                if block == _OVERLAP_LINES * line:  # the same call, but compiled for a count that is known
                    fill(out, row, a, b, done, _OVERLAP_LINES * line)
                else:
                    fill(out, row, a, b, done, block)
                if index > first:
                    write(dx, (index - 1) * n + done, previous, done, block, factor, streamed)
                done, block = done + block, _OVERLAP_LINES * line
            still_well, last_factor = finish(out, g[index])
            left[index] = not (well and still_well)
            out, previous, factor = previous, out, real(last_factor)
        write(dx, (last - 1) * n, previous, 0, n, factor, streamed)
        fence()

    def shortcut(pool: Pool, x: Array, g: Array, dx: Array) -> Array:
        left = np.empty(len(x), bool)
        run = functools.partial(sweep, x, g.ravel(), dx.reshape(-1), left, memory.is_streamed(dx))
        pool.share(len(x), _RUN_BYTES // x[0].nbytes, run)
        return left

    return shortcut


def _peak_for(sign: int, dtype: DType, *, sees_nan: bool) -> Callable[[Array], float]:
    """The largest (or smallest) of a row. It compares bits, since only an integer maximum vectorises.

    Bits order as magnitudes do, with all negative numbers below the others if signed, and above if not.
    """
    real, signed, unsigned = dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.dtype(f"u{dtype.itemsize}").type

    def peak(row: Array) -> float:
        most = least = real(row[0]).view(signed)
        most_unsigned = unsigned(0)
        for element in range(row.size):
            bits = real(row[element]).view(signed)
            most, least, most_unsigned = max(most, bits), min(least, bits), max(most_unsigned, unsigned(bits))
        top, inner, bottom = signed(most).view(real), signed(least).view(real), unsigned(most_unsigned).view(real)
        if sees_nan and (top != top or bottom != bottom):
            return real(math.nan)
        if sign > 0:
            return top if most >= 0 else inner
        return bottom if least < 0 else inner

    return inlined(peak)


def _extreme(sign: int, dtype: DType) -> _Rows:
    real, integer, peak_of = dtype.type, np.dtype(f"i{dtype.itemsize}").type, _peak_for(sign, dtype, sees_nan=True)

    def prepare(row: Array, g: float) -> tuple[bool, float, float]:
        peak, ties = peak_of(row), integer(0)
        for element in range(row.size):
            ties = integer(ties + (row[element] == peak))
        return ties > 0, peak, g / real(ties)

    return _Rows(prepare, lambda x, peak, each: select(x == peak, each, real(0)))


def _sum_for(term: Callable[[float], float], dtype: DType) -> Callable[[Array], float]:
    real = dtype.type

    def total(row: Array) -> float:
        result = 0.0
        for start in range(0, row.size, _BLOCK):
            part = real(0)
            for element in range(min(_BLOCK, row.size - start)):
                part += term(row[at(start + element)])
            result += part
        return result

    return reordered(total)


def _logsumexp(dtype: DType) -> _Rows:
    real, peak_of, exp = dtype.type, _peak_for(1, dtype, sees_nan=False), scalars.exp_for(dtype)
    total_of = _sum_for(inlined(lambda x: x), dtype)

    def finish(weights: Array, g: float) -> tuple[bool, float]:
        factor = real(g / total_of(weights))
        return math.isfinite(factor), factor  # any NaN or inf in the row ends up here

    return _Rows(lambda row, g: (True, peak_of(row), g), lambda x, peak, _: exp(x - peak), finish)


def _frobenius_norm(dtype: DType) -> _Rows:
    real, info, squares_of = dtype.type, np.finfo(dtype), _sum_for(inlined(lambda x: x * x), dtype)
    # Above this total, the squares that underflowed are too small to matter.
    least, tiny = float(info.tiny) * _LONGEST_ROW / float(info.eps), info.tiny

    def prepare(row: Array, g: float) -> tuple[bool, float, float]:
        total = squares_of(row)
        factor = real(g / math.sqrt(total))
        return least < total < math.inf and (g == 0 or tiny <= abs(factor) < math.inf), factor, g

    return _Rows(prepare, lambda x, factor, _: x * factor)


def _prod(dtype: DType) -> _Rows:
    """The whole product, carried as a mantissa and a power of two, over each element."""
    real, integer, info = dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.finfo(dtype)
    bits_of_one, bias, shift, tiny = real(1).view(integer), info.maxexp - 1, info.nmant, info.tiny
    field = integer(2 * bias + 1) << shift
    split, scale = scalars.split_for(np.dtype(float)), scalars.scale_for(np.dtype(float))

    @reordered
    def multiply(row: Array, start: int, count: int) -> tuple[float, int, bool]:
        product, power, lowest, highest = 1.0, integer(0), field, integer(0)
        for element in range(count):
            bits = real(row[at(start + element)]).view(integer)
            exponent = integer(bits & field)
            product *= integer(bits & ~field | bits_of_one).view(real)
            power = integer(power + (exponent >> shift))
            lowest, highest = min(lowest, exponent), max(highest, exponent)
        return product, power - count * bias, lowest > 0 and highest < field

    def prepare(row: Array, g: float) -> tuple[bool, float, float]:
        (mantissa, power), all_normal = split(np.float64(g)), True
        for start in range(0, row.size, _BLOCK):
            product, block_power, normal = multiply(row, start, min(_BLOCK, row.size - start))
            mantissa, carry = split(mantissa * product)
            power, all_normal = power + block_power + carry, all_normal and normal
        total = real(scale(mantissa, power))
        return all_normal and (g == 0 or tiny <= abs(total) < math.inf), total, g

    return _Rows(prepare, lambda x, total, _: total / x)


def _over_columns(sign: int, dtype: DType) -> Shortcut:
    """One pass finds each column's extreme and writes zeros. With no ties, one element a column is then set."""
    real, integer = dtype.type, np.dtype(f"i{dtype.itemsize}").type
    factor, nan_rank, top = real(sign), integer(np.iinfo(integer).max), 8 * dtype.itemsize - 1

    @inlined
    def rank(value: float) -> int:
        """An integer that orders as the value does. Adding zero makes −0 and +0 tie."""
        bits = real(value * factor + real(0)).view(integer)
        return select(value != value, nan_rank, integer(bits ^ (bits >> top & nan_rank)))

    @compiled(reads(dtype, 1), reads(dtype, 1), writes(dtype, 1), writes(np.dtype(bool), 1), *[INDEX] * 6)
    def sweep(
        x: Array,
        g: Array,
        dx: Array,
        left: Array,
        streamed: int,
        reduced: int,
        inner: int,
        width: int,
        first: int,
        last: int,
    ) -> None:
        # `mark` is twice the last row that reached the peak, plus one if that row only tied with it.
        zeros, peak, mark = aligned_zeros(width, dx), np.empty(width, integer), np.empty(width, integer)
        for task in range(first, last):
            item, tile = divmod(task, -(-inner // width))
            columns = min(width, inner - tile * width)
            start = item * reduced * inner + tile * width
            peak[:], mark[:] = -nan_rank, 0
            for row in range(reduced):
                base, here = start + row * inner, integer(2 * row)
                done, block = 0, before_line(dx, base)
                while done < columns:
                    block = min(block, columns - done)
                    for ahead in range(done, done + block, per_line(dx)):
                        prefetch(x, base + inner + ahead)
                    for index in range(block):
                        c, value = at(done + index), rank(x[at(base + done + index)])
                        reached = select(value < peak[c], integer(0), integer(here + (value == peak[c])))
                        peak[c], mark[c] = max(peak[c], value), max(mark[c], reached)
                    write(dx, base + done, zeros, done, block, None, streamed)
                    done, block = done + block, _OVERLAP_LINES * per_line(dx)
            fence()
            for c in range(columns):
                if mark[c] % 2 or peak[c] == nan_rank:
                    left[item] = True
                else:
                    dx[at(start + mark[c] // 2 * inner + c)] = g[at(item * inner + tile * width + c)]

    def shortcut(pool: Pool, x: Array, g: Array, dx: Array) -> Array:
        (count, reduced, inner), left = x.shape, np.zeros(len(x), bool)
        width = min(_COLUMNS, max(_SHORTEST, -(-inner * count // pool.threads)), inner)
        flat = [array.reshape(-1) for array in (x, g, dx)]
        run = functools.partial(sweep, *flat, left, memory.is_streamed(dx), reduced, inner, width)
        pool.share(count * -(-inner // width), _RUN_BYTES // (reduced * width * x.itemsize), run)
        return left

    return shortcut


_SIGNS = {"amax": 1, "amin": -1}
_ROWS: dict[str, Callable[[DType], _Rows]] = {
    **{kind: functools.partial(_extreme, sign) for kind, sign in _SIGNS.items()},
    "logsumexp": _logsumexp,
    "frobenius_norm": _frobenius_norm,
    "prod": _prod,
}
