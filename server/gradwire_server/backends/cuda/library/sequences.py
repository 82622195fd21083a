"""Sorting and running totals along rows, by the kernels of sorting.cu, running_totals.cu and integer_totals.cu."""

import numpy as np

from gradwire_graph.ops.sequences import Argsort, Cumprod, Cumsum
from gradwire_proto.dtypes import COMPLEX, EXACT
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.device import Argument
from gradwire_server.backends.cuda.geometry import Teams, ceil_div, teams_for
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import NULL, Pointer
from gradwire_server.backends.cuda.sources import (
    CHUNK,
    INTEGER_TOTALS,
    PARTIAL_BYTES,
    SORTING,
    THREADS,
    TILE_ELEMENTS,
    Module,
)

_ALL, _TOTAL, _SCAN, _SETTLE, _IN_ORDER = range(5)  # the stages in running_totals.cuh
_SHORT_ROW = 64  # one thread takes a row up to this long
_BLOCKS_PER_MULTIPROCESSOR = 3  # what every kernel is compiled to allow
_ENTRY_BYTES = 16


def running_total(kernels: HandWritten, op: Cumsum | Cumprod, spec: Spec, _: Spec) -> Routine:
    (rows, n), dtype = spec.shape, spec.dtype
    if dtype in COMPLEX and isinstance(op, Cumsum):
        rows *= 2  # one for each part
    is_exact = dtype in EXACT
    if n <= _SHORT_ROW and not is_exact:
        teams, stages = Teams(1, 1, ceil_div(rows, THREADS)), [_IN_ORDER]
    else:
        wave = _BLOCKS_PER_MULTIPROCESSOR * kernels.device.multiprocessors
        teams = teams_for(wave, rows, ceil_div(n, CHUNK), 1, along_rows=True)
        stages = [_ALL] if teams.segments == 1 else [_TOTAL, _SCAN] if is_exact else [_TOTAL, _SCAN, _SETTLE]

    def queue(x: Pointer, y: Pointer, totals: Pointer, firsts: Pointer) -> None:
        function = kernels.function(INTEGER_TOTALS if is_exact else Module("running_totals.cu", dtype), op.name)
        for stage in stages:
            sizes = rows, n, teams.size, teams.segments, stage
            arguments: list[Argument] = [x, y, totals, dtype.itemsize if is_exact else firsts, *sizes]
            kernels.device.launch(function, teams.blocks, arguments, THREADS * PARTIAL_BYTES)

    partials = rows * teams.segments * PARTIAL_BYTES if teams.segments > 1 else 0
    return Routine([partials, partials], queue)


def argsort(kernels: HandWritten, op: Argsort, spec: Spec, _: Spec) -> Routine:
    (rows, n), dtype = spec.shape, spec.dtype
    run_bits = (min(n, TILE_ELEMENTS) - 1).bit_length()
    merges = (n - 1).bit_length() - run_bits
    blocks = ceil_div(rows, TILE_ELEMENTS >> run_bits) * ceil_div(n, TILE_ELEMENTS)
    infinity = 0 if dtype in EXACT else int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
    element = dtype.itemsize, int(dtype.kind == "i"), infinity << 64 - 8 * dtype.itemsize

    def queue(x: Pointer, indices: Pointer, runs: Pointer, merged: Pointer) -> None:
        arguments: list[Argument] = [x, runs, NULL if merges else indices, *element, rows, n, run_bits]
        kernels.device.launch(kernels.function(SORTING, "sort_runs"), blocks, arguments, TILE_ELEMENTS * _ENTRY_BYTES)
        for merge in range(merges):
            targets = (NULL, indices) if merge == merges - 1 else (merged, NULL)
            chunks, length = rows * ceil_div(n, CHUNK), TILE_ELEMENTS << merge
            kernels.launch_over(chunks, SORTING, "merge_runs", runs, *targets, rows, n, length)
            runs, merged = merged, runs

    entries = spec.size * _ENTRY_BYTES
    return Routine([entries if merges else 0, entries if merges > 1 else 0], queue)
