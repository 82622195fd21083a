"""From the call of a loss to its loaded program: out of the cache, or else checked and compiled on another thread."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable

from gradwire_graph.graph import watching
from gradwire_graph.guards import Guards
from gradwire_graph.loss import PASSES, estimated_cost, in_program, plan_program
from gradwire_graph.plans import Plan
from gradwire_graph.programs import second_runs
from gradwire_graph.wire.calls import Received
from gradwire_graph.wire.losses import LossCall
from gradwire_proto.errors import DeadlineExceededError, GradwireError, NotHeldError, TooLargeError
from gradwire_server.admission.budget import Budget
from gradwire_server.admission.client_cache import ClientCache
from gradwire_server.admission.limits import Admission, Grant
from gradwire_server.compiler import compile_loss
from gradwire_server.config import Config
from gradwire_server.engine.engine import Engine
from gradwire_server.engine.job import LoadedPlan

# Compiling is mostly Python, so more threads than this would only take turns at the GIL.
_THREADS = 2
# Programs that take more memory than this to compile have threads of their own, so a short one never waits behind them.
_LONG_PROGRAM_MEMORY = 32 << 20
# The memory that compiling takes, for each node of the largest graph that it builds.
_NODE_BYTES = 4 << 10
# With its derivative, a typical step of 16 bytes becomes four nodes. A determinant can become a hundred.
_PROGRAM_BYTES_PER_NODE = 4
# Each thread may take this much beyond its grant, so a short program compiles under any budget.
_SPARE_BYTES = 16 << 20
# What the Python objects of a cached plan take, beyond its program.
_PLAN_BYTES, _INPUT_BYTES, _STEP_BYTES = 4096, 1024, 8
# A program of at most so many steps keeps its graph, at about this much for each, to be compiled again for batches.
_MAX_BATCHED_STEPS, _KEPT_STEP_BYTES = 4096, 1024

# None means that compiling needs more memory than it was granted.
_Outcome = LoadedPlan | GradwireError | None


class _OutgrownError(Exception):
    pass


class _Threads:
    """A client has one thread of a kind at a time. So calls that bring the same graph together compile it once."""

    def __init__(self, max_waiting: int) -> None:
        self._short, self._long = (Budget(_THREADS, 1, max_waiting) for _ in range(2))

    async def take(self, client: str, memory: int) -> Grant:
        threads = self._long if memory > _LONG_PROGRAM_MEMORY else self._short
        await threads.take(client, 1)
        return Grant(threads, client, 1)


class ProgramCache:
    """For use on the event loop only. A call in progress keeps its program, whatever is dropped from here."""

    def __init__(self, config: Config, engine: Engine, admission: Admission) -> None:
        self.cache = ClientCache[LoadedPlan](config.program_cache_bytes, config.hold_seconds)
        self.compiles = self.hits = 0
        self._engine = engine
        self._admission = admission
        self._max_steps = PASSES * config.max_program_steps
        # Programs with guards have threads of their own, so that they never hold up a first call.
        self._threads, self._threads_for_guards = _Threads(config.max_waiting), _Threads(config.max_waiting)

    def find(self, call: LossCall, client: str) -> LoadedPlan | None:
        """None if the call's program has yet to be compiled."""
        plan = self.cache.get(client, call.key)
        if plan is None and not call.has_program:
            raise NotHeldError(f"{call.op}: the server does not have the graph with this digest", (call.digest,))
        self.hits += plan is not None
        return plan

    async def load(self, call: LossCall, client: str, arrival: float) -> Received:
        """Compiles the call's program within its timeout."""
        start = time.monotonic()
        try:
            async with asyncio.timeout(min(arrival + call.timeout - start, 1e9) if call.timeout else None):
                plan = await self._load(call, client)
        except TimeoutError:
            raise in_program(_too_late(), call.op) from None
        return call.received(plan)._replace(compile_seconds=time.monotonic() - start)

    async def with_guards(self, plan: LoadedPlan, guards: Guards, grant: Grant) -> LoadedPlan:
        """The same program with these guards, for a request that is under way."""
        if (call := plan.notes.get(guards)) is None:
            call = plan.notes[guards] = plan.source.with_guards(guards)
        return self.cache.get(grant.client, call.key) or await self._load(call, grant.client, grant)

    async def _load(self, call: LossCall, client: str, under_way: Grant | None = None) -> LoadedPlan:
        """What compiling takes is known only as it goes, so it starts again with more memory if it must.

        If it kept its grant while it waited for more, two programs could wait for each other.
        """
        limit = self._admission.max_call_bytes
        memory = _NODE_BYTES * call.program_bytes // _PROGRAM_BYTES_PER_NODE
        while (outcome := await self._attempt(call, client, min(memory, limit), under_way)) is None:
            if memory >= limit:
                raise self._admission.past_memory_limit(f"{call.op}: the program takes too many bytes to compile")
            memory = 4 * (memory + _SPARE_BYTES)
        if isinstance(outcome, GradwireError):
            raise outcome
        return outcome

    async def _attempt(self, call: LossCall, client: str, memory: int, under_way: Grant | None) -> _Outcome:
        """Waits for the client's turn and for the memory, and then for a thread to compile the program.

        A request that is under way takes the memory first. The budget can then tell when such requests are stuck, since
        none waits for a thread whose holder is waiting for memory.
        """
        with contextlib.ExitStack() as grants:
            if under_way:
                grants.callback((await self._admission.extend(under_way, memory, work=0)).give_back)
            threads = self._threads_for_guards if under_way else self._threads
            grants.callback((await threads.take(client, memory)).give_back)
            if plan := self.cache.get(client, call.key):
                return plan
            if not under_way:
                grants.callback((await self._admission.take(client, call.inline_bytes + memory, work=0)).give_back)

            abandoned = threading.Event()
            watch = functools.partial(_check_progress, abandoned, (memory + _SPARE_BYTES) // _NODE_BYTES)
            compiling = _on_thread(functools.partial(self._compile, call, watch))
            # A thread cannot be stopped from outside. It keeps the client's turn and memory until it has ended.
            compiling.add_done_callback(functools.partial(self._keep, client, call.key, grants.pop_all()))
        try:
            return await asyncio.shield(compiling)
        finally:
            abandoned.set()

    def _keep(self, client: str, key: bytes, grants: contextlib.ExitStack, done: asyncio.Future[_Outcome]) -> None:
        with grants:
            if isinstance(plan := done.result(), LoadedPlan):
                self.compiles += 1
                step_bytes = _KEPT_STEP_BYTES if plan.function else _STEP_BYTES
                objects = _PLAN_BYTES + _INPUT_BYTES * len(plan.specs) + step_bytes * len(plan.step_names)
                self.cache.put(client, key, plan, plan.program.nbytes + plan.source.program_bytes + objects)

    def _compile(self, call: LossCall, watch: Callable[[int], None]) -> _Outcome:
        """On any thread. Each limit is checked as soon as it can be, so that a refusal wastes little."""
        step_names: list[str] = []
        try:
            with watching(watch):
                function, wrt, step_names, rank = call.check()
                inputs = [node.spec for node in function.inputs]
                results = [*[node.spec for node in function.outputs], *[inputs[index] for index in wrt]]
                cost = estimated_cost(function, wrt)
                self._check_growth(cost.steps)
                outline = plan_program(Plan, call.op, inputs, results, cost.work, rank)
                self._admission.check_limits(outline, 0)
                memory = self._admission.max_call_bytes - outline.input_bytes - outline.result_bytes
                is_strict = call.guards == Guards.STRICT  # and then it fails where others set their flag
                compile_for = functools.partial(
                    compile_loss, function, wrt, memory=memory, guards=call.guards, flag=not is_strict
                )
                backend, executable = self._engine.backend.place(cost, compile_for)
            self._admission.check_limits(outline, executable.peak_bytes)
            watch(0)
            kept = function if cost.steps <= _MAX_BATCHED_STEPS and not is_strict else None
            fields = {
                "program": backend.load(executable),
                "step_names": step_names,
                "key": call.key,
                "function": kept,
                "wrt": wrt,
                "source": call.with_guards(call.guards),
                "has_flag": len(executable.outputs) > len(results),
                "second_runs": second_runs(function, wrt) if call.guards == Guards.OFF else (),
            }
            return plan_program(LoadedPlan, call.op, inputs, results, executable.work_with_overhead, rank, **fields)
        except _OutgrownError:
            return None
        except Exception as error:
            return in_program(self._engine.failure(call.op, error), call.op, step_names)

    def _check_growth(self, steps: int) -> None:
        if steps > self._max_steps:
            raise TooLargeError(
                f"the program's derivatives would take about {steps:,} steps; the server's limit is "
                f"{self._max_steps:,}, {PASSES} times --max-program-steps"
            )


def _check_progress(abandoned: threading.Event, max_nodes: int, nodes: int) -> None:
    if abandoned.is_set():
        raise _too_late()
    if nodes > max_nodes:
        raise _OutgrownError


def _on_thread(work: Callable[[], _Outcome]) -> asyncio.Future[_Outcome]:
    """An executor's threads would keep the process from ending until a long compilation had."""
    future: concurrent.futures.Future[_Outcome] = concurrent.futures.Future()
    threading.Thread(target=lambda: future.set_result(work()), name="compiler", daemon=True).start()
    return asyncio.wrap_future(future)


def _too_late() -> DeadlineExceededError:
    return DeadlineExceededError("the call's time ran out before its program was compiled")
