"""Hands an array to a child process as an open file, which the child maps. So no task carries a copy."""

import contextlib
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import IO, Any, NamedTuple

import numpy as np

from gradwire._held.blocks import blocks_of, memmap_under, offset_in_file
from gradwire_graph.wire.calls import content_key
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# A process may have only about a thousand files open, and a forkserver passes on 250.
_MAX_FILES = 100


class FileHandle(NamedTuple):
    """What is pickled. The file stays open for it, even if the parent drops the array before the child has it."""

    file: Any
    shape: tuple[int, ...]
    dtype: DType
    offset: int
    strides: tuple[int, ...] | None

    def open(self) -> Array:
        with open(self.file.detach(), "rb") as file:
            return np.ndarray(self.shape, self.dtype, np.memmap(file, mode="r"), self.offset, self.strides)


class SharedFile:
    """The array's own file if it has one, and otherwise a temporary one with no name."""

    def __init__(self, array: Array, key: bytes) -> None:
        if len(_open_files) >= _MAX_FILES:
            raise OSError("too many arrays are shared")
        self._shape, self._dtype = array.shape, array.dtype
        self._layout: tuple[int, tuple[int, ...] | None] = 0, None
        if not self._use_own_file(array, key):
            with tempfile.TemporaryFile() as file:
                file.writelines(blocks_of(array))
                file.flush()
                self._keep_open(file)

    def handle(self) -> FileHandle:
        # A failure in the child would leave a Pool waiting for ever.
        if os.fstat(self._descriptor).st_size < self._file_bytes:
            raise InvalidArgumentError("the file of a held array has changed: it is shorter than it was")
        return FileHandle(reduction.DupFd(self._descriptor), self._shape, self._dtype, *self._layout)

    def _use_own_file(self, array: Array, key: bytes) -> bool:
        """Unless the name now stands for another file, or for none."""
        if (mapped := memmap_under(array)) is None or mapped.filename is None:
            return False
        layout = offset_in_file(mapped, array), array.strides
        with contextlib.suppress(OSError, TypeError, ValueError), open(mapped.filename, "rb") as file:
            there = np.ndarray(self._shape, self._dtype, np.memmap(file, mode="r"), *layout)
            if content_key(Spec(self._shape, self._dtype), blocks_of(there)) == key:
                self._layout = layout
                self._keep_open(file)
                return True
        return False

    def _keep_open(self, file: IO[bytes]) -> None:
        self._descriptor = os.dup(file.fileno())
        self._file_bytes = os.fstat(self._descriptor).st_size
        weakref.finalize(self, os.close, self._descriptor)
        _open_files.add(self)


_open_files: weakref.WeakSet[SharedFile] = weakref.WeakSet()
