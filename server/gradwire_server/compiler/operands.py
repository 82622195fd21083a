"""The operands of an unrolled task's kernel. The task has a view for each element, and those of one array share one."""

from collections.abc import Container
from typing import NamedTuple

from gradwire_server.compiler.kernel import LANE, Element, Form
from gradwire_server.compiler.tasks import PICKED, Body, Task, View


class Operands(NamedTuple):
    """An operand's unrolled axes are the one that is picked, if any, and then those that no long loop walks."""

    reads: list[View]
    writes: list[View]
    body: Body


def shared_operands(task: Task) -> Operands:
    assert task.body
    reads, writes = _Arrays(task, task.reads), _Arrays(task, task.writes)
    instructions = [
        each._replace(attribute=reads.element(each.attribute)) if isinstance(each.attribute, Element) else each
        for each in task.body.instructions
    ]
    outputs = [output._replace(element=writes.element(output.element)) for output in task.body.outputs]
    body = task.body._replace(instructions=tuple(instructions), outputs=tuple(outputs))
    return Operands(list(reads.numbers), list(writes.numbers), body)


def long_loops(task: Task) -> Container[int | None]:
    return {PICKED, *range(LANE if task.form is Form.ROWS else len(task.space))}


class _Arrays:
    def __init__(self, task: Task, views: list[View]) -> None:
        self.numbers: dict[View, int] = {}
        self._views, self._long = views, long_loops(task)

    def element(self, element: Element) -> Element:
        view = self._views[element.operand]
        at = [along.start for along in view.position if along.loop not in self._long]
        corner = [along if along.loop in self._long else along._replace(start=0) for along in view.position]
        number = self.numbers.setdefault(view._replace(position=tuple(corner)), len(self.numbers))
        return Element(number, (*[0] * view.is_picked, *at, *element.at), element.lanes)
