"""An executable of any length, as it runs for one length. It has the same kernels, so nothing is compiled."""

import dataclasses
from typing import TypeVar, cast

from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.geometry import WARP, ceil_div
from gradwire_server.backends.cuda.sources import THREADS
from gradwire_server.compiler.executable import Address, ArrayRef, Executable, KernelLaunch, LibraryCall, Memory
from gradwire_server.compiler.kernel import LANE, Form
from gradwire_server.compiler.tasks import ANY_LENGTH

_Argument = TypeVar("_Argument")


def for_length(executable: Executable, items: int) -> Executable:
    """Its stacks have a first axis of so many items. An executable that has no stacks is given back."""
    if not executable.any_length:
        return executable
    *earlier, stage = executable.stages
    specs = [*executable.inputs, *executable.outputs]
    are_stacked = [*executable.stacked, *[True] * len(executable.outputs)]
    tile = min(stage.tile, items)

    def resized(argument: _Argument) -> _Argument:
        """A buffer bounds what a kernel may touch, and a stack's was made for the longest."""
        if not isinstance(argument, Address):
            return argument
        buffer = argument.buffer
        if buffer.block < len(Memory) or not are_stacked[buffer.block - len(Memory)]:
            return argument
        buffer = dataclasses.replace(buffer, nbytes=buffer.nbytes // ANY_LENGTH * items)
        return cast(_Argument, argument._replace(buffer=buffer))

    def arrays(each: tuple[ArrayRef, ...]) -> tuple[ArrayRef, ...]:
        return tuple([array._replace(address=resized(array.address)) for array in each])

    def fitted(launch: object) -> KernelLaunch | LibraryCall:
        if isinstance(launch, LibraryCall):
            return launch._replace(
                inputs=arrays(launch.inputs), outputs=arrays(launch.outputs), work=items * launch.work
            )
        assert isinstance(launch, KernelLaunch)
        first, *rest = map(resized, launch.arguments)
        if launch.kernel.form.share_loops:  # nothing is summed over the items, so they need no more shares than this
            first = min(cast(int, first), ceil_div(tile, _rows_per_share(launch)))
        return launch._replace(arguments=(first, *rest), work=items * launch.work)

    launches = list(map(fitted, stage.launches))
    stage = stage._replace(launches=launches, rows=items, tile=tile, work=items * stage.work, any_length=False)
    specs = [Spec((items, *x.shape), x.dtype) if stacked else x for x, stacked in zip(specs, are_stacked, strict=True)]
    inputs, outputs = specs[: len(executable.inputs)], specs[len(executable.inputs) :]
    return dataclasses.replace(executable, inputs=inputs, outputs=outputs, stages=[*earlier, stage], stacked=())


def _rows_per_share(launch: KernelLaunch) -> int:
    """The fewest that give a block something to do."""
    kernel = launch.kernel
    return THREADS // cast(int, kernel.sizes[LANE]) if kernel.form is Form.ROWS else WARP
