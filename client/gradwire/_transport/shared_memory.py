"""Files in memory, through which large tensors reach a server on this host. gRPC would copy them five times."""

import contextlib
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
_MAX_IDLE_BYTES = 64 << 20  # the most memory that a client keeps for its next calls


class Buffer:
    """It carries one call at a time."""

    def __init__(self) -> None:
        import fcntl  # Windows has none

        secret = os.urandom(shared_memory.SECRET_BYTES)
        descriptor = os.memfd_create(shared_memory.file_name(secret), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, MAX_BYTES)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = mmap.mmap(descriptor, MAX_BYTES)
        self._result_starts: Sequence[int] = ()
        self.used_bytes = 0
        file = pb.SharedMemory(process=os.getpid(), descriptor=descriptor, secret=secret)
        self.field = pb.ComputeRequest(shared_memory=file).SerializeToString()  # to add to a request

    def fill(self, arrays: Collection[Array], starts: Sequence[int]) -> None:
        for array, start in zip(arrays, starts, strict=False):
            np.copyto(np.ndarray(array.shape, array.dtype, self._memory, start), array)
        self._result_starts, self.used_bytes = starts[len(arrays) : -1], max(self.used_bytes, starts[-1])

    def results(self, plan: Plan) -> list[Array]:
        places = zip(plan.results, self._result_starts, strict=True)
        return [np.ndarray(spec.shape, spec.dtype, self._memory, start).copy() for spec, start in places]


class Buffers:
    """A buffer comes back only once its call has been answered. Until then a server may still write to it."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    def filled_with(self, arrays: Collection[Array], plan: Plan) -> Buffer | None:
        """A buffer with the arrays in it and room for the plan's results, if there can be one."""
        starts = shared_memory.starts([array.nbytes for array in arrays] + [spec.nbytes for spec in plan.results])
        if starts[-1] > MAX_BYTES or (buffer := self._take()) is None:
            return None
        buffer.fill(arrays, starts)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        if sum([each.used_bytes for each in (buffer, *self._idle)]) <= _MAX_IDLE_BYTES:
            self._idle.append(buffer)

    def close(self) -> None:
        self._idle.clear()

    def _take(self) -> Buffer | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        with contextlib.suppress(OSError, AttributeError):  # out of files, or a Python that was built without memfd
            return Buffer()
        return None
