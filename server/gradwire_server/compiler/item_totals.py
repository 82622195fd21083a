"""Moves sums over a batch's items out of a loop, so that each item can go through the turns by itself.

The gradient of a parameter that all items share is such a sum. On each turn the backward pass does
`gradient += terms.sum(items)`. Instead each item keeps a gradient of its own, and those are summed once, after the
loop. That only reorders the additions, so it is done only where nothing else happens to the sum on its way out.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_proto.dtypes import FLOAT64
from gradwire_server.compiler.kernel import Element
from gradwire_server.compiler.tasks import Along, Kind, Task, Value, View


class Carry(NamedTuple):
    """The body's values for a carry, as a turn finds it and as it leaves it."""

    before: Value
    after: Value


class Separated(NamedTuple):
    tasks: list[Task]
    carries: Sequence[Carry]
    parts: dict[Value, Value]  # for each sum over the items, the value that has a part of it for each


def with_separate_items(tasks: list[Task], carries: Sequence[Carry], items: int) -> Separated:
    """All the tasks have bodies. If a sum is needed inside the loop, nothing changes."""
    summing = {task: loop for task in tasks if (loop := _summed_items(task, items)) is not None}
    sums = {task.writes[0].value for task in summing}
    count = 0
    while count < len(sums):  # whatever is made from a sum is one too, even on a later turn
        count = len(sums)
        for task in tasks:
            if any(view.value in sums for view in task.reads):
                sums.update(view.value for view in task.writes)
        sums.update([value for carry in carries if sums.intersection(carry) for value in carry])
    passing = [task for task in tasks if task not in summing and task.writes[0].value in sums]
    reads_sums = any(view.value in sums for task in summing for view in task.reads)
    if reads_sums or not all(_only_adds(task, sums) for task in passing):
        return Separated(tasks, carries, {})

    parts = {value: Value((items, *value.shape), value.dtype, value.buffer) for value in sums}

    def for_each_item(task: Task) -> Task:
        loop = summing.get(task, len(task.space))

        def widened(view: View) -> View:
            if view.value not in parts:
                return view
            return View(parts[view.value], (items, *view.shape), (Along(loop), *view.position))

        space = task.space if task in summing else (*task.space, items)
        reads, writes = list(map(widened, task.reads)), list(map(widened, task.writes))
        return dataclasses.replace(task, space=space, reads=reads, writes=writes)

    tasks = [for_each_item(task) if task.writes[0].value in sums else task for task in tasks]
    return Separated(tasks, [Carry(*[parts.get(value, value) for value in carry]) for carry in carries], parts)


def _summed_items(task: Task, items: int) -> int | None:
    """The loop over the items, if the task sums over it."""
    if task.combine != "add" or task.kind is Kind.PART:
        return None
    for loop in task.reduced_loops(task.writes[0]):
        if task.space[loop] == items and any(view.axis_walked_by(loop, items) == 0 for view in task.reads):
            return loop
    return None


def _only_adds(task: Task, sums: set[Value]) -> bool:
    """Whether all that it writes is zero, or elements of sums that have only been moved, negated, widened and added."""
    assert task.body
    is_sum: list[bool] = []
    is_additive: list[bool] = []  # it is a sum or zero
    for name, dtype, arguments, attribute in task.body.instructions:
        choices = arguments[1:] if name == "where" else arguments
        loads_sum = isinstance(attribute, Element) and task.reads[attribute.operand].value in sums
        is_sum.append(loads_sum or any(is_sum[each] for each in arguments))
        passes_on = name in ("add", "subtract", "negative") or (name == "where" and not is_sum[arguments[0]])
        passes_on |= name == "cast" and dtype == FLOAT64
        is_zero = name == "constant" and attribute == 0
        is_additive.append(
            is_zero or (loads_sum and name == "load") or (passes_on and all(is_additive[x] for x in choices))
        )
    return task.combine in (None, "add") and all(is_additive[output.value] for output in task.body.outputs)
