"""Working memory that is kept between runs. Faulting in fresh pages costs more than most kernels do."""

import ctypes
import threading

import numpy as np

from gradwire_server.compiler.executable import ALIGNMENT

_MAX_IDLE = 16


class Arena:
    """Uninitialised memory that starts on a cache line."""

    __slots__ = ("address", "memory", "nbytes")

    def __init__(self, nbytes: int) -> None:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8).data
        address = _address_of(padded)
        skipped = -address % ALIGNMENT
        self.address, self.memory, self.nbytes = address + skipped, padded[skipped : skipped + nbytes], nbytes

    @classmethod
    def over(cls, memory: memoryview) -> "Arena":
        arena = cls.__new__(cls)
        arena.address, arena.memory, arena.nbytes = _address_of(memory) if memory else 0, memory, len(memory)
        return arena


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Arenas:
    def __init__(self, limit_bytes: int) -> None:
        self.idle_bytes = 0
        self._limit = limit_bytes
        self._idle: list[Arena] = []  # the least recently used first
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Arena:
        with self._lock:
            for arena in reversed(self._idle):
                # A much larger one would be memory in use that no budget knows of.
                if nbytes <= arena.nbytes <= nbytes + nbytes // 8 + 4096:
                    self._idle.remove(arena)
                    self.idle_bytes -= arena.nbytes
                    return arena
        return Arena(nbytes)

    def give_back(self, arena: Arena) -> None:
        if arena.nbytes > self._limit:
            return
        with self._lock:
            self._idle.append(arena)
            self.idle_bytes += arena.nbytes
            while self.idle_bytes > self._limit or len(self._idle) > _MAX_IDLE:
                self.idle_bytes -= self._idle.pop(0).nbytes
