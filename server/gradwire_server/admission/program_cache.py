"""From a call to its program: out of the cache, or else compiled on another thread, for which clients take turns."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable

from gradwire_graph.graph import watching
from gradwire_graph.guards import Guards
from gradwire_graph.items import items_of
from gradwire_graph.loss import in_program
from gradwire_graph.plans import Plan
from gradwire_graph.wire.held_results import sent_part
from gradwire_graph.wire.reading import Incoming
from gradwire_graph.wire.sources import FetchSource, LossSource, Source
from gradwire_proto.errors import DeadlineExceededError, GradwireError, NotHeldError
from gradwire_server.admission.budget import Budget
from gradwire_server.admission.compiling import LossCompiler, bytes_to_keep
from gradwire_server.admission.limits import Admission, Grant
from gradwire_server.admission.received import Received
from gradwire_server.config import Config
from gradwire_server.engine.compiled import Compiled, LossPlan, compile_gradient, key_of_gradient
from gradwire_server.engine.engine import Engine
from gradwire_server.engine.job import NONE_HELD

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

# None means that compiling needs more memory than it was granted.
_Outcome = Compiled | GradwireError | None


class _OutgrownError(Exception):
    pass


class _Threads:
    """A client has one thread of a kind at a time. So calls that need the same program together compile it once."""

    def __init__(self, max_waiting: int) -> None:
        self._short, self._long = (Budget(_THREADS, 1, max_waiting) for _ in range(2))

    async def take(self, client: str, memory: int) -> Grant:
        threads = self._long if memory > _LONG_PROGRAM_MEMORY else self._short
        await threads.take(client, 1)
        return Grant(threads, client, 1)


class ProgramCache:
    """For use on the event loop only. A call in progress keeps its program, whatever is dropped from here."""

    def __init__(self, config: Config, engine: Engine, admission: Admission) -> None:
        self.cache = engine.programs
        self.compiles = self.hits = 0
        self._engine = engine
        self._admission = admission
        self._losses = LossCompiler(engine.backend, admission, config.max_program_steps)
        # A gradient compiles far sooner than most losses, and a program with guards must not hold up a first call.
        self._for_gradients, self._for_losses, self._for_guards = (_Threads(config.max_waiting) for _ in range(3))

    def find(self, call: Incoming, client: str) -> Received | None:
        """None if the call's program has yet to be compiled."""
        source = call.form.source
        if isinstance(source, FetchSource):
            return _received(call, None)
        if compiled := self._cached(source, client):
            self.hits += 1
            return _received(call, compiled)
        if isinstance(source, LossSource):
            if source.graph is None:
                message = f"{source.op}: the server does not have the graph with this digest"
                raise NotHeldError(message, (source.digest,))
            return None
        if not items_of(source.plan).count:
            return _received(call, None)
        call.check_contents(source.plan)
        self._admission.check_limits(source.plan, 0)
        return None

    async def load(self, call: Incoming, client: str, arrival: float) -> Received:
        """Compiles the call's program within its timeout."""
        source, start = call.form.source, time.monotonic()
        try:
            async with asyncio.timeout(min(arrival + call.timeout - start, 1e9) if call.timeout else None):
                compiled = await self._load(source, client, sum(map(len, call.contents.values())))
        except TimeoutError:
            raise in_program(_too_late(), source.op) from None
        received = _received(call, compiled)
        received.compile_seconds = time.monotonic() - start
        return received

    async def with_guards(self, plan: LossPlan, guards: Guards, grant: Grant) -> Compiled:
        """The same program with these guards, for a request that is under way."""
        if (source := plan.notes.get(guards)) is None:
            source = plan.notes[guards] = plan.source.with_guards(guards)
        return self._cached(source, grant.client) or await self._load(source, grant.client, 0, grant)

    def _cached(self, source: Source, client: str) -> Compiled | None:
        key = source.key if isinstance(source, LossSource) else key_of_gradient(self._engine.backend, source.plan)
        found = self.cache.get(key, client)
        return found if isinstance(found, Compiled) else None

    async def _load(self, source: Source, client: str, inline_bytes: int, under_way: Grant | None = None) -> Compiled:
        """What compiling takes is known only as it goes, so it starts again with more memory if it must.

        If it kept its grant while it waited for more, two programs could wait for each other.
        """
        limit = self._admission.max_call_bytes
        memory = _NODE_BYTES * source.nbytes // _PROGRAM_BYTES_PER_NODE if isinstance(source, LossSource) else 0
        while (outcome := await self._attempt(source, client, min(memory, limit), inline_bytes, under_way)) is None:
            if memory >= limit:
                raise self._admission.past_memory_limit(f"{source.op}: the program takes too many bytes to compile")
            memory = 4 * (memory + _SPARE_BYTES)
        if isinstance(outcome, GradwireError):
            raise outcome
        return outcome

    async def _attempt(
        self, source: Source, client: str, memory: int, inline_bytes: int, under_way: Grant | None
    ) -> _Outcome:
        """Waits for the client's turn and for the memory, and then for a thread to compile the program.

        A request that is under way takes the memory first. The budget can then tell when such requests are stuck, since
        none waits for a thread whose holder is waiting for memory.
        """
        with contextlib.ExitStack() as grants:
            threads = self._for_losses if isinstance(source, LossSource) else self._for_gradients
            if under_way:
                threads = self._for_guards
                grants.callback((await self._admission.extend(under_way, memory, work=0)).give_back)
            grants.callback((await threads.take(client, memory)).give_back)
            if compiled := self._cached(source, client):
                return compiled
            if not under_way:
                grants.callback((await self._admission.take(client, inline_bytes + memory, work=0)).give_back)

            abandoned = threading.Event()
            watch = functools.partial(_check_progress, abandoned, (memory + _SPARE_BYTES) // _NODE_BYTES)
            compiling = _on_thread(functools.partial(self._compile, source, watch))
            # A thread cannot be stopped from outside. It keeps the client's turn and memory until it has ended.
            compiling.add_done_callback(functools.partial(self._keep, client, grants.pop_all()))
        try:
            return await asyncio.shield(compiling)
        finally:
            # A gradient's program is nearly ready by now, and the caller's next attempt should find it.
            if isinstance(source, LossSource):
                abandoned.set()

    def _keep(self, client: str, grants: contextlib.ExitStack, done: asyncio.Future[_Outcome]) -> None:
        with grants:
            if isinstance(compiled := done.result(), Compiled):
                self.compiles += 1
                self.cache.put(compiled.key, compiled, bytes_to_keep(compiled), client)

    def _compile(self, source: Source, watch: Callable[[int], None]) -> _Outcome:
        """On any thread."""
        step_names: list[str] = []
        try:
            with watching(watch):
                if not isinstance(source, LossSource):
                    return compile_gradient(self._engine.backend, source.plan)
                loss = source.check()
                step_names = loss.step_names
                return self._losses.compile(source, loss, lambda: watch(0))
        except _OutgrownError:
            return None
        except Exception as error:
            return in_program(self._engine.failure(source.op, error), source.op, step_names)


def _received(call: Incoming, compiled: Compiled | None) -> Received:
    form, contents, timeout, names = call
    plan: Plan | None = (compiled and compiled.loss) if isinstance(form.source, LossSource) else form.source.plan
    assert plan is not None
    call.check_contents(plan)
    sent = sent_part(plan, form.hold) if form.hold else plan
    return Received(form, plan, compiled, contents, form.chunked, timeout, NONE_HELD, sent, names)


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
