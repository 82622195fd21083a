"""Makes one kernel of a loop with a small body. It runs many turns at a time, with the carries in registers.

If the body works on each item of a batch by itself, as under `vmap`, the items become the lanes of a vector or the
threads of a GPU. Everything else in it is unrolled.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradwire_server.compiler.executable import Target
from gradwire_server.compiler.inline import cost_of_body
from gradwire_server.compiler.item_totals import Carry, Separated, with_separate_items
from gradwire_server.compiler.kernel import ITEM, Form
from gradwire_server.compiler.numbers import stored_dtype
from gradwire_server.compiler.registers import MAX_REGISTERS, peak_registers
from gradwire_server.compiler.tasks import SHORT, Along, Kind, Task, Value, View, fixed
from gradwire_server.compiler.unroll import (
    MAX_INSTRUCTIONS,
    LongLoops,
    Result,
    Unroller,
    is_scatter,
    latest,
    long_axes,
    unrolled_length,
    with_body,
)

# Merging seldom leaves less than this part of a body, so one that is longer still need not be tried.
_LEAST_KEPT = 1 / 2
# What a launch costs, in the additions that one thread could do meanwhile. The CPU's is measured, and is the point at
# which the vectors of separate kernels catch up with unrolled scalar code.
_CPU_LAUNCH_COST, _GPU_LAUNCH_COST = 50, 1000
# Likewise for a kernel that draws random numbers, which is one long chain of steps. Unrolled chains run side by side.
_CPU_DRAWING_COST = 600
# A CPU takes about so many items at once, and a GPU all of them.
_CPU_ITEMS_AT_ONCE = 4
# A body may need more registers than there are. Up to here, spilling to the cache costs far less than launches would.
_MAX_REGISTERS = 3 * MAX_REGISTERS
# A call can be stopped only between launches. These bound the additions of one, for each item and for all of them.
_MAX_ITEM_WORK, _MAX_CPU_WORK, _MAX_GPU_WORK = 1 << 24, 1 << 28, 1 << 35
# A loop that would need more launches than this stays a loop of small kernels, whose plan is of a fixed size.
_MAX_LAUNCHES = 4096


class LoopKernel(NamedTuple):
    """A task over one turn, whose views are still of the body's own inputs and outputs."""

    task: Task
    turns_per_launch: int
    parts: dict[Value, Value]  # as `with_separate_items` gives them

    def launch(self, turns: int, outside: Callable[[View], View]) -> Task:
        """The task for so many turns, given where each of the body's views is outside the loop."""
        reads, writes = ([outside(view) for view in views] for views in (self.task.reads, self.task.writes))
        task = dataclasses.replace(self.task, space=(turns, self.task.space[ITEM]), reads=reads, writes=writes)
        for view in reads + writes:
            view.value.stored = True
        for view in writes:
            view.value.writer = task
        return task


def loop_kernel(tasks: list[Task], carries: Sequence[Carry], turns: int, target: Target) -> LoopKernel | None:
    """None if the body is too large, or needs a library, or needs a total over its items."""
    if any(task.kind in (Kind.LIBRARY, Kind.NESTED) or is_scatter(task) for task in tasks):
        return None
    largest = max((view.value for task in tasks for view in task.writes), key=lambda value: value.size)
    tasks = list(map(with_body, tasks))
    for items in dict.fromkeys([*largest.shape[:1], 1]):
        body = with_separate_items(tasks, carries, items) if items > SHORT else Separated(tasks, carries, {})
        loops = [_long_loops(task, items) for task in body.tasks]
        if _has_separate_items(body.tasks, loops, body.carries, items):
            return _if_faster(body, loops, items, turns, target)
    return None


def _if_faster(body: Separated, loops: list[LongLoops], items: int, turns: int, target: Target) -> LoopKernel | None:
    tasks, carries, parts = body
    carried = {value for carry in carries for value in carry}
    stacked = [value for value in parts.values() if value.buffer and value not in carried]
    if turns * sum(value.nbytes for value in stacked) > target.tile_bytes:  # each item's part is kept for every turn
        return None
    launches = len(tasks) + 1  # the last copies the carries
    most_cost = _GPU_LAUNCH_COST * launches
    if not target.gpu:
        separately = _CPU_LAUNCH_COST * launches + _CPU_DRAWING_COST * sum(map(_draws, tasks))
        most_cost = separately // math.ceil(items / _CPU_ITEMS_AT_ONCE)
    length = sum(map(unrolled_length, tasks, loops))
    if length > min(MAX_INSTRUCTIONS, most_cost / _LEAST_KEPT):
        return None
    kernel = _unrolled(tasks, loops, carries, items)
    assert kernel.body
    cost = max(1, cost_of_body(kernel.body.instructions))
    turns_per_launch = min(_MAX_ITEM_WORK, (_MAX_GPU_WORK if target.gpu else _MAX_CPU_WORK) // items) // cost
    varying = [each.name != "constant" for each in kernel.body.instructions]
    registers = peak_registers(kernel.body.instructions, kernel.body.outputs, varying)
    if cost > most_cost or registers > _MAX_REGISTERS or turns > _MAX_LAUNCHES * turns_per_launch:
        return None
    return LoopKernel(kernel, turns_per_launch, parts)


def _draws(task: Task) -> bool:
    assert task.body
    return any(instruction.name == "threefry" for instruction in task.body.instructions)


def _is_batched(value: Value, items: int) -> bool:
    return value.shape[:1] == (items,)


def _long_loops(task: Task, items: int) -> LongLoops:
    """The loop over the items is the one that walks the first axis of what the task writes."""
    write = task.writes[0]
    loop = write.position[0].loop if _is_batched(write.value, items) else None
    return {loop: ITEM} if loop is not None and loop in range(len(task.space)) else {}


def _has_separate_items(tasks: list[Task], loops: list[LongLoops], carries: Sequence[Carry], items: int) -> bool:
    """Each item may touch only its own part of a value that is in registers, and no part that is picked at run time."""
    in_registers = {view.value for task in tasks for view in task.writes} | {carry.before for carry in carries}
    for task, long in zip(tasks, loops, strict=True):
        for view in [view for view in task.reads + task.writes if view.value in in_registers]:
            if long_axes(task, view, long) != ({ITEM: 0} if _is_batched(view.value, items) else {}):
                return False
        if any(view.is_picked and view.value in in_registers for view in task.reads):
            return False
    return all(_is_batched(before, items) == _is_batched(after, items) for before, after in carries)


def _unrolled(tasks: list[Task], loops: list[LongLoops], carries: Sequence[Carry], items: int) -> Task:
    """The carries are its first outputs."""
    unroller = Unroller()
    elements = [element for carry in carries for element in _elements(carry.before, items)]
    for number, (view, part) in enumerate(elements):
        first = unroller.load(view, part, stored_dtype(view.value.dtype))
        unroller.hold(view, part, unroller.builder.add("carry", first.dtype, first, attribute=number), {ITEM}, None)
    for task, long in zip(tasks, loops, strict=True):
        unroller.add(task, long)
    results = [
        Result(view, part, unroller.recalled(view, part, stored_dtype(view.value.dtype), {ITEM}, None), "last")
        for carry in carries
        for view, part in _elements(carry.after, items)
    ]
    afters = {carry.after for carry in carries}
    results += [each for each in latest(unroller.results) if each.view.value.buffer and each.view.value not in afters]
    return unroller.finish(Form.TURNS, (1, items), ITEM if items > SHORT else None, results)


def _elements(value: Value, items: int) -> Iterator[tuple[View, tuple[int, ...]]]:
    """Of one item, in row-major order."""
    axes = [[fixed(at) for at in range(length)] for length in value.shape[_is_batched(value, items) :]]
    for position in itertools.product(*[[Along(ITEM)]] * _is_batched(value, items), *axes):
        for part in [(0,), (1,)] if value.dtype.kind == "c" else [()]:
            yield View(value, value.shape, position), part
