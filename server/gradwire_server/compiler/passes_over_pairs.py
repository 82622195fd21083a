"""Fits a group of pairs to a thread's registers. If its totals are too many, it passes over the pairs several times."""

import math
from collections import Counter, defaultdict

from gradwire_server.compiler.kernel import PAIR_COLUMN, PAIR_ROW, Element
from gradwire_server.compiler.registers import MAX_REGISTERS, peak_registers, registers_of
from gradwire_server.compiler.row_groups import Member
from gradwire_server.compiler.tasks import Task, View
from gradwire_server.compiler.unroll import MAX_INSTRUCTIONS, Result, Unroller, unrolled_length, with_body

# The most registers that one pass's totals take for a row, for a column, or for all the pairs. Each register on the
# side that is walked also takes a kilobyte of shared memory.
_MAX_TOTALS = 32


def unrolled_pairs(group: list[Member]) -> Unroller | None:
    """None if the body would be too long."""
    members = [(with_body(member.task), member.long) for member in group]
    if sum(unrolled_length(task, long) for task, long in members) > MAX_INSTRUCTIONS:
        return None
    unroller = Unroller()
    for task, long in members:
        unroller.add(task, long)
    return unroller


def in_passes(results: list[Result]) -> list[list[Result]]:
    """Each pass computes only what its own results need, so computing the pairs again is all that it wastes."""
    passes: defaultdict[int, list[Result]] = defaultdict(list)
    taken: Counter[frozenset[int | None]] = Counter()
    for result in results:
        side = _sides(result.view)
        passes[taken[side] // _MAX_TOTALS].append(result)
        if result.combine and not result.picked:
            taken[side] += math.ceil(result.scalar.dtype.itemsize / 4)
    return list(passes.values())


def fits_registers(task: Task) -> bool:
    """A thread also keeps the operands of its own side throughout, and a second level of the totals on that side."""
    assert task.body
    body, operands = task.body.instructions, Counter[frozenset[int | None]]()
    for instruction in body:
        if isinstance(instruction.attribute, Element):
            operands[_sides(task.reads[instruction.attribute.operand])] += registers_of(instruction)
    kept = max(operands[frozenset([side])] for side in (PAIR_ROW, PAIR_COLUMN)) + _MAX_TOTALS
    return peak_registers(body, task.body.outputs, [each.name != "constant" for each in body]) + kept <= MAX_REGISTERS


def _sides(view: View) -> frozenset[int | None]:
    return frozenset(along.loop for along in view.position) & {PAIR_ROW, PAIR_COLUMN}
