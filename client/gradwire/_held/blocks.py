"""Reads an array a block at a time, in constant memory even if it is a file's mapping or is not contiguous."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradwire_proto.chunks import CHUNK_BYTES
from gradwire_proto.dtypes import Array, contents_of
from gradwire_proto.errors import InvalidArgumentError


def blocks_of(array: Array) -> Iterator[memoryview]:
    """Its contents in row-major order."""
    mapped = memmap_under(array)
    for block in _cut(array.reshape(-1) if array.flags.c_contiguous else array):
        # Reading past the end of a file would kill the process.
        if mapped is not None and mapped.base.size() < mapped.offset + mapped.nbytes:
            raise InvalidArgumentError(
                f"the file of a held array has changed: {mapped.filename} is shorter than it was"
            )
        yield contents_of(block)
        if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
            _let_go(mapped, block)


def memmap_under(array: Array) -> Any:
    """The np.memmap that it is a view of, if the file has all that is written to that. Otherwise None."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c" else None


def offset_in_file(mapped: Any, view: Array) -> int:
    """Of the view's first element."""
    return int(mapped.offset + view.ctypes.data - mapped.ctypes.data)


def _cut(array: Array) -> Iterator[Array]:
    if array.nbytes <= CHUNK_BYTES:
        yield array
    elif rows := CHUNK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _cut(row)


def _let_go(mapped: Any, block: Array) -> None:
    """The pages that have been read would otherwise count as this process's memory."""
    if block.size:
        reaches = [(length - 1) * stride for length, stride in zip(block.shape, block.strides, strict=True)]
        first = offset_in_file(mapped, block) - mapped.offset + mapped.offset % mmap.ALLOCATIONGRANULARITY
        low, high = first + sum(min(each, 0) for each in reaches), first + sum(max(each, 0) for each in reaches)
        low -= low % CHUNK_BYTES  # the system maps pages in groups
        mapped.base.madvise(mmap.MADV_DONTNEED, low, high + block.itemsize - low)
