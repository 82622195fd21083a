"""Compiles a call's program, on any thread. Each limit is checked as soon as it can be, so a refusal wastes little."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from gradwire_graph.guards import Guards
from gradwire_graph.loss import PASSES, estimated_cost, plan_program
from gradwire_graph.plans import Plan
from gradwire_graph.programs import second_runs
from gradwire_graph.wire.sources import CheckedLoss, LossSource
from gradwire_proto.errors import TooLargeError
from gradwire_server.admission.limits import Admission
from gradwire_server.backends.base import Backend
from gradwire_server.compiler import compile_loss
from gradwire_server.engine.compiled import Compiled, LossPlan

# What the Python objects of a cached plan take, beyond its program.
_PLAN_BYTES, _INPUT_BYTES, _STEP_BYTES = 4096, 1024, 8
# A program of at most so many steps keeps its graph, at about this much for each, to be compiled again for batches.
_MAX_BATCHED_STEPS, _KEPT_STEP_BYTES = 4096, 1024


@dataclass(frozen=True)
class LossCompiler:
    backend: Backend
    admission: Admission
    max_program_steps: int

    def compile(self, source: LossSource, loss: CheckedLoss, check: Callable[[], None]) -> Compiled:
        """`check` raises if the program is no longer wanted."""
        function, wrt, step_names, rank = loss
        inputs = [node.spec for node in function.inputs]
        results = [*[node.spec for node in function.outputs], *[inputs[index] for index in wrt]]
        cost = estimated_cost(function, wrt)
        self._check_growth(cost.steps)
        outline = plan_program(Plan, source.op, inputs, results, cost.work, rank)
        self.admission.check_limits(outline, 0)

        memory = self.admission.max_call_bytes - outline.input_bytes - outline.result_bytes
        is_strict = source.guards == Guards.STRICT  # and then it fails where others set their flag
        compile_for = functools.partial(
            compile_loss, function, wrt, memory=memory, guards=source.guards, flag=not is_strict
        )
        backend, executable = self.backend.place(cost, compile_for)
        self.admission.check_limits(outline, executable.peak_bytes)
        check()
        fields = {
            "step_names": step_names,
            "function": function if cost.steps <= _MAX_BATCHED_STEPS and not is_strict else None,
            "wrt": wrt,
            "source": source,
            "has_flag": len(executable.outputs) > len(results),
            "second_runs": second_runs(function, wrt) if source.guards == Guards.OFF else (),
        }
        plan = plan_program(LossPlan, source.op, inputs, results, executable.work_with_overhead, rank, **fields)
        return Compiled(source.key, backend.load(executable), plan)

    def _check_growth(self, steps: int) -> None:
        if steps > (limit := PASSES * self.max_program_steps):
            raise TooLargeError(
                f"the program's derivatives would take about {steps:,} steps; the server's limit is "
                f"{limit:,}, {PASSES} times --max-program-steps"
            )


def bytes_to_keep(compiled: Compiled) -> int:
    nbytes = _PLAN_BYTES + compiled.program.nbytes
    if plan := compiled.loss:
        step_bytes = _KEPT_STEP_BYTES if plan.function else _STEP_BYTES
        nbytes += plan.source.nbytes + _INPUT_BYTES * len(plan.specs) + step_bytes * len(plan.step_names)
    return nbytes
