"""The budget of the GPU's memory, which runs share with the copies of held tensors."""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gradwire_server.backends.base import HeldTensor
from gradwire_server.backends.cuda.device import Device, diagnosing
from gradwire_server.backends.cuda.pointer import Pointer, aligned, room_for

_WAIT_SECONDS = 0.05  # between a waiting run's checks of whether it is still wanted

Result = TypeVar("Result")


class DoesNotFitError(MemoryError):
    """A run needs more than the whole budget."""


@dataclass(eq=False)
class Copy:
    """A held tensor on the device. The host has it too, so a copy that no run is using can be dropped."""

    memory: Pointer
    watcher: "weakref.finalize[[int], HeldTensor]"
    users: int = 0
    filled: bool = False  # until then, whoever uses it must upload it


class Lease(NamedTuple):
    memory: Pointer
    copies: dict[HeldTensor, Copy]
    held_back: int


class DeviceMemory:
    def __init__(self, device: Device) -> None:
        self.nbytes = 0
        self._device = device
        self._copies: OrderedDict[int, Copy] = OrderedDict()  # by the tensor's id, least recently used first
        self._dropped: deque[int] = deque()  # the ids of tensors that no longer exist
        self._leases = 0
        self._changed = threading.Condition(threading.Lock())

    @property
    def copies(self) -> int:
        return len(self._copies)

    def lease(
        self, nbytes: int, tensors: Collection[HeldTensor], waiting: Callable[[], None], held_back: int = 0
    ) -> Lease:
        """So many bytes, and a copy of each tensor. It is a MemoryError only if they do not fit with nothing else.

        Other copies are evicted first. After that it waits for other runs to end, and calls `waiting` now and then.
        `held_back` more bytes of the budget are left free meanwhile, for a library that allocates its own.
        """
        tensors = set(tensors)
        needed = room_for([nbytes, *(tensor.spec.nbytes for tensor in tensors)]) + held_back
        if needed > self._device.capacity:
            raise DoesNotFitError(f"the run needs {needed:,} bytes, and the GPU has {self._device.capacity:,}")
        while True:
            with self._changed:
                if lease := self._try_lease(nbytes, tensors, held_back):
                    return lease
            waiting()
            with self._changed:
                if lease := self._try_lease(nbytes, tensors, held_back):
                    return lease
                self._changed.wait(_WAIT_SECONDS)

    def release(self, lease: Lease) -> None:
        """Once the stream has finished with it."""
        with self._changed:
            self._free(lease.memory)
            self.nbytes -= lease.held_back
            for copy in lease.copies.values():
                copy.users -= 1
            self._leases -= 1
            self._sweep()
            self._changed.notify_all()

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

    def _try_lease(self, nbytes: int, tensors: set[HeldTensor], held_back: int) -> Lease | None:
        self._sweep()
        wanted = set(map(id, tensors))
        while True:
            try:
                copies = {tensor: self._copy_of(tensor) for tensor in tensors}
                memory = self._allocate(nbytes, lasting=False, spare=held_back)
                break
            except MemoryError:
                idle = (key for key, copy in self._copies.items() if not copy.users and key not in wanted)
                if (oldest := next(idle, None)) is not None:
                    self._evict(oldest)
                elif self._leases:
                    return None
                else:
                    raise
        for copy in copies.values():
            copy.users += 1
        self._leases += 1
        self.nbytes += held_back
        return Lease(memory, copies, held_back)

    def _copy_of(self, tensor: HeldTensor) -> Copy:
        if (key := id(tensor)) not in self._copies:
            memory = self._allocate(tensor.spec.nbytes, lasting=True)
            self._copies[key] = Copy(memory, weakref.finalize(tensor, self._forget, key))
            self._copies[key].watcher.atexit = False
        self._copies.move_to_end(key)
        return self._copies[key]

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
        copy = self._copies.pop(key)
        copy.watcher.detach()
        self._free(copy.memory)

    def _forget(self, key: int) -> None:
        """This runs wherever a tensor dies: on the event loop, or even inside this class. So it must never wait."""
        self._dropped.append(key)
        if self._changed.acquire(blocking=False):
            try:
                self._sweep()
            finally:
                self._changed.release()

    def _sweep(self) -> None:
        while self._dropped:
            if (key := self._dropped.popleft()) in self._copies:
                self._evict(key)
