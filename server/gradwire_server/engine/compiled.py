"""A program that is ready to run, with what the engine must know of the calls that run it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from gradwire_graph.cost import Cost
from gradwire_graph.graph import Function
from gradwire_graph.guards import Guards
from gradwire_graph.items import items_of
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire.sources import LossSource
from gradwire_server.backends.base import MAX_BATCH_BYTES, Backend, Program
from gradwire_server.cache import Cache
from gradwire_server.compiler import compile_items


@dataclass(frozen=True, eq=False, kw_only=True)
class LossPlan(Plan):
    """The plan of a loss, which only compiling it can give."""

    step_names: Sequence[str]  # for errors
    # What it was compiled from, if it is small enough for its calls to be batched.
    function: Function | None
    wrt: tuple[int, ...]
    source: LossSource  # to compile it again with guards
    has_flag: bool  # whether its program has one more output, which says if a derivative is not finite
    second_runs: tuple[Guards, ...]  # to try in turn while that flag is set


class Compiled(NamedTuple):
    key: bytes  # equal for the same program, whichever client asked for it
    program: Program
    loss: LossPlan | None = None  # a gradient's program serves calls of many plans


class Uncompilable:
    """Stands in the cache for a program that could not be compiled, so that it is not tried again and again."""


Programs: TypeAlias = Cache[Hashable, Compiled | Uncompilable]


class Stack(NamedTuple):
    """A call as items, which can be joined with those of other calls or cut into parts. A loss or a fetch is one."""

    items: int
    max_items: int  # in one launch, as far as their bytes go


@once_per_plan
def stack_of(plan: Plan) -> Stack:
    items = items_of(plan).count if plan.op in GRADIENTS else 1
    return Stack(items, max(1, MAX_BATCH_BYTES * items // max(1, plan.input_bytes, plan.result_bytes)))


@once_per_plan
def _cost_of_gradient(plan: Plan) -> Cost:
    return Cost(plan.work, steps=1, steps_run=1)


def key_of_gradient(backend: Backend, plan: Plan) -> bytes:
    """Beside a GPU, the same items have one program for short stacks and another for long ones."""
    return items_of(plan).key + (b"cpu" if backend.leaves_to_cpu(_cost_of_gradient(plan)) else b"gpu")


def compile_gradient(backend: Backend, plan: Plan) -> Compiled:
    chosen, executable = backend.place(_cost_of_gradient(plan), partial(compile_items, items_of(plan).function()))
    return Compiled(key_of_gradient(backend, plan), chosen.load(executable))


def workspace_bytes(plan: Plan, compiled: Compiled | None) -> int:
    """An upper bound on the memory that a call takes while it runs, beyond its inputs and results."""
    if compiled is None:
        return 0
    program, items = compiled.program, min(stack_of(plan))
    status = program.executable.outputs[len(plan.results) :]
    return program.peak_bytes_for(items) + sum([items * spec.nbytes for spec in status])
