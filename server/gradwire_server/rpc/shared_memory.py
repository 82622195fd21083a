"""The files in memory through which clients on this host pass large tensors."""

import fcntl
import mmap
import os
import time

from gradwire_proto import fields, shared_memory
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.received import Received
from gradwire_server.admission.refusal import Cause, RefusalError

# Mapping a file's pages costs more than filling them, so it stays mapped between calls. That keeps its memory alive.
_MAX_FILES, _IDLE_SECONDS = 32, 3.0


class SharedFiles:
    """For use on the event loop only. A call in progress keeps its file, whatever is dropped from here."""

    def __init__(self, *, enabled: bool) -> None:
        self.host_key = shared_memory.host_key() if enabled else b""
        self._mapped: dict[bytes, tuple[memoryview, float]] = {}  # by secret, the least recently used first

    def memory_of(self, request: pb.ComputeRequest) -> memoryview | None:
        if not request.HasField("shared_memory"):
            return None
        file = request.shared_memory
        if len(request.calls) != 1:
            raise RefusalError(Cause.MALFORMED, "a request with shared_memory must have exactly one call")
        if (number := fields.unknown_field(file)) is not None:
            raise RefusalError(Cause.UNKNOWN_FIELD, f"SharedMemory has an unknown field, number {number}")
        memory = self._mapped.pop(file.secret)[0] if file.secret in self._mapped else self._open(file)
        self._mapped[file.secret] = memory, time.monotonic()
        if len(self._mapped) > _MAX_FILES:
            del self._mapped[next(iter(self._mapped))]
        return memory

    def expire(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        self._mapped = {secret: each for secret, each in self._mapped.items() if each[1] > oldest}

    def _open(self, file: pb.SharedMemory) -> memoryview:
        try:
            memory = _map(file) if self.host_key and len(file.secret) == shared_memory.SECRET_BYTES else None
        except (OSError, ValueError):
            memory = None
        if memory is None:
            # The words are the same for every cause, so that they tell nothing of this host's processes.
            raise RefusalError(Cause.NOT_SHARED, "the server cannot use that shared memory; send the call in chunks")
        return memory


def _map(file: pb.SharedMemory) -> memoryview | None:
    """Only a file that our own user made for this, whose secret the client knows, and that cannot shrink under us."""
    # O_PATH names the file without opening it, and it cannot be swapped for another afterwards.
    handle = os.open(f"/proc/{file.process}/fd/{file.descriptor}", os.O_PATH)
    try:
        path, name = f"/proc/self/fd/{handle}", f"/memfd:{shared_memory.file_name(file.secret)} (deleted)"
        if os.readlink(path) != name or os.fstat(handle).st_uid != os.geteuid():
            return None
        with open(path, "r+b", buffering=0) as opened:
            is_sealed = fcntl.fcntl(opened, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            return memoryview(mmap.mmap(opened.fileno(), 0)) if is_sealed else None
    finally:
        os.close(handle)


def place(call: Received, memory: memoryview) -> None:
    """Finds the contents of a call's chunked tensors, and the room for its results, in shared memory."""
    plan = call.sent
    if held := [name for name in call.chunked if name in call.keys]:
        raise InvalidArgumentError(f"{plan.op}: {held[0]} has a cache_key, so it cannot come in shared memory")
    sizes = [plan.specs[name].nbytes for name in call.chunked] + [spec.nbytes for spec in plan.results]
    *starts, end = shared_memory.starts(sizes)
    if end > len(memory):
        raise InvalidArgumentError(f"{plan.op}: the shared memory has {len(memory):,} bytes; the call needs {end:,}")
    parts = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    call.contents.update({name: part.toreadonly() for name, part in zip(call.chunked, parts, strict=False)})
    call.chunked, call.destinations = (), parts[len(call.chunked) :]
