"""From the calls in a message to those that the server accepts, and the errors of the others."""

from dataclasses import dataclass, field

from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.reading import NO_NAMES, Incoming, read_call
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.held_store import HeldStore
from gradwire_server.admission.holdings import Caller
from gradwire_server.admission.limits import Admission
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.admission.received import Received
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.config import Config
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.rpc.intake import Arrival, Intake
from gradwire_server.rpc.shared_memory import SharedFiles, place

_CALL_BYTES = 2048  # for its Python objects


@dataclass(slots=True)
class Calls:
    """The calls of one ComputeRequest, each by its index."""

    nbytes: int  # the memory that the accepted need
    room: int  # what is left of the reply
    shared: memoryview | None  # the memory in which its tensors travel, if not in the messages
    most_work: int = 0  # of any one of the accepted
    last: tuple[Received, int] | None = None  # a call that others may repeat, with the memory that it needs
    accepted: dict[int, Received] = field(default_factory=dict)
    refused: dict[int, GradwireError] = field(default_factory=dict)
    uncompiled: dict[int, Incoming] = field(default_factory=dict)

    def add(self, index: int, call: Received, needed: int) -> None:
        plan = call.sent
        reply_bytes = 0 if call.destinations else plan.result_bytes
        if call.chunked or reply_bytes > self.room:
            raise _not_inline(call, self.room)
        self.accepted[index] = call
        self.room -= reply_bytes
        self.nbytes += needed + plan.result_bytes  # the results are copied, to the reply or their destinations
        if plan.work > self.most_work:
            self.most_work = plan.work


@dataclass(frozen=True)
class Reader:
    config: Config
    intake: Intake
    admission: Admission
    held: HeldStore
    programs: ProgramCache
    shared_files: SharedFiles
    metrics: Metrics

    def read_all(self, arrival: Arrival, caller: Caller) -> Calls:
        request = self.intake.parse(pb.ComputeRequest, arrival.take())
        batch, steps = self._empty_batch(request), StepAllowance(self.config.max_program_steps)
        for index, message in enumerate(request.calls):
            try:
                incoming = read_call(message, steps)
                if incoming.names is not NO_NAMES:
                    self.held.results.check_server(incoming)
                    self.held.results.release(caller, incoming.names.releases)
                if self._accept_repeat(batch, index, incoming):
                    continue
                if call := self.programs.find(incoming, caller.client):
                    self._accept(batch, index, call, caller)
                else:
                    batch.uncompiled[index] = incoming
            except GradwireError as error:
                batch.refused[index] = self._rejected(message.WhichOneof("op"), error)
        return batch

    async def compile_all(self, batch: Calls, caller: Caller, arrival: float) -> None:
        for index in list(batch.uncompiled):
            incoming = batch.uncompiled.pop(index)
            try:
                if not self._accept_repeat(batch, index, incoming):
                    self._accept(batch, index, await self.programs.load(incoming, caller.client, arrival), caller)
            except GradwireError as error:
                batch.refused[index] = self._rejected(incoming.form.source.op, error)
        batch.accepted = dict(sorted(batch.accepted.items()))

    def _empty_batch(self, request: pb.ComputeRequest) -> Calls:
        if (count := len(request.calls)) > (limit := self.config.max_calls_per_message):
            raise RefusalError(
                Cause.TOO_LARGE,
                f"the message has {count:,} calls; the server's limit is {limit:,} (--max-calls-per-message)",
            )
        return Calls((count + 1) * _CALL_BYTES, self.config.max_message_bytes, self.shared_files.memory_of(request))

    def _accept(self, batch: Calls, index: int, call: Received, caller: Caller) -> None:
        needed = self.admission.check(call.plan, call.compiled)
        if batch.shared is not None:
            place(call, batch.shared)
        self.held.find_inputs(call, caller)
        batch.add(index, call, needed)
        # Contents that come with a key must be checked against it in every call, and names are each call's own.
        if len(call.held) == len(call.keys) and batch.shared is None and call.names is NO_NAMES:
            batch.last = call, needed

    def _accept_repeat(self, batch: Calls, index: int, incoming: Incoming) -> bool:
        """Most calls have the form of the one before, and so its program, its held tensors and its needs."""
        if batch.last is None or incoming.form is not batch.last[0].form:
            return False
        model, needed = batch.last
        batch.add(index, model.with_contents_of(incoming), needed)
        self.programs.hits += 1
        return True

    def _rejected(self, op: str | None, error: GradwireError) -> GradwireError:
        self.metrics.rejected(op, error)
        return error.with_traceback(None)


def _not_inline(call: Received, room: int) -> GradwireError:
    plan = call.sent
    if call.chunked:
        return InvalidArgumentError(
            f"{plan.op}: {call.chunked[0]} is chunked, which only ComputeLarge allows, or shared_memory"
        )
    return TooLargeError(
        f"{plan.op}: the result, of shape {max(plan.results, key=lambda spec: spec.nbytes).shape}, "
        f"takes {plan.result_bytes:,} bytes, and "
        f"this reply has room for {room:,} (--max-message-bytes); use ComputeLarge"
    )
