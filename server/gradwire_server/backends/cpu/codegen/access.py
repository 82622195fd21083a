"""Loads and stores of vectors, at any stride and any alignment."""

import contextlib
from collections.abc import Container, Sequence
from typing import NamedTuple

from gradwire_proto.dtypes import BOOL, INT32, INT64, DType
from gradwire_server.backends.cpu.codegen.instructions import across_lanes, cast, combined
from gradwire_server.backends.cpu.codegen.ir import POINTER, UINT8, Value, suffix_of, type_of, where

# Up to this many elements are quicker to move one by one than with a gather or a scatter.
_FEW = 4
LINE_BYTES = 64
# A store goes past the cache in pieces as large as its alignment. Whole lines are best, but malloc gives only 16 bytes.
_STREAM_ALIGNMENTS = LINE_BYTES, 16


class Lanes(NamedTuple):
    """The lanes that an iteration of the vector loop uses."""

    width: int
    mask: Value | None = None  # None if it uses them all
    used: int | None = None  # how many it uses, if that is known
    last: Value | None = None  # if not, the last one that it uses


class Place(NamedTuple):
    pointer: Value  # to the first lane's element
    dtype: DType
    stride: Value | int  # from lane to lane, in elements


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes, or of all if there are fewer.

    Making it from an integer's bits would be as quick, but LLVM 22 then lets a store of eight bytes write a ninth.
    """
    return count.function.vector(range(lanes), INT32) < cast(count.intrinsic("smin", lanes), INT32)


def read_word(words: Value, position: Value | int, dtype: DType = INT64) -> Value:
    return _read(words.advanced(position, INT64), dtype)


def prefetch(pointer: Value) -> None:
    """A hint to bring a line into the cache. The address need not be valid."""
    function = pointer.function
    for_reading, second_level, data = (function.constant(each, INT32) for each in (0, 2, 1))
    function.perform("llvm.prefetch.p0", pointer, for_reading, second_level, data)


def fetch_ahead(place: Place, lanes: Lanes, distance: Value) -> None:
    """Prefetches the lines that lie so many bytes beyond those of a vector, if its elements are close together."""
    pointer, dtype, stride = place
    if isinstance(stride, int) and stride * dtype.itemsize <= LINE_BYTES:
        for offset in range(0, lanes.width * stride * dtype.itemsize, LINE_BYTES):
            prefetch(pointer.advanced(distance, UINT8).advanced(offset, UINT8))


def load(place: Place, lanes: Lanes, guard: Value | None = None) -> Value:
    """Gives a scalar where all lanes have the same value. A lane whose guard is false reads nothing, and is zero."""
    pointer, dtype, stride = place
    function = pointer.function
    if dtype == BOOL:
        return load(place._replace(dtype=UINT8), lanes, guard).compare("!=", 0)
    if stride == 0 or lanes.width == 1:
        return _load_scalar(place, lanes, guard)
    mask = lanes.mask
    if guard is not None:
        mask = guard.spread(lanes.width) if mask is None else guard & mask
    if stride == 1 and mask is None:
        return _read(pointer, dtype, lanes.width)
    zeros = function.constant(0, dtype).spread(lanes.width)
    if stride != 1 and guard is None and lanes.used is not None and lanes.used <= _FEW:
        return _one_by_one(place, lanes.width, range(lanes.used))
    if stride != 1 and guard is None and (positions := _clamped_lanes(lanes)):
        return _one_by_one(place, lanes.width, positions)
    name, *operands = _masked("load" if stride == 1 else "gather", place, lanes.width, mask)
    return function.call(name, dtype, lanes.width, *operands, zeros)


def gather(place: Place, lanes: Lanes, offsets: Value, guard: Value | None = None) -> Value:
    """As `load`, with each lane's element so many further on."""
    pointer, dtype, _ = place
    if offsets.lanes == 1:
        return load(place._replace(pointer=pointer.advanced(offsets, dtype)), lanes, guard)
    if dtype == BOOL:
        return gather(place._replace(dtype=UINT8), lanes, offsets, guard).compare("!=", 0)
    function, width = pointer.function, lanes.width
    mask = lanes.mask or function.constant(True, BOOL).spread(width)
    pointers, zeros = (
        pointer.advanced(_in_lanes(place, width, offsets), dtype),
        function.constant(0, dtype).spread(width),
    )
    name, alignment = f"llvm.masked.gather.{suffix_of(dtype, width)}.v{width}p0", function.constant(1, INT32)
    return function.call(name, dtype, width, pointers, alignment, mask & guard if guard else mask, zeros)


def scatter(place: Place, lanes: Lanes, offsets: Value, value: Value, combine: str) -> None:
    """Combines each lane's value with the element so many further on. Zero must leave an element as it is."""
    pointer, dtype, stride = place
    if offsets.lanes == 1 and (stride != 0 or lanes.width == 1):
        place = place._replace(pointer=pointer.function.pinned(pointer.advanced(offsets, dtype)))
        store(place, lanes, combined(combine, load(place, lanes), value))
        return
    # Two lanes may have the same element, so they go one after another. One that is not used adds zero to the first's.
    offsets, value = _in_lanes(place, lanes.width, offsets), value.spread(lanes.width)
    if lanes.mask is not None:
        offsets, value = where(lanes.mask, offsets, offsets.lane(0)), where(lanes.mask, value, 0)
    for lane in range(lanes.used or lanes.width):
        scatter(place, Lanes(1), offsets.lane(lane), value.lane(lane), combine)


def _in_lanes(place: Place, width: int, offsets: Value) -> Value:
    return offsets + place.pointer.function.vector(range(width), INT64) * place.stride


def load_column(place: Place, lanes: int, column: int, wanted: Container[int]) -> Value:
    """The elements so far on from a strided place, in all lanes. `wanted` has the columns that the kernel loads.

    Neighbouring columns are read together and transposed in registers, which is several times as fast as gathering.
    """
    pointer, dtype, stride = place
    first, width = _neighbours(column, wanted, lanes)
    if width == 1:
        return _one_by_one(place._replace(pointer=pointer.advanced(column, dtype)), lanes, range(lanes))
    rows_at_once = lanes // width if stride == width else 1
    vectors = [
        _read(pointer.advanced(stride * row, dtype).advanced(first, dtype), dtype, width * rows_at_once)
        for row in range(0, lanes, rows_at_once)
    ]
    while len(vectors) > width:
        vectors = _shuffle_pairs(vectors, range(2 * vectors[0].lanes))
    return column_of(vectors, width, column - first)


def column_of(vectors: list[Value], width: int, column: int) -> Value:
    """One column of the row-major matrix that the vectors hold between them. All sizes are powers of two."""
    # Each round keeps the even or the odd columns. The other columns share these shuffles.
    for bit in range(width.bit_length() - 1):
        odd, lanes = column >> bit & 1, vectors[0].lanes
        if len(vectors) > 1:
            vectors = _shuffle_pairs(vectors, range(odd, 2 * lanes, 2))
        else:
            vectors = [vectors[0].shuffle(range(odd, lanes, 2))]
    while len(vectors) > 1:
        vectors = _shuffle_pairs(vectors, range(2 * vectors[0].lanes))
    return vectors[0]


def _neighbours(column: int, wanted: Container[int], most: int) -> tuple[int, int]:
    """Cuts a run of columns into groups whose widths are powers of two. Gives the start and width of this one's."""
    first, end = column, column + 1
    while first - 1 in wanted:
        first -= 1
    while end in wanted:
        end += 1
    while first + (width := min(most, 1 << (end - first).bit_length() - 1)) <= column:
        first += width
    return first, width


def _shuffle_pairs(vectors: list[Value], lanes: range) -> list[Value]:
    return [a.shuffle(lanes, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]


def _clamped_lanes(lanes: Lanes) -> list[Value]:
    """Each lane of a tail, with the last one that it uses in place of the others. It is empty if masks are better.

    Without AVX-512, a masked gather or scatter has a branch for each lane, and those are very slow to compile.
    """
    if lanes.last is None or lanes.last.function.module.processor.has_avx512:
        return []
    return [lanes.last.intrinsic("smin", lane) for lane in range(lanes.width)]


def _one_by_one(place: Place, lanes: int, positions: Sequence[Value | int]) -> Value:
    pointer, dtype, stride = place
    vector = pointer.function.constant(0, dtype).spread(lanes)
    for lane, position in enumerate(positions):
        scalar = _read(pointer.advanced(stride * position, dtype), dtype)
        vector = pointer.function.emit(f"insertelement {vector}, {scalar}, i32 {lane}", dtype, lanes, vector, scalar)
    return vector


def store(place: Place, lanes: Lanes, value: Value) -> None:
    pointer, dtype, stride = place
    function = pointer.function
    if dtype == BOOL:
        value, place = value.convert("zext", UINT8), place._replace(dtype=UINT8)
    if stride == 0 or lanes.width == 1:
        function.effect(f"store {value.lane(0)}, {pointer}, align 1")
    elif stride == 1 and lanes.mask is None:
        function.effect(f"store {value.spread(lanes.width)}, {pointer}, align 1")
    elif lanes.used is not None and lanes.used <= _FEW:
        for lane in range(lanes.used):
            function.effect(f"store {value.lane(lane)}, {pointer.advanced(stride * lane, dtype)}, align 1")
    elif stride != 1 and (positions := _clamped_lanes(lanes)):
        for lane in reversed(range(lanes.width)):  # the last lane that is used overwrites those that are not
            function.effect(f"store {value.lane(lane)}, {pointer.advanced(stride * positions[lane], dtype)}, align 1")
    else:
        name, *rest = _masked("store" if stride == 1 else "scatter", place, lanes.width, lanes.mask)
        function.perform(name, value.spread(lanes.width), *rest)


def store_vectors(pointer: Value, vectors: list[Value], past_cache: Value | None) -> None:
    """Stores them one after another. They go past the cache if that is asked for, and their address allows it."""
    function, dtype, lanes = pointer.function, vectors[0].dtype, vectors[0].lanes

    def store_all(manner: str) -> None:
        for number, vector in enumerate(vectors):
            function.effect(f"store {vector}, {pointer.advanced(number * lanes, dtype)}, {manner}")

    with contextlib.ExitStack() as otherwise:
        for alignment in _STREAM_ALIGNMENTS:
            if past_cache is not None and alignment <= lanes * dtype.itemsize:
                streams = past_cache & (pointer.convert("ptrtoint", INT64) & (alignment - 1)).compare("==", 0)
                with function.only_if(streams):
                    store_all(f"align {alignment}, !nontemporal !{{i32 1}}")
                otherwise.enter_context(function.only_if(streams ^ True))
        store_all("align 1")


def as_rows(columns: list[Value]) -> list[Value]:
    """The row-major matrix that has these columns. Transposing in registers is far quicker than scattering."""
    width, lanes = len(columns), columns[0].lanes
    if width % lanes == 0:
        squares = [_transposed(columns[first : first + lanes]) for first in range(0, width, lanes)]
        return [square[row] for row in range(lanes) for square in squares]
    vectors = columns + columns[-1:] * ((1 << (width - 1).bit_length()) - width)
    while len(vectors) > 1:
        vectors = _shuffle_pairs(vectors, range(2 * vectors[0].lanes))
    order = [column * lanes + row for row in range(lanes) for column in range(width)]
    return [vectors[0].shuffle(order[start : start + lanes]) for start in range(0, width * lanes, lanes)]


def _transposed(square: list[Value]) -> list[Value]:
    """Each round exchanges one bit of a row's number with the same bit of a column's."""
    lanes, rows = len(square), list(square)
    for bit in [1 << position for position in range(lanes.bit_length() - 1)]:
        for low in [row for row in range(lanes) if not row & bit]:
            a, b = rows[low], rows[low + bit]
            rows[low] = a.shuffle([lanes + lane - bit if lane & bit else lane for lane in range(lanes)], b)
            rows[low + bit] = a.shuffle([lanes + lane if lane & bit else lane + bit for lane in range(lanes)], b)
    return rows


def _read(pointer: Value, dtype: DType, lanes: int = 1) -> Value:
    return pointer.function.emit(f"load {type_of(dtype, lanes)}, {pointer}, align 1", dtype, lanes, pointer)


def _load_scalar(place: Place, lanes: Lanes, guard: Value | None) -> Value:
    pointer, dtype, _ = place
    if guard is None:
        return _read(pointer, dtype)
    if guard.lanes > 1:
        wanted = across_lanes("maximum", guard if lanes.mask is None else guard & lanes.mask)
        return where(guard, _load_scalar(place, lanes, wanted), 0)
    # Reading from somewhere else takes no branch.
    pointer.function.module.definitions["zero"] = "@zero = private constant i64 0"
    return _read(where(guard, pointer, Value(pointer.function, "@zero", POINTER)), dtype)


def _masked(kind: str, place: Place, lanes: int, mask: Value | None) -> tuple[str, Value, Value, Value]:
    """The name of one of LLVM's masked intrinsics, with its address, alignment and mask."""
    pointer, dtype, stride = place
    function = pointer.function
    name = f"llvm.masked.{kind}.{suffix_of(dtype, lanes)}.{'p0' if stride == 1 else f'v{lanes}p0'}"
    if stride != 1:
        if isinstance(stride, int):
            narrow = abs(stride) * lanes < 1 << 31
            offsets = function.vector([stride * lane for lane in range(lanes)], INT32 if narrow else INT64)
        else:
            offsets = function.vector(range(lanes), INT64) * stride
        pointer = pointer.advanced(offsets, dtype)
    return name, pointer, function.constant(1, INT32), mask or function.constant(True, BOOL).spread(lanes)
