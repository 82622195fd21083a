"""Gives a CPU's kernels operands that are contiguous along their vectors.

Vectors run along the 10,000 matrices of x[10000, 4, 4], whose elements lie 16 apart. So each tile of x is first copied
to the layout [4, 4, items], and a result is copied back. The transpose in `p - p.T` is copied likewise. Such a copy is
a kernel of its own, which is several times as fast as gathering, and which all programs share.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gradwire_graph.checks import Shape
from gradwire_server.compiler.expressions import write_body
from gradwire_server.compiler.tasks import SHORT, Along, Kind, Task, Value, View, identity, is_long

# A kernel turns shorter rows than this in its own registers, as it reads or writes them.
_MIN_ROW_BYTES = 64
_NESTS = Kind.ELEMENTWISE, Kind.PART, Kind.MATRICES


class _Packing(NamedTuple):
    value: Value
    shape: Shape  # in which it is seen
    axis: int  # the one that its copy has innermost

    def new_copy(self) -> Value:
        return Value((*self.shape[: self.axis], *self.shape[self.axis + 1 :], self.shape[self.axis]), self.value.dtype)

    def whole(self) -> View:
        return View(self.value, self.shape, identity(len(self.shape)))

    def in_copy(self, view: View, copy: Value) -> View:
        position, axis = view.position, self.axis
        return View(copy, copy.shape, (*position[:axis], *position[axis + 1 :], position[axis]))


def transpose_operands(tasks: list[Task]) -> list[Task]:
    """A value is copied if that serves some task well, and then the copy serves every task that it suits."""
    crosswise = {task: _crosswise(task) for task in tasks if task.kind in _NESTS and not _only_copies(task)}
    wanted = {packing for views in crosswise.values() for packing, is_worth_it in views.values() if is_worth_it}
    copies: dict[_Packing, Value] = {}
    result = []
    for task in tasks:
        packings = {view: packing for view, (packing, _) in crosswise.get(task, {}).items() if packing in wanted}
        for number, view in enumerate(task.reads):
            if packing := packings.get(view):
                if packing not in copies:
                    copies[packing] = packing.new_copy()
                    result.append(_copy(packing.whole(), packing.in_copy(packing.whole(), copies[packing])))
                task.reads[number] = packing.in_copy(view, copies[packing])
        result.append(task)
        for number, view in enumerate(task.writes):
            if (packing := packings.get(view)) and task.kind is not Kind.PART:
                copies[packing] = copy = packing.new_copy()
                copy.writer, task.writes[number] = task, packing.in_copy(view, copy)
                result.append(_copy(packing.in_copy(packing.whole(), copy), packing.whole(), task.origins))
    return result


def is_transposition(task: Task) -> bool:
    """Such a task is best left out of any other's kernel."""
    return _only_copies(task) and any(is_worth_it for _, is_worth_it in _crosswise(task).values())


def planar_values(tasks: Iterable[Task]) -> set[Value]:
    """The complex values to store as a real and an imaginary plane: the long ones that only plain kernels touch."""
    planar, interleaved = set(), set()
    for task in tasks:
        for view in task.reads + task.writes:
            if (value := view.value).dtype.kind == "c":
                is_free = task.kind in _NESTS and not (view.is_picked or value.row_major) and is_long(value.shape)
                (planar if is_free else interleaved).add(value)
    return planar - interleaved


def _crosswise(task: Task) -> dict[View, tuple[_Packing, bool]]:
    """The views whose long rows lie across the task's vectors, and whether the task alone would repay each copy."""
    long_loops = [loop for loop, length in enumerate(task.space) if length > SHORT]
    if not long_loops or len(task.space) + (task.kind is Kind.MATRICES) == 1:
        return {}
    views = [view for view in task.reads + task.writes if view.position and not view.is_picked]

    def across(loop: int) -> list[View]:
        return [view for view in views if _innermost(view).loop != loop and loop not in task.reduced_loops(view)]

    vector = min(long_loops, key=lambda loop: (len(across(loop)), task.writes[0] in across(loop)))
    largest_along = max([view.value.size for view in views if _innermost(view).loop == vector], default=0)
    found = {}
    for view in across(vector):
        value, shape, position = view
        axis = [along.loop for along in position].index(vector)
        if value.dtype.itemsize < 4 or math.prod(shape[axis + 1 :]) * value.dtype.itemsize < _MIN_ROW_BYTES:
            continue
        uses_most = 2 * min(largest_along, math.prod(task.space)) >= value.size and _innermost(view).loop is not None
        found[view] = _Packing(value, shape, axis), uses_most or task.kind is Kind.MATRICES
    return found


def _innermost(view: View) -> Along:
    """Its position on the axis along which its value is contiguous."""
    long = [along for along, length in zip(view.position, view.shape, strict=True) if length > SHORT]
    return long[-1] if long and not view.value.row_major else view.position[-1]


def _only_copies(task: Task) -> bool:
    is_plain = task.body is not None and len(task.reads) == 1 and not task.combine and task.kind is not Kind.MATRICES
    return is_plain and task.body is not None and all(each.name == "load" for each in task.body.instructions)


def _copy(source: View, target: View, origins: tuple[int, ...] = ()) -> Task:
    space = source.shape if source.position == identity(len(source.shape)) else target.shape
    target.value.writer = task = Task(Kind.ELEMENTWISE, None, space, [source], [target], origins=origins)
    write_body(task, ())
    return task
