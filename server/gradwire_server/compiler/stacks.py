"""Makes a program for a stack of any length from one for a very long stack.

vmap gives the function a first axis of `ANY_LENGTH` items, and every task that has a loop over them takes that as its
rows. If those tasks all end up in one stage, and no item's values outlive its tile, then nothing in the program depends
on the length but the number of tiles.
"""

import dataclasses
from collections.abc import Container

from gradwire_graph.graph import Function
from gradwire_proto.spec import Spec
from gradwire_server.compiler.executable import Executable, KernelLaunch, LibraryCall, Memory
from gradwire_server.compiler.tasks import ANY_LENGTH, is_stacked
from gradwire_server.compiler.tiles import Tiling

# An array this large is better cut into tiles by its own rows, so that it stays in the cache and can use all the cores.
_LARGE_BYTES = 1 << 20


class LengthNeededError(Exception):
    """A batch of this function can be compiled only for a given size."""


def check_items_are_small(function: Function) -> None:
    """Given the function of one item. Its shared inputs must be small too."""
    if any(node.spec.nbytes >= _LARGE_BYTES for nodes in (function.inputs, *function.steps) for node in nodes):
        raise LengthNeededError


def check_items_are_independent(tilings: list[Tiling]) -> None:
    """Only the last stage may touch a stack, and each of its tiles only the tile's own items."""
    *earlier, last = tilings or [Tiling([], 0)]
    values = {view.value for tiling in earlier for task in tiling.tasks for view in task.reads + task.writes}
    if last.rows != ANY_LENGTH or last.totals or any(is_stacked(value.size) for value in values):
        raise LengthNeededError
    for task in last.tasks:
        for view in [view for view in task.reads if is_stacked(view.value.size)] + task.writes:
            buffer = view.value.buffer
            is_input_or_output = buffer is not None and buffer.block >= len(Memory)
            axis = 0 if is_input_or_output else last.local.get(view.value)
            if axis is None or task.row_axis(view) != axis:
                raise LengthNeededError


def for_one_item(executable: Executable, mapped: Container[int]) -> Executable:
    """The same launches, with the specs and the work of a single item."""

    def item(spec: Spec) -> Spec:
        return Spec(spec.shape[1:], spec.dtype)

    *earlier, last = executable.stages
    launches = [
        launch._replace(work=launch.work // ANY_LENGTH) if isinstance(launch, KernelLaunch | LibraryCall) else launch
        for launch in last.launches
    ]
    last = last._replace(launches=launches, rows=1, work=last.work // ANY_LENGTH, any_length=True)
    return dataclasses.replace(
        executable,
        inputs=[item(spec) if index in mapped else spec for index, spec in enumerate(executable.inputs)],
        outputs=list(map(item, executable.outputs)),
        stages=[*earlier, last],
        stacked=tuple([index in mapped for index in range(len(executable.inputs))]),
    )
