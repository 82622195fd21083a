"""The one skeleton of the reduction kernels: find each slice's peak, then its total, then write.

A tile of neighbouring slices is swept together, with one accumulator for each, so that every inner
loop is elementwise and vectorises. Where too few slices lie side by side, several rows make up the
width, and their accumulators are merged after the sweep.
"""

import functools

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels import masks, reduce_fast_paths
from gradwire_server.backends.cpu.kernels.base import INDEX, Kernel, Recipe, at, compiled, inlined, reads, writes
from gradwire_server.backends.cpu.kernels.reduction_kinds import KINDS
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops.layout import Signature

_MAX_COLUMNS = 1024  # slices in a tile
_MAX_FOLDED = 128  # accumulators in a tile that is made up of several rows
_RUN_BYTES = 1 << 20

# A tile larger than _MAX_TILE_BYTES is cut into segments, so that threads can share it. Each stage must
# then end for all segments before the next begins. Other tiles go through all the stages in one call.
_MAX_TILE_BYTES = 1 << 22
_ALL, _PEAK, _TOTAL, _WRITE = range(4)


def choose(signature: Signature) -> Recipe:
    (kind,) = signature.params
    if kind == "sum":
        return Recipe(masks.build_spread, (signature.compute,))
    if kind == "mean":
        return Recipe(_build_mean, (signature.compute,))
    if reduce_fast_paths.covers(kind, signature.compute, *signature.results[0].shape):
        return Recipe(_build_with_shortcut, (kind, signature.compute, signature.results[0].shape[1] == 1))
    return Recipe(_build, (kind, signature.compute))


def _build_with_shortcut(name: str, dtype: DType, rows: bool) -> Kernel:
    shortcut, general = reduce_fast_paths.build(name, dtype, rows), _build(name, dtype)

    def kernel(pool: Pool, signature: Signature, x: Array, g: Array, dx: Array) -> None:
        left = np.flatnonzero(shortcut(pool, x, g, dx))
        if 4 * len(left) > len(x):
            general(pool, signature, x, g, dx)
        elif len(left):
            general(pool, signature, x[left], g[left], redone := np.empty((len(left), *x.shape[1:]), dtype))
            dx[left] = redone

    return kernel


def _build_mean(dtype: DType) -> Kernel:
    spread, real = masks.build_spread(dtype), np.finfo(dtype).dtype

    def kernel(pool: Pool, signature: Signature, x: None, g: Array, dx: Array) -> None:
        with np.errstate(all="ignore"):
            each = (g.view(real) / real.type(dx.shape[1])).view(dtype)
        spread(pool, signature, x, each, dx)

    return kernel


@inlined
def _repeat(lanes: Array, columns: int, span: int) -> None:
    """Copy the first `columns` lanes over the rest of `span`, which is a power of two times as long."""
    while columns < span:
        for lane in range(columns):
            lanes[at(columns + lane)] = lanes[lane]
        columns *= 2


@functools.cache
def _build(name: str, dtype: DType) -> Kernel:
    kind = KINDS[name](dtype)
    key, pick, settle, term, combine, finish, share = map(
        inlined, (kind.key, kind.pick, kind.settle, kind.term, kind.combine, kind.finish, kind.share)
    )
    no_peak, no_total, has_peak = kind.no_peak, kind.no_total, kind.has_peak
    peak_type, total_type, power_type = no_peak.dtype, no_total.dtype, np.dtype(np.int64)
    first_type, second_type = kind.factor_types
    partials = [writes(each, 2) for each in (peak_type, total_type, power_type)]

    @compiled(reads(dtype, 1), reads(dtype, 1), writes(dtype, 1), *partials, *[INDEX] * 9)
    def sweep(
        x: Array,
        g: Array,
        dx: Array,
        peaks: Array,
        totals: Array,
        powers: Array,
        reduced: int,
        inner: int,
        width: int,
        rows: int,
        length: int,
        segments: int,
        stage: int,
        first_task: int,
        last_task: int,
    ) -> None:
        lanes = width * rows
        peak, total, power = (np.empty(lanes, peak_type), np.empty(lanes, total_type), np.empty(lanes, power_type))
        first, second = np.empty(lanes, first_type), np.empty(lanes, second_type)
        tiles_across, stride = -(-inner // width), rows * inner
        for task in range(first_task, last_task):
            tile, segment = divmod(task, segments) if segments > 1 else (task, 0)
            item, across = divmod(tile, tiles_across) if tiles_across > 1 else (tile, 0)
            column = across * width
            columns = min(width, inner - column)
            span, slot = columns * rows, item * inner + column
            begin = (item * reduced + segment * length) * inner + column
            end = (item * reduced + min(reduced, (segment + 1) * length)) * inner + column

            for c in range(span):
                peak[c], total[c], power[c] = no_peak, no_total, 0

            if has_peak and stage <= _PEAK:
                for base in range(begin, end, stride):
                    for c in range(min(span, end - base)):
                        peak[c] = pick(peak[c], key(x[at(base + c)]))
                half = span
                while half > columns:
                    half //= 2
                    for c in range(half):
                        peak[c] = pick(peak[c], peak[at(half + c)])
            elif has_peak:
                for other in range(segments):
                    for c in range(columns):
                        peak[c] = pick(peak[c], peaks[other, at(slot + c)])
            if stage == _PEAK:
                for c in range(columns):
                    peaks[segment, at(slot + c)] = peak[c]
                continue
            for c in range(columns):
                peak[c] = settle(peak[c])
            _repeat(peak, columns, span)

            if stage <= _TOTAL:
                for base in range(begin, end, stride):
                    for c in range(min(span, end - base)):
                        value, exponent = term(x[at(base + c)], peak[c])
                        total[c], power[c] = combine(total[c], power[c], value, exponent)
                half = span
                while half > columns:
                    half //= 2
                    for c in range(half):
                        total[c], power[c] = combine(total[c], power[c], total[at(half + c)], power[at(half + c)])
            else:
                for other in range(segments):
                    for c in range(columns):
                        value, exponent = totals[other, at(slot + c)], powers[other, at(slot + c)]
                        total[c], power[c] = combine(total[c], power[c], value, exponent)
            if stage == _TOTAL:
                for c in range(columns):
                    totals[segment, at(slot + c)], powers[segment, at(slot + c)] = total[c], power[c]
                continue

            for c in range(columns):
                first[c], second[c] = finish(total[c], power[c], g[at(slot + c)])
            _repeat(first, columns, span)
            _repeat(second, columns, span)
            for base in range(begin, end, stride):
                for c in range(min(span, end - base)):
                    dx[at(base + c)] = share(x[at(base + c)], peak[c], first[c], second[c])

    def kernel(pool: Pool, signature: Signature, x: Array, g: Array, dx: Array) -> None:
        count, reduced, inner = x.shape
        width, rows = min(inner, _MAX_COLUMNS), 1
        while 2 * rows * inner <= _MAX_FOLDED and 8 * rows <= reduced:
            rows *= 2
        row_bytes = width * x.itemsize
        length = reduced if reduced * row_bytes <= _MAX_TILE_BYTES else _RUN_BYTES // row_bytes
        segments = -(-reduced // length)
        saved = (segments, count * inner if segments > 1 else 0)
        arrays = [a.reshape(-1) for a in (x, g, dx)] + [np.empty(saved, t) for t in (peak_type, total_type, power_type)]
        tasks, step = count * -(-inner // width) * segments, max(1, _RUN_BYTES // (length * row_bytes))
        for stage in (_PEAK, _TOTAL, _WRITE) if segments > 1 else (_ALL,):
            pool.share(
                tasks, step, functools.partial(sweep, *arrays, reduced, inner, width, rows, length, segments, stage)
            )

    return kernel
