"""Sorts tasks into stages. The tasks of a stage share a row loop, and all of them run on one tile before the next.

A task joins the stage of what it reads if it needs only its own rows of that. So the forward and backward passes of a
sum over rows end up in one stage, and what passes between them is never stored whole.
"""

from collections import defaultdict
from typing import NamedTuple

from gradwire_server.compiler.executable import Target
from gradwire_server.compiler.tasks import SHORT, Kind, Task, Value

# The rows are the first long loop, unless another is this many times longer.
_MUCH_LONGER = 32
# A product with a side this short gains little from seeing all its rows at once.
_THIN = 64


class _Place(NamedTuple):
    """Stages run in this order. With fewer rows first, parameters are prepared in the same phase that uses them."""

    phase: int
    rows: int


class _Written(NamedTuple):
    place: _Place
    row_axis: int | None


def sort_into_stages(tasks: list[Task], target: Target) -> list[list[Task]]:
    """Also gives each task its row loop."""
    stages: defaultdict[_Place, list[Task]] = defaultdict(list)
    written: dict[Value, _Written] = {}
    for task in tasks:
        task.row = _row_loop(task, written, target)
        place = _earliest_place(task, written)
        stages[place].append(task)
        for view in task.writes:
            written[view.value] = _Written(place, task.row_axis(view))
    return [stages[place] for place in sorted(stages)]


def can_tile(task: Task, loop: int, target: Target) -> bool:
    """Every tile of a product goes through the whole of the matrix that lacks the row loop."""
    if task.kind is not Kind.PRODUCT:
        return task.space[loop] > SHORT
    count, *sides = task.space
    if count > 1 or task.space[loop] <= SHORT:
        return False
    a, b = sides[: loop - 1] + sides[loop:]
    return min(a, b) <= _THIN or a * b * task.writes[0].value.dtype.itemsize <= target.tile_bytes


def _row_loop(task: Task, written: dict[Value, _Written], target: Target) -> int | None:
    loops = [loop for loop, length in enumerate(task.space) if length > SHORT and can_tile(task, loop, target)]
    if len(loops) <= 1:
        return loops[0] if loops else None
    # Follow the rows of a value that is about as large as any that the task touches.
    largest = max(view.value.size for view in task.reads + task.writes)
    for view in task.reads + task.writes:
        source = written.get(view.value)
        if source and source.row_axis is not None and view.value.size * SHORT >= largest:
            for loop in loops:
                if view.axis_walked_by(loop, task.space[loop]) == source.row_axis:
                    return loop
    longest = max(loops, key=task.space.__getitem__)
    prefers_longest = task.kind is Kind.PRODUCT or task.space[longest] >= _MUCH_LONGER * task.space[loops[0]]
    return longest if prefers_longest else loops[0]


def _earliest_place(task: Task, written: dict[Value, _Written]) -> _Place:
    rows, phase = task.rows, 0
    for view in task.reads + task.writes:
        if (source := written.get(view.value)) is None:
            continue
        if source.place.rows == rows:
            same_phase = not rows or (source.row_axis is not None and task.row_axis(view) == source.row_axis)
        else:
            same_phase = source.place.rows < rows
        phase = max(phase, source.place.phase + (not same_phase))
    return _Place(phase, rows)
