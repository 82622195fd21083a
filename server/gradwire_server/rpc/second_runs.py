"""What happens when a program's flag says that a derivative is not finite.

A program first runs without guards, which is fastest. If its flag is set it runs again with them, and that mends all
that came only of 0·inf. If the flag is still set, a strict run finds the step to tell the caller of. So what a call
returns depends on its inputs alone, and never on the calls that came before it.

A tie under a higher derivative sets the flag too, so a program that looks for ties first tries taking their sides.
"""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradwire_graph.guards import Guards
from gradwire_graph.wire.reading import NO_NAMES
from gradwire_proto.errors import DeadlineExceededError, GradwireError, NotDifferentiableError, TooLargeError
from gradwire_server.admission.limits import Admission, Grant
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.admission.received import Received
from gradwire_server.engine.compiled import Compiled, LossPlan, workspace_bytes
from gradwire_server.engine.job import Job, Notice

# Runs the jobs that it is given a way to make. Each must be made with the callback that it passes.
RunJobs = Callable[[Sequence[Callable[[Callable[[], None]], Job]]], Awaitable[list[Job]]]


class _Flagged(NamedTuple):
    call: Received  # which still has its inputs
    job: Job  # its first run, whose outcome is what the caller gets


@dataclass(frozen=True)
class SecondRuns:
    """For use on the event loop only."""

    admission: Admission
    programs: ProgramCache
    run_jobs: RunJobs

    async def follow_up(self, calls: Sequence[Received], jobs: Sequence[Job], grant: Grant) -> None:
        """Gives each flagged job its final outcome. The calls of one program go together, to share a launch."""
        by_plan: dict[LossPlan, list[_Flagged]] = {}
        for call, job in zip(calls, jobs, strict=True):
            if job.flagged and isinstance(job.plan, LossPlan):
                by_plan.setdefault(job.plan, []).append(_Flagged(call, job))
        for plan, group in by_plan.items():
            for guards in plan.second_runs:
                group = group and await self._guard(plan, guards, group, grant)
            if group:
                await self._find_causes(plan, group, grant)

    async def _guard(self, plan: LossPlan, guards: Guards, group: list[_Flagged], grant: Grant) -> list[_Flagged]:
        """Returns those that are still flagged."""
        try:
            runs = await self._run_again(plan, guards, group, grant)
        except TooLargeError as error:
            fault = "is not finite, or is wrong at a tie" if guards == Guards.SIDES else "is not finite"
            limit = str(error).removeprefix(f"{plan.op}: ")
            notice = Notice(f"{plan.op}: a derivative {fault}, and the program is too large to guard: {limit}")
            for _, job in group:
                job.notice = notice
            return []
        except GradwireError as error:
            for _, job in group:
                job.results, job.held_results, job.error = [], {}, error.with_traceback(None)
            return []
        for (_, job), run in zip(group, runs, strict=True):
            job.take_outcome(run)
        return [each for each in group if each.job.flagged]

    async def _find_causes(self, plan: LossPlan, group: list[_Flagged], grant: Grant) -> None:
        try:
            errors = [run.error for run in await self._run_again(plan, Guards.STRICT, group, grant)]
        except GradwireError as error:
            errors = [error.with_traceback(None)] * len(group)
        for (_, job), cause in zip(group, errors, strict=True):
            job.ended = time.monotonic()
            if isinstance(cause, NotDifferentiableError):
                job.notice = Notice(str(cause), cause._step)
            elif cause:
                job.notice = Notice(f"{plan.op}: a derivative is not finite, and looking for the cause failed: {cause}")

    async def _run_again(self, first: LossPlan, guards: Guards, group: list[_Flagged], grant: Grant) -> list[Job]:
        """The request's grant already has the inputs, and the results and workspace of the first runs."""
        deadline, is_final = max(job.deadline for _, job in group), guards != Guards.STRICT
        try:
            async with asyncio.timeout(None if deadline == math.inf else min(deadline - time.monotonic(), 1e9)):
                compiled = await self.programs.with_guards(first, guards, grant)
                plan = compiled.loss
                assert plan is not None
                self.admission.check(plan, compiled)
                growth = workspace_bytes(plan, compiled) - workspace_bytes(first, group[0].job.compiled)
                growth += 0 if is_final else plan.result_bytes
                more = await self.admission.extend(grant, len(group) * max(0, growth), plan.work)
        except TimeoutError:
            raise DeadlineExceededError(
                f"{first.op}: the call's time ran out before it could run with guards"
            ) from None
        try:
            for _, job in group if is_final else ():
                job.results, job.held_results = [], {}  # the new ones take their memory
            return await self.run_jobs([functools.partial(_again, each, plan, compiled, is_final) for each in group])
        finally:
            more.give_back()


def _again(flagged: _Flagged, plan: LossPlan, compiled: Compiled, is_final: bool, on_done: Callable[[], None]) -> Job:
    """Only a run whose results are the final ones may write them where the caller will look."""
    call, first = flagged
    job = Job(plan, compiled, call.contents, on_done, first.deadline, first.client, first.held)
    if call.names is not NO_NAMES:
        job.keep_state(first.hold)
    if is_final:
        job.destinations = first.destinations
        if call.form.profiled:
            job.profile()
    return job
