"""The narrow interface through which the back end reaches a GPU. CuPy implements it, and so do the tests."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cuda.cublas import Cublas
from gradwire_server.backends.cuda.cusolver import Cusolver
from gradwire_server.backends.cuda.sources import Module
from gradwire_server.ops.base import Stack


class Tensor(NamedTuple):
    """Device memory as a kernel takes it. The array's own dtype may be plain bytes: CuPy is spared bfloat16."""

    array: Stack | None
    dtype: DType


class Device(Protocol):
    """Work is queued on the calling thread's current stream, and none of it waits for the GPU."""

    index: int
    name: str
    multiprocessors: int
    xp: Any  # the array namespace, which also allocates
    blas: Cublas
    solver: Cusolver

    def new_stream(self, *, urgent: bool) -> Callable[[], AbstractContextManager[Any]]:
        """A function that gives a context in which this device, and the new stream, are current."""

    def pinned(self, nbytes: int) -> Array:
        """Page-locked host bytes."""

    def upload(self, target: Stack, source: Array) -> None:
        """Copy pinned bytes, which must stay as they are until the stream has passed this point."""

    def download(self, target: Array, source: Stack) -> None:
        """Copy to pinned bytes, which are valid once the stream has passed this point."""

    def event(self) -> Callable[[], None]:
        """A function that waits until the stream has passed this point."""

    def launch(
        self, module: Module, kernel: str, blocks: int, arguments: Sequence[Tensor | int | float], shared_bytes: int = 0
    ) -> None: ...

    def memory(self) -> tuple[int, int]:
        """Bytes in use, and in all. What a pool keeps for reuse counts as free."""

    def share(self, array: Stack) -> None:
        """Wait until the array is ready for any stream to read. Whoever reads it must keep it until that is done."""

    def address(self, array: Stack) -> int: ...

    def diagnose(self, error: Exception) -> Exception:
        """What an error means to the engine: a MemoryError, a DeviceLostError, or just `error`."""
