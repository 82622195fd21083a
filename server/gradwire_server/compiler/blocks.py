"""Has each iteration of a product of small matrices compute a block of its result, which stays in a CPU's registers.

For c[i, j] += a[i, k] * b[k, j], a block of 4 × 2 makes 8 terms from 6 loads, and no sum waits for another.
"""

import dataclasses
import itertools

from gradwire_graph.checks import Shape
from gradwire_server.compiler.kernel import Element, Instruction
from gradwire_server.compiler.scalars import Builder
from gradwire_server.compiler.tasks import SHORT, Body, Kind, Task, is_long

# With the loaded values, this many totals fill 16 registers.
_MAX_TOTALS = 10
_MAX_INSTRUCTIONS = 12


def in_blocks(task: Task, strides: list[Shape]) -> tuple[Task, list[Shape]]:
    """Given each view's strides. A view gains two unrolled axes, along the rows and the columns of the block."""
    assert task.body
    if len(task.space) < 3 or task.kind is not Kind.ELEMENTWISE or not (loops := _sides(task, strides)):
        return task, strides
    rows, columns = loops
    most = _MAX_TOTALS // len(task.body.outputs)
    blocks = itertools.product(_divisors(task.space[rows]), _divisors(task.space[columns]))
    height, width = min([(m, n) for m, n in blocks if m * n <= most], key=lambda block: 1 / block[0] + 1 / block[1])
    steps = [{rows: height, columns: width}.get(loop, 1) for loop in range(len(task.space))]
    moves = [(each[rows] != 0, each[columns] != 0) for each in strides]
    space, rank = tuple([length // step for length, step in zip(task.space, steps, strict=True)]), len(steps)
    blocked = [
        (*[stride * step for stride, step in zip(each, steps, strict=False)], each[rows], each[columns], *each[rank:])
        for each in strides
    ]
    return dataclasses.replace(task, space=space, body=_repeated(task, height, width, moves)), blocked


def _sides(task: Task, strides: list[Shape]) -> list[int]:
    """The two short loops of the result, if the task is a sum in which no operand moves along both."""
    assert task.body
    body, reads, writes = task.body, strides[: len(task.reads)], strides[len(task.reads) :]
    if not is_long(task.space) or body.integers or len(body.instructions) > _MAX_INSTRUCTIONS:
        return []
    if not all(output.is_total for output in body.outputs) or len(body.outputs) > _MAX_TOTALS:
        return []
    if any(view.is_picked for view in task.reads):
        return []
    kept = [loop for loop, length in enumerate(task.space) if length <= SHORT and all(each[loop] for each in writes)]
    return kept if len(kept) == 2 and not any(each[kept[0]] and each[kept[1]] for each in reads) else []


def _repeated(task: Task, height: int, width: int, moves: list[tuple[bool, bool]]) -> Body:
    """The body for each element of the block. The builder keeps equal loads once."""
    assert task.body
    builder, outputs = Builder(), []
    for row, column in itertools.product(range(height), range(width)):
        numbers: list[int] = []
        for name, dtype, arguments, attribute in task.body.instructions:
            if isinstance(attribute, Element):
                down, across = moves[attribute.operand]
                attribute = attribute._replace(at=(row if down else 0, column if across else 0, *attribute.at))
            numbers.append(builder.number(Instruction(name, dtype, tuple([numbers[n] for n in arguments]), attribute)))
        for output in task.body.outputs:
            element = output.element._replace(at=(row, column, *output.element.at))
            outputs.append(output._replace(element=element, value=numbers[output.value]))
    return Body(builder.instructions(), tuple(outputs))


def _divisors(length: int) -> list[int]:
    return [divisor for divisor in range(1, length + 1) if length % divisor == 0]
