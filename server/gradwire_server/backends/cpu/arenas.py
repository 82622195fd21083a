"""Memory that is kept between runs. Faulting in fresh pages costs more than most kernels do."""

import ctypes
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from gradwire_proto.dtypes import Contents
from gradwire_server.compiler.executable import ALIGNMENT

_MAX_IDLE = 16
# The C library reuses smaller blocks by itself.
_MIN_SPARE_BYTES = 256 << 10


def allocate(nbytes: int) -> tuple[memoryview, int]:
    """Uninitialised memory that starts on a cache line, and its address."""
    padded = np.empty(nbytes + ALIGNMENT, np.uint8).data
    address = ctypes.addressof(ctypes.c_char.from_buffer(padded))
    skipped = -address % ALIGNMENT
    return padded[skipped : skipped + nbytes], address + skipped


def address_of(contents: Contents, nbytes: int) -> int:
    """It also makes sure that native code will find so many bytes there."""
    if type(contents) is memoryview and not contents.readonly and contents.nbytes >= nbytes > 0:
        return ctypes.addressof(ctypes.c_char.from_buffer(contents))  # several times quicker than NumPy
    address: int = np.frombuffer(contents, np.uint8, nbytes).ctypes.data
    return address


class Arena:
    __slots__ = ("address", "memory", "nbytes")

    def __init__(self, nbytes: int) -> None:
        (self.memory, self.address), self.nbytes = allocate(nbytes), nbytes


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


class ResultMemory:
    """A loop drops one state just before it makes the next, which has the same sizes, and so gets the same memory.

    It takes no lock, since memory may come back on any thread, and even inside one of these methods.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[Arena]] = {}  # by size

    def take(self, sizes: Sequence[int]) -> list[memoryview]:
        if any(nbytes >= _MIN_SPARE_BYTES and nbytes not in self._spare for nbytes in sizes):
            self.drop_spare()  # or results of ever new sizes would pile up spare memory
        return [self._lend(nbytes) if nbytes >= _MIN_SPARE_BYTES else allocate(nbytes)[0] for nbytes in sizes]

    def drop_spare(self) -> None:
        self._spare = {}

    def _lend(self, nbytes: int) -> memoryview:
        try:
            arena = self._spare[nbytes].pop()
        except LookupError:
            arena = Arena(nbytes)
        # Every view of the result keeps this array alive, so the memory comes back only after the last.
        lent = np.frombuffer(arena.memory, np.uint8)
        weakref.finalize(lent, self._give_back, arena).atexit = False
        return lent.data

    def _give_back(self, arena: Arena) -> None:
        self._spare.setdefault(arena.nbytes, []).append(arena)
