"""The budget of the GPU's memory, which runs share with held arrays and results."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gradwire_proto.dtypes import Contents
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import HeldTensor
from gradwire_server.backends.cuda.device import Device, diagnosing
from gradwire_server.backends.cuda.pointer import Pointer, aligned, room_for

_WAIT_SECONDS = 0.05  # between a waiting run's checks of whether it is still wanted

Result = TypeVar("Result")


class DoesNotFitError(MemoryError):
    """A run needs more than the whole budget."""


@dataclass(eq=False)
class Copy:
    """A held tensor on the device. One that no run is using can be dropped, once the host has it too."""

    memory: Pointer
    watcher: "weakref.finalize[[int], HeldTensor]"
    users: int = 0
    filled: bool = False  # until then, whoever uses it must upload it


class Lease(NamedTuple):
    memory: Pointer
    copies: dict[HeldTensor, Copy]
    held_back: int
    results: list[Pointer]  # for the results that are to be held, until `hold` takes them over


class DeviceResult(HeldTensor):
    """A held result. It reaches the host only when it is asked for there, or when the device needs its room."""

    __slots__ = ("_memory",)

    def __init__(self, spec: Spec, memory: "DeviceMemory") -> None:
        super().__init__(spec, None if spec.nbytes else b"")
        self._memory = memory

    def contents(self) -> Contents:
        if self.on_host is None:
            self._memory.download(self)
        return super().contents()


class DeviceMemory:
    def __init__(self, device: Device) -> None:
        self.nbytes = 0
        self._device = device
        self._copies: OrderedDict[int, Copy] = OrderedDict()  # by the tensor's id, least recently used first
        self._dropped: deque[int] = deque()  # the ids of tensors that no longer exist
        self._leases = 0
        self._changed = threading.Condition(threading.Lock())
        # Results go to the host one at a time, on a stream of their own. Only an eviction keeps runs waiting.
        self._download_stream = device.new_stream(urgent=False)
        self._downloading = threading.Lock()

    @property
    def copies(self) -> int:
        return len(self._copies)

    def lease(
        self,
        nbytes: int,
        tensors: Collection[HeldTensor],
        waiting: Callable[[], None],
        held_back: int = 0,
        results: Sequence[int] = (),
    ) -> Lease:
        """So many bytes, a copy of each tensor, and room for `results` of these sizes.

        It is a MemoryError only if they do not fit with nothing else. Other copies are evicted first.
        After that it waits for other runs to end, and calls `waiting` now and then.
        `held_back` more bytes of the budget are left free meanwhile, for a library that allocates its own.
        """
        tensors = set(tensors)
        needed = room_for([nbytes, *results, *(tensor.spec.nbytes for tensor in tensors)]) + held_back
        if needed > self._device.capacity:
            raise DoesNotFitError(f"the run needs {needed:,} bytes, and the GPU has {self._device.capacity:,}")
        while True:
            with self._changed:
                if lease := self._try_lease(nbytes, tensors, held_back, results):
                    return lease
            waiting()
            with self._changed:
                if lease := self._try_lease(nbytes, tensors, held_back, results):
                    return lease
                self._changed.wait(_WAIT_SECONDS)

    def hold(self, lease: Lease, specs: Sequence[Spec]) -> list[DeviceResult]:
        """The lease's results, once the stream has written them. They outlast it."""
        results = [DeviceResult(spec, self) for spec in specs]
        with self._changed:
            for result, memory in zip(results, lease.results, strict=True):
                self._add_copy(result, memory).filled = True
            lease.results.clear()
        return results

    def download(self, result: DeviceResult) -> None:
        """Gives the host a copy. Runs go on meanwhile."""
        with self._changed:
            if result.on_host is not None:
                return
            copy = self._copies[id(result)]
            copy.users += 1
            self._leases += 1
        try:
            self._read(result, copy)
        finally:
            with self._changed:
                copy.users -= 1
                self._leases -= 1
                self._changed.notify_all()

    def release(self, lease: Lease) -> None:
        """Once the stream has finished with it."""
        with self._changed:
            for memory in (lease.memory, *lease.results):
                self._free(memory)
            self.nbytes -= lease.held_back
            for copy in lease.copies.values():
                copy.users -= 1
            self._leases -= 1
            self._sweep()
            self._changed.notify_all()

    def trim(self) -> None:
        """Frees the copies of tensors that no longer exist, unless it would have to wait."""
        if self._changed.acquire(blocking=False):
            try:
                self._sweep()
            finally:
                self._changed.release()

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """CUDA and its libraries allocate outside this budget. If they run out, idle copies go, and it tries again."""
        try:
            with diagnosing(self._device):
                return attempt()
        except DoesNotFitError:
            raise
        except MemoryError:
            with self._changed:
                for key in [key for key, copy in self._copies.items() if not copy.users]:
                    self._evict(key)
            self._device.trim()
        with diagnosing(self._device):
            return attempt()

    def _try_lease(self, nbytes: int, tensors: set[HeldTensor], held_back: int, sizes: Sequence[int]) -> Lease | None:
        self._sweep()
        wanted, results = set(map(id, tensors)), list[Pointer]()
        memory = None
        try:
            while memory is None:
                try:
                    copies = {tensor: self._copy_of(tensor) for tensor in tensors}
                    for size in sizes[len(results) :]:
                        results.append(self._allocate(size, lasting=True))
                    memory = self._allocate(nbytes, lasting=False, spare=held_back)
                except MemoryError:
                    idle = (key for key, copy in self._copies.items() if not copy.users and key not in wanted)
                    if (oldest := next(idle, None)) is not None:
                        self._evict(oldest)
                    elif self._leases:
                        return None
                    else:
                        raise
        finally:
            while memory is None and results:
                self._free(results.pop())
        for copy in copies.values():
            copy.users += 1
        self._leases += 1
        self.nbytes += held_back
        return Lease(memory, copies, held_back, results)

    def _copy_of(self, tensor: HeldTensor) -> Copy:
        if (key := id(tensor)) not in self._copies:
            return self._add_copy(tensor, self._allocate(tensor.spec.nbytes, lasting=True))
        self._copies.move_to_end(key)
        return self._copies[key]

    def _add_copy(self, tensor: HeldTensor, memory: Pointer) -> Copy:
        self._sweep()  # a new tensor may have the id of one that has gone
        copy = self._copies[id(tensor)] = Copy(memory, weakref.finalize(tensor, self._forget, id(tensor)))
        copy.watcher.atexit = False
        return copy

    def _read(self, tensor: HeldTensor, copy: Copy) -> None:
        with self._downloading, diagnosing(self._device), self._download_stream():
            if tensor.on_host is None:
                tensor.on_host = self._device.read(copy.memory.part(0, tensor.spec.nbytes)).data

    def _allocate(self, nbytes: int, *, lasting: bool, spare: int = 0) -> Pointer:
        nbytes = aligned(max(nbytes, 1))
        if self.nbytes + nbytes + spare > self._device.capacity:
            raise MemoryError("the GPU's memory is full")
        memory = self._device.allocate(nbytes, lasting=lasting)
        self.nbytes += nbytes
        return memory

    def _free(self, memory: Pointer) -> None:
        self._device.free(memory)
        self.nbytes -= memory.nbytes

    def _evict(self, key: int) -> None:
        copy = self._copies[key]
        if (alive := copy.watcher.peek()) and alive[0].on_host is None:
            self._read(alive[0], copy)
        del self._copies[key]
        copy.watcher.detach()
        self._free(copy.memory)

    def _forget(self, key: int) -> None:
        """This runs wherever a tensor dies: on the event loop, or even inside this class. So it must never wait."""
        self._dropped.append(key)
        self.trim()

    def _sweep(self) -> None:
        while self._dropped:
            if (key := self._dropped.popleft()) in self._copies:
                self._evict(key)
