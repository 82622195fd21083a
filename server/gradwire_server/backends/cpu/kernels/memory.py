"""Moving blocks of flat arrays at the speed of the hardware: transposing them, and writing past the cache."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu.kernels.base import allocating, at, inlined

LINE_BYTES = 64
_TILE_BYTES = 32

# A result this large would push itself and its inputs out of the cache. Streaming it saves reading each
# line before overwriting it, which is a third of a copy's traffic.
MIN_STREAMED_BYTES = 8 << 20

_INT = ir.IntType(32)


def pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, pointee: Any) -> Any:
    """For intrinsics: the address of an element of a contiguous array, counted as if it were flat."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _per_line(typing: Any, array: Any) -> Any:
    """How many elements fill a cache line. This is a constant, where an array's `itemsize` is a variable."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(
            types.intp, LINE_BYTES // context.get_abi_sizeof(context.get_data_type(array.dtype))
        )

    return types.intp(array), generate


def _stream_line(typing: Any, target: Any, start: Any, source: Any, offset: Any, factor: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element = _INT if factor == types.none else context.get_data_type(source.dtype)
        line = ir.VectorType(element, LINE_BYTES // context.get_abi_sizeof(element))
        value = builder.load(pointer(context, builder, source, arguments[2], arguments[3], line), align=1)
        if factor != types.none:
            factors = builder.insert_element(line(None), arguments[4], _INT(0))
            value = builder.fmul(value, builder.shuffle_vector(factors, factors, ir.VectorType(_INT, line.count)(None)))
        store = builder.store(
            value, pointer(context, builder, target, arguments[0], arguments[1], line), align=LINE_BYTES
        )
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(target, types.intp, source, types.intp, factor), generate


def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = pointer(context, builder, array, arguments[0], arguments[1], ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])  # for reading, into every cache, of data

    return types.void(array, types.intp), generate


def _fence(typing: Any) -> Any:
    return types.void(), lambda context, builder, *_: builder.fence("seq_cst") and None


def _transpose_tile(typing: Any, target: Any, start: Any, step: Any, source: Any, offset: Any, stride: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = context.get_abi_sizeof(context.get_data_type(source.dtype)) // 4
        side, row = _TILE_BYTES // 4 // words, ir.VectorType(ir.FloatType(), _TILE_BYTES // 4)

        def address(kind: Any, matrix: Any, index: int) -> Any:
            array, first, apart = matrix
            at_row = builder.add(first, builder.mul(apart, apart.type(index)))
            return pointer(context, builder, kind, array, at_row, row)

        def trade(a: Any, b: Any, block: int, upper: bool) -> Any:
            """The even, or the odd, blocks of a and of b, by turns."""
            picks = [(i & ~block) + block * upper + (row.count if i & block else 0) for i in range(row.count)]
            return builder.shuffle_vector(a, b, ir.VectorType(_INT, row.count)(picks))

        # Swap the off-diagonal halves, then quarters within each half, and so on.
        rows, gap = [builder.load(address(source, arguments[3:], i), align=4) for i in range(side)], side
        while gap := gap // 2:
            rows = [trade(rows[i & ~gap], rows[i | gap], gap * words, bool(i & gap)) for i in range(side)]
        for i in range(side):
            builder.store(rows[i], address(target, arguments[:3], i), align=4)

    return types.void(target, types.intp, types.intp, source, types.intp, types.intp), generate


per_line, stream_line, transpose_tile = map(intrinsic, (_per_line, _stream_line, _transpose_tile))
# A prefetch past the end of an array is harmless. Streamed stores need a fence before another thread reads them.
prefetch, fence = intrinsic(_prefetch), intrinsic(_fence)


@inlined
def before_line(array: Array, index: int) -> int:
    """How many elements from `index` on come before the start of a cache line."""
    line: int = per_line(array)
    return -(int(np.intp(array.ctypes.data)) // (LINE_BYTES // line) + index) % line


@inlined
def copy(target: Array, start: int, source: Array, offset: int, count: int, factor: float | None) -> None:
    """Copy elements, times `factor` if there is one, which must be of the arrays' own real dtype."""
    for element in range(count):
        value = source[at(offset + element)]
        target[at(start + element)] = value if factor is None else value * factor


@inlined
def write(
    target: Array, start: int, source: Array, offset: int, count: int, factor: float | None, stream: bool
) -> None:
    """As `copy`, but with `stream`, whole lines go straight to memory."""
    done = 0
    if stream:
        line, done = per_line(target), min(count, before_line(target, start))
        copy(target, start, source, offset, done, factor)
        while done + line <= count:
            stream_line(target, start + done, source, offset + done, factor)
            done += line
    copy(target, start + done, source, offset + done, count - done, factor)


@inlined
def transpose(
    target: Array, start: int, step: int, source: Array, offset: int, stride: int, rows: int, columns: int
) -> None:
    """Copy a matrix whose rows are `stride` apart to one whose rows, its columns, are `step` apart."""
    side = per_line(source) * _TILE_BYTES // LINE_BYTES
    tiled_rows, tiled_columns = rows - rows % side, columns - columns % side
    for i in range(0, tiled_rows, side):
        for j in range(0, tiled_columns, side):
            transpose_tile(target, start + j * step + i, step, source, offset + i * stride + j, stride)
    for i in range(0 if tiled_columns < columns else tiled_rows, rows):
        for j in range(tiled_columns if i < tiled_rows else 0, columns):
            target.flat[at(start + j * step + i)] = source.flat[at(offset + i * stride + j)]


@allocating
def aligned_zeros(count: int, like: Array) -> Array:
    """Scratch space that starts on a cache line, so that no vector straddles two."""
    line = per_line(like)
    space = np.zeros(count + line, like.dtype)
    skip = before_line(space, 0)
    return space[skip : skip + count]


def is_streamed(result: Array) -> bool:
    # NumPy promises a complex array only the alignment of its parts, and then no element starts a line.
    return result.nbytes >= MIN_STREAMED_BYTES and result.ctypes.data % result.itemsize == 0
