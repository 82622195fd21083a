"""What a library call is planned into, and what its planners share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.device import Argument
from gradwire_server.backends.cuda.geometry import ceil_div, grid_for
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import THREADS, TILE_ELEMENTS, Module

INT_BYTES, ADDRESS_BYTES = 4, 8
_TILE_GAPS = TILE_ELEMENTS // 32  # see `transpose` in tiles.cuh


class Routine(NamedTuple):
    """`queue` takes the addresses of the call's inputs, its outputs and its temporaries, whose sizes are given.

    Unless `in_python`, it only launches kernels, zeroes memory and calls the libraries' bindings. It does the same
    whatever the addresses are, and never waits, so it can be recorded.
    """

    temporaries: Sequence[int]
    queue: Callable[..., None]
    in_python: bool = False
    plan_bytes: int = 0  # device memory that cuFFT allocates itself


def tiled(kernels: HandWritten, file: str, dtype: DType) -> Callable[..., None]:
    """A function that launches a kernel written over tiles.cuh, given its name, its elements and its arguments."""

    def launch(name: str, elements: int, *arguments: Argument) -> None:
        function = kernels.function(Module(file, dtype), name)
        blocks = grid_for(function.wave, ceil_div(elements, TILE_ELEMENTS) * THREADS)
        kernels.device.launch(function, blocks, arguments, (TILE_ELEMENTS + _TILE_GAPS) * dtype.itemsize)

    return launch


def is_batched(count: int, n: int) -> bool:
    """The batched routines are for many small matrices. They give one matrix only a small part of the GPU."""
    return count > (8 if n >= 64 else 1) and n * n <= count << 16


def items(count: int, *stacks: Pointer) -> list[list[int]]:
    """The address of each item in each of some stacks, which fill their buffers."""
    return [[stack.address + item * (stack.nbytes // count) for stack in stacks] for item in range(count)]
