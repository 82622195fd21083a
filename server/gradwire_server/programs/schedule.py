"""The instructions that a program's results need, in order, with the point at which each value is freed."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.rules.base import Plan
from gradwire_graph.rules.program import at_step
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import NotDifferentiableError
from gradwire_server.ops.base import Stack
from gradwire_server.programs.graph import Graph, Instruction, Machine, Node

# A device queues work, so unless we wait for it after this many bytes, a cancellation would come too late.
_CATCH_UP_BYTES = 256 << 20


class _Entry(NamedTuple):
    instruction: Instruction
    last_uses: list[Node]


class Schedule:
    def __init__(self, plan: Plan, graph: Graph, inputs: Sequence[Node], results: Sequence[Node]) -> None:
        self.plan: Plan = weakref.proxy(plan)  # the plan keeps its schedule
        self._results = results
        self._entries: list[_Entry] = []
        needed = set(results)
        for instruction in reversed(graph.instructions):
            if not needed.isdisjoint(instruction.results):
                last_uses = {*instruction.arguments, *instruction.results} - needed
                self._entries.append(_Entry(instruction, list(last_uses)))
                needed.difference_update(instruction.results)
                needed.update(instruction.arguments)
        self._entries.reverse()
        graph.instructions.clear()
        self._inputs = {name: node for name, node in zip(plan.specs, inputs, strict=True) if node in needed}
        self._faulting = [entry.instruction for entry in self._entries if entry.instruction.explain]
        self.peak_bytes = self._peak()

    @property
    def inputs(self) -> list[str]:
        """The names of those that are read."""
        return list(self._inputs)

    def run(self, machine: Machine, load: Callable[[str], Stack], check: Callable[[], None]) -> list[Stack]:
        """The results, and then some faults for `explain`, on the device. `check` raises if nobody waits any more."""
        values = {node: load(name) for name, node in self._inputs.items()}
        faults, queued = [], 0
        for instruction, last_uses in self._entries:
            check()
            outputs = instruction.run(machine, *[values[node] for node in instruction.arguments])
            values.update(zip(instruction.results, outputs, strict=False))
            if instruction.explain:
                faults.append(machine.primitives.cast(outputs[-1], np.dtype(np.int32)))
            del outputs
            for node in last_uses:
                del values[node]
            if (queued := queued + instruction.workspace + instruction.results[0].spec.nbytes) > _CATCH_UP_BYTES:
                machine.catch_up()
                queued = 0
        return [values[node] for node in self._results] + faults

    def explain(self, faults: Sequence[Array]) -> None:
        """Raises for the first fault, if there is one."""
        for instruction, codes in zip(self._faulting, faults, strict=True):
            if instruction.explain and (items := np.flatnonzero(codes)).size:
                error = NotDifferentiableError(instruction.explain(int(items[0]), int(codes[items[0]])))
                raise at_step(error, instruction.step, self.plan.params["program"].steps[instruction.step].name)

    def _peak(self) -> int:
        """An upper bound on the memory of the values and workspace. A view counts as a copy."""
        converted = {node for name, node in self._inputs.items() if node.dtype != self.plan.specs[name].dtype}
        free_of_charge = set(self._inputs.values()) - converted  # the call's own inputs are counted with it
        alive = peak = sum(node.spec.nbytes for node in converted)
        for instruction, last_uses in self._entries:
            alive += sum(node.spec.nbytes for node in instruction.results)
            peak = max(peak, alive + instruction.workspace)
            alive -= sum(node.spec.nbytes for node in last_uses if node not in free_of_charge)
        return peak
