"""Files in memory, through which large tensors reach a server on this host. gRPC would copy them five times."""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from gradwire_graph.plans import Plan
from gradwire_proto import shared_memory
from gradwire_proto.dtypes import Array
from gradwire_proto.v1 import service_pb2 as pb

MAX_BYTES = 64 << 20  # the size of each file, whose pages take no memory until they are used
_MAX_IDLE_BYTES = 64 << 20  # the most that a client keeps for its next calls, besides what comes back from loans
# A result this large is not copied: its buffer is lent to the caller for as long as the array lives.
_MIN_LENT_BYTES = 256 << 10
# Each loan keeps files open, and all the pages that its buffer has used. Past these limits, results are copied.
_MAX_LOANS, _MAX_LENT_BYTES = 8, 64 << 20
_MAP_FIXED = 0x10  # Python's mmap has no name for it

# The process's lent buffers, each with the array of which its results are views.
_loans: "dict[Buffer, weakref.ref[Array]]" = {}
_forking = False  # nothing more is lent meanwhile


class Buffer:
    """It carries one call at a time."""

    def __init__(self) -> None:
        import fcntl  # Windows has none

        secret = os.urandom(shared_memory.SECRET_BYTES)
        descriptor = os.memfd_create(shared_memory.file_name(secret), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, MAX_BYTES)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, MAX_BYTES)
        self._result_starts: Sequence[int] = ()
        self.used_bytes = 0
        self.is_shared = True
        file = pb.SharedMemory(process=os.getpid(), descriptor=descriptor, secret=secret)
        self.field = pb.ComputeRequest(shared_memory=file).SerializeToString()  # to add to a request

    def fill(self, arrays: Collection[Array], starts: Sequence[int]) -> None:
        for array, start in zip(arrays, starts, strict=False):
            np.ndarray(array.shape, array.dtype, self._memory, start)[...] = array
        self._result_starts, self.used_bytes = starts[len(arrays) : -1], max(self.used_bytes, starts[-1])

    def results(self, plan: Plan) -> list[Array]:
        whole = np.ndarray(self.used_bytes, np.uint8, self._memory)
        # The loan ends when the last view of `whole` does, which is at once if every result is copied.
        # The callback is not Python code, in which a Ctrl-C would be lost.
        _loans[self] = weakref.ref(whole, functools.partial(_loans.pop, self))
        sizes = [buffer.used_bytes for buffer in list(_loans)]
        may_lend = len(sizes) <= _MAX_LOANS and sum(sizes) <= _MAX_LENT_BYTES and not _forking
        places = zip(plan.results, self._result_starts, strict=True)
        views = [np.ndarray(spec.shape, spec.dtype, whole, start) for spec, start in places]
        return [view if may_lend and view.nbytes >= _MIN_LENT_BYTES else view.copy() for view in views]

    def make_private(self, whole: Array) -> None:
        """Maps the file again at the same address, to be copied on write. It can carry no more calls."""
        self.is_shared = False
        address, length = ctypes.c_void_p(whole.ctypes.data), ctypes.c_size_t(whole.nbytes)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        if remap(address, length, access, flags, self._descriptor, ctypes.c_long(0)) != address.value:
            raise OSError(ctypes.get_errno(), "a large result could not be made private before the fork")


def before_fork() -> None:
    """Afterwards each process has its own copy of a lent result, as of any other array."""
    global _forking
    _forking = True
    for buffer, loan in _loans.copy().items():
        if (whole := loan()) is not None and buffer.is_shared:
            buffer.make_private(whole)


def after_fork() -> None:
    global _forking
    _forking = False


class Buffers:
    """A buffer comes back only once its call has been answered. Until then a server may still write to it."""

    def __init__(self) -> None:
        self._kept: list[Buffer] = []  # idle or lent

    def filled_with(self, arrays: Collection[Array], plan: Plan) -> Buffer | None:
        """A buffer with the arrays in it and room for the plan's results, if there can be one."""
        starts = shared_memory.starts([array.nbytes for array in arrays] + [spec.nbytes for spec in plan.results])
        if starts[-1] > MAX_BYTES or (buffer := self._take()) is None:
            return None
        buffer.fill(arrays, starts)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        if sum([each.used_bytes for each in (buffer, *self._kept) if each not in _loans]) <= _MAX_IDLE_BYTES:
            self._kept.append(buffer)

    def close(self) -> None:
        self._kept.clear()

    def _take(self) -> Buffer | None:
        for buffer in self._kept[::-1]:
            if buffer not in _loans:
                try:
                    self._kept.remove(buffer)
                except ValueError:  # another thread has just taken it
                    continue
                # Or that thread may have taken it, and lent it, since it was looked at.
                if buffer.is_shared and buffer not in _loans:
                    return buffer
        with contextlib.suppress(OSError, AttributeError):  # out of files, or a Python that was built without memfd
            return Buffer()
        return None
