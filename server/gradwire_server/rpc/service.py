"""The RPCs: messages in, jobs to the engine, messages out. No op is named here.

Handlers take and give bytes. That lets chunks skip protobuf, and makes a message that cannot be parsed
an INVALID_ARGUMENT where gRPC would say INTERNAL.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence

import grpc
import numpy as np

from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.reading import NO_NAMES, read_call
from gradwire_proto import chunks
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.held_arrays import check_keys
from gradwire_server.admission.held_store import HeldStore
from gradwire_server.admission.holdings import Caller
from gradwire_server.admission.limits import Admission, Grant
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.admission.received import Received
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.config import Config
from gradwire_server.engine.compiled import LossPlan
from gradwire_server.engine.engine import Engine
from gradwire_server.engine.job import Job
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.monitoring.usage import Usage
from gradwire_server.rpc import replies
from gradwire_server.rpc.holders import Holders, caller_of
from gradwire_server.rpc.intake import Arrival, Context, Intake
from gradwire_server.rpc.interceptor import Interceptor
from gradwire_server.rpc.reader import Reader
from gradwire_server.rpc.second_runs import SecondRuns
from gradwire_server.rpc.shared_memory import SharedFiles

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["GradientService"].full_name

_SMALL_REPLY_BYTES = 64 << 10  # what a connection buffers anyway
_QUIET_SECONDS = 1.0

_Callback = Callable[[Context], None]


class Service:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        admission: Admission,
        held: HeldStore,
        programs: ProgramCache,
        intake: Intake,
        metrics: Metrics,
        usage: Usage,
    ) -> None:
        self._config = config
        self._engine = engine
        self._admission = admission
        self._held = held
        self._programs = programs
        self._intake = intake
        self._metrics = metrics
        self._usage = usage
        self._traffic = _Traffic()
        self.shared_files = SharedFiles(enabled=config.shared_memory)
        self._reader = Reader(config, intake, admission, held, programs, self.shared_files, metrics)
        self._second_runs = SecondRuns(admission, programs, self._run_again)
        self._description = replies.description(
            engine.backend, admission.limits(), self.shared_files.host_key, held.results.server_id
        )

    def handler(self, interceptor: Interceptor) -> grpc.GenericRpcHandler:
        holders = Holders(self._held, self._admission, self._intake)
        methods = {
            "Compute": interceptor.unary(self._compute),
            "ComputeStream": interceptor.streaming(self._compute_stream),
            "ComputeLarge": interceptor.streaming(self._compute_large),
            "Describe": interceptor.unary(self._describe),
            "Release": interceptor.unary(holders.release),
            "Keep": interceptor.unary(holders.keep),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _compute(self, context: Context, client: str) -> bytes:
        arrival = await self._intake.read(context, client)
        self._traffic.note_other_rpc()
        return await self._answer(arrival, caller_of(context, client), context.add_done_callback)

    async def _compute_stream(self, context: Context, client: str) -> None:
        caller = caller_of(context, client)

        async def answer(arrival: Arrival) -> None:
            self._traffic.note_stream(caller)
            when_sent: list[_Callback] = []
            try:
                await self._intake.send(context, [await self._answer(arrival, caller, when_sent.append)])
            finally:
                for callback in when_sent:
                    callback(context)

        await self._intake.answer_each(context, client, answer)

    async def _answer(self, arrival: Arrival, caller: Caller, when_sent: Callable[[_Callback], None]) -> bytes:
        """From a ComputeRequest to its ComputeResponse."""
        client = caller.client
        with arrival:
            try:
                batch = self._reader.read_all(arrival, caller)
            finally:
                self._intake.charge(client, arrival)
            arrival.release_if_small()
            if batch.uncompiled:
                await self._reader.compile_all(batch, caller, arrival.time)
            if (reply_bytes := self._config.max_message_bytes - batch.room) > _SMALL_REPLY_BYTES:
                # gRPC holds a reply until its client reads it, and we cannot take it back. So it has its own budget.
                await self._admission.replies.take(client, reply_bytes)
                when_sent(lambda _: self._admission.replies.give(client, reply_bytes))
            grant = await self._admission.take(client, batch.nbytes, batch.most_work)
        try:
            accepted = list(batch.accepted.values())
            jobs = await self._run(accepted, caller, grant, arrival.time, arrival.time)
            return replies.reply(accepted, jobs, batch.refused)
        finally:
            grant.give_back()

    async def _compute_large(self, context: Context, client: str) -> None:
        caller = caller_of(context, client)
        self._traffic.note_other_rpc()
        with contextlib.ExitStack() as upload:
            with await self._intake.read(context, client) as arrival:
                call: Received | GradwireError
                try:
                    call, needed = await self._accept_streamed(arrival, caller, upload)
                except GradwireError as error:
                    call = error.with_traceback(None)
                else:
                    grant = await self._admission.take(client, needed, call.plan.work, streamed=True)
            if isinstance(call, GradwireError):
                await self._intake.send(context, [replies.streamed_error(call)])
                return
            try:
                messages = await self._run_streamed(call, context, caller, grant, arrival.time, upload)
                await self._intake.send(context, messages)
            finally:
                call.contents.clear()
                grant.give_back()

    async def _accept_streamed(
        self, arrival: Arrival, caller: Caller, upload: contextlib.ExitStack
    ) -> tuple[Received, int]:
        """The call, and the memory that it needs."""
        op, client = None, caller.client
        try:
            try:
                header = self._intake.parse(pb.ComputeLargeRequest, arrival.take())
                if not header.HasField("call"):
                    raise RefusalError(Cause.MALFORMED, "a ComputeLarge stream must start with a call")
                op = header.call.WhichOneof("op")
                incoming = read_call(header.call, StepAllowance(self._config.max_program_steps))
                del header
            finally:
                self._intake.charge(client, arrival)
            arrival.release_if_small()
            self._held.results.check_server(incoming)
            self._held.results.release(caller, incoming.names.releases)
            call = self._programs.find(incoming, client) or await self._programs.load(incoming, client, arrival.time)
            unread = sum(call.plan.specs[name].nbytes for name in set(call.chunked) - set(call.plan.read))
            needed = self._admission.check(call.plan, call.compiled, unread)
            self._held.find_inputs(call, caller)
            await self._held.arrays.start_upload(call, caller, upload)
            return call, needed
        except GradwireError as error:
            self._metrics.rejected(op, error)
            raise

    async def _run_streamed(
        self,
        call: Received,
        context: Context,
        caller: Caller,
        grant: Grant,
        arrival: float,
        upload: contextlib.ExitStack,
    ) -> Iterable[bytes]:
        """Grants the call, receives its chunks and runs it. Returns the messages of its result."""
        known_keys = [key for name, key in call.keys.items() if name in call.held]
        await self._intake.send(context, [replies.grant(known_keys if caller.holder else [])])
        wants_progress = any(key == chunks.PROGRESS_KEY for key, _ in context.invocation_metadata())
        try:
            async with (
                self._intake.repeating(context, replies.RECEIVING) if wants_progress else contextlib.nullcontext()
            ):
                await self._receive_chunks(call, context)
                if len(known_keys) < len(call.keys):
                    await asyncio.to_thread(check_keys, call, caller, call.chunked)
        except GradwireError as error:
            self._metrics.rejected(call.plan.op, error)
            return [replies.streamed_error(error)]
        self._held.arrays.complete(call, caller)
        upload.close()
        (job,) = await self._run([call], caller, grant, arrival, time.monotonic())
        return itertools.chain([replies.streamed_result(call, job)], chunks.split(job.results))

    async def _receive_chunks(self, call: Received, context: Context) -> None:
        plan = call.plan
        try:
            call.contents.update({name: np.empty(plan.specs[name].nbytes, np.uint8).data for name in call.chunked})
        except MemoryError:
            raise TooLargeError(f"{plan.op}: the inputs do not fit in the server's memory") from None
        assembler = chunks.Assembler(call.contents[name] for name in call.chunked)
        expected = assembler.missing
        await self._intake.receive_chunks(context, assembler)
        if missing := assembler.missing:
            raise InvalidArgumentError(
                f"{plan.op}: the chunks hold {'at least ' * (missing < 0)}{expected - missing} bytes; "
                f"expected {expected}, for {' and '.join(call.chunked) or 'no chunked tensor'}"
            )

    async def _run(
        self, accepted: list[Received], caller: Caller, grant: Grant, arrival: float, complete: float
    ) -> list[Job]:
        """A call's timeout counts from its `arrival`, and its time in the queue from when it was `complete`."""
        group = _Group(len(accepted))
        jobs, client, one_done = list[Job](), caller.client, group.one_done
        job, named = None, list[tuple[bytes, Job]]()
        for call in accepted:
            if call.form.keys:
                self._held.arrays.complete(call, caller)
            deadline = arrival + (call.timeout or math.inf)
            job = Job(call.plan, call.compiled, call.contents, one_done, deadline, client, call.held, previous=job)
            job.created, job.destinations = max(complete, arrival + call.compile_seconds), call.destinations
            if call.names is not NO_NAMES and isinstance(call.plan, LossPlan):
                job.keep_state(call.form.hold)
                named.append((call.names.name, job))
            if call.form.profiled and isinstance(call.plan, LossPlan):
                job.profile()
            jobs.append(job)
        self._usage.count(1)
        try:
            await self._submit(jobs, group)
            if any(job.flagged for job in jobs):
                await self._second_runs.follow_up(accepted, jobs, grant)
        finally:
            self._usage.count(-1)
            self._metrics.finished(jobs)
        for call in accepted:
            call.contents.clear()  # the inputs need not wait for the results to be sent
        for name, job in named:
            if job.held_results:
                self._held.results.store(caller, name, job.held_results)
        return jobs

    async def _run_again(self, makers: Sequence[Callable[[Callable[[], None]], Job]]) -> list[Job]:
        group = _Group(len(makers))
        await self._submit(jobs := [make(group.one_done) for make in makers], group)
        return jobs

    async def _submit(self, jobs: list[Job], group: "_Group") -> None:
        """Returns once they have all ended, even if it is cancelled."""
        try:
            if self._engine.submit(jobs, alone=len(jobs) == 1 and self._traffic.is_from_one_caller()):
                await asyncio.sleep(0)  # the other handlers that are ready queue theirs, for the same launch
                self._engine.run_trivial()
            await group.all_done()
        except asyncio.CancelledError:
            for job in jobs:
                job.abandon()
            self._engine.run_trivial()
            await group.all_done()  # a running job still holds the memory that was granted for it
            raise

    async def _describe(self, context: Context, client: str) -> bytes:
        await self._intake.request(pb.DescribeRequest, context, client)
        self._admission.require_serving()  # clients ask this to find out whether a replica is up
        return self._description + pb.DescribeResponse(usage=self._usage.read(client)).SerializeToString()


class _Traffic:
    """Tells whether one process, which waits for each call before it makes the next, has had the server to itself."""

    def __init__(self) -> None:
        self._last: Caller | None = None
        self._busy_until = math.inf

    def note_stream(self, caller: Caller) -> None:
        """For each message of a lasting stream."""
        if caller != self._last:
            self._last, self._busy_until = caller, time.monotonic() + _QUIET_SECONDS

    def note_other_rpc(self) -> None:
        """A client sends many of those at once."""
        self._last, self._busy_until = None, math.inf

    def is_from_one_caller(self) -> bool:
        return time.monotonic() > self._busy_until


class _Group:
    """Counts jobs as they end, on any thread. Waking the event loop costs about 100 µs, so only the last does."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._ended = itertools.count(1)
        self._done = jobs == 0
        self._wake: Callable[[], object] | None = None

    def one_done(self) -> None:
        if next(self._ended) == self._jobs:
            self._done = True
            if self._wake:
                self._wake()

    async def all_done(self) -> None:
        if not self._done:
            event = asyncio.Event()
            self._wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)
            if not self._done:  # the last job may have ended just before `_wake` was set
                await event.wait()
