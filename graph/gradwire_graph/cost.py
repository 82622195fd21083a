"""What a function will cost, as far as that shows before its transforms are expanded and its steps are fused."""

from typing import NamedTuple

from gradwire_graph.graph import Function
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.indexing import Gather
from gradwire_graph.ops.shape_ops import Move
from gradwire_graph.plans import WORK_PER_BYTE, work_of_flops
from gradwire_graph.subgraph import HigherOrder
from gradwire_proto.dtypes import compute_dtype


class Cost(NamedTuple):
    work: int  # in float32 operations
    steps: int  # once its transforms are expanded
    steps_run: int  # with those of a loop counted for each turn


def cost_of(function: Function) -> Cost:
    arithmetic = moved = 0
    steps = steps_run = len(function.steps)
    for step in function.steps:
        node, op = step[0], step[0].op
        moved += node.spec.nbytes
        if isinstance(op, Elementwise):  # most steps are, and they only move memory
            for each in node.inputs:
                moved += each.spec.nbytes
            continue
        specs = [each.spec for each in node.inputs]
        if flops := op.flops(*specs):
            arithmetic += work_of_flops(flops, compute_dtype(specs[0].dtype))
        if not isinstance(op, Move | Gather):  # these do not read all of their input
            for spec in specs:
                moved += spec.nbytes
        if isinstance(op, HigherOrder):
            for inner in [cost_of(each.function) for each in op.subgraphs().values()]:
                arithmetic += op.runs(*specs) * inner.work
                steps += op.growth * inner.steps
                steps_run += op.growth * op.turns * inner.steps_run
    return Cost(arithmetic + moved * WORK_PER_BYTE, steps, steps_run)
