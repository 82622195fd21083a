"""From the calls in a message to those that the server accepts, and the errors of the others."""

from collections import deque
from dataclasses import dataclass, field

from gradwire_graph import loss
from gradwire_graph.wire import calls, repeats
from gradwire_graph.wire.calls import Received
from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.losses import LossCall
from gradwire_proto import framing
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.limits import Admission
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.admission.tensor_cache import Caller, TensorCache
from gradwire_server.config import Config
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.rpc.intake import WINDOW_BYTES, Arrival, Intake
from gradwire_server.rpc.shared_memory import SharedFiles, placed

_CALL_BYTES = 2048  # for its Python objects
_PROGRAMS = (loss.OP, loss.EVALUATE)


@dataclass(slots=True)
class Calls:
    """The calls of one ComputeRequest, each by its index."""

    nbytes: int  # the memory that the accepted need
    room: int  # what is left of the reply
    shared: memoryview | None  # the memory in which its tensors travel, if not in the messages
    most_work: int = 0  # of any one of the accepted
    accepted: dict[int, Received] = field(default_factory=dict)
    refused: dict[int, GradwireError] = field(default_factory=dict)
    uncompiled: dict[int, LossCall] = field(default_factory=dict)

    def add(self, index: int, call: Received, needed: int) -> None:
        plan = call.plan
        reply_bytes = 0 if call.destinations else plan.result_bytes
        if call.chunked or reply_bytes > self.room:
            raise _not_inline(call, self.room)
        self.accepted[index] = call
        self.room -= reply_bytes
        self.nbytes += needed + plan.result_bytes  # the results are copied, to the reply or their destinations
        if plan.work > self.most_work:
            self.most_work = plan.work


class _Repeats:
    """Walks a message's bytes beside its parsed calls, to find those that differ only in their contents.

    A message of several calls has no other fields, so each field is the next call.
    """

    def __init__(self, data: bytes, count: int) -> None:
        # Repeats keep the bytes alive beside the parsed message, and a large one has no budget for both.
        self._data = data if count > 1 and len(data) <= WINDOW_BYTES else None
        self._end = 0  # of the calls that have been passed or found
        self._found = deque[Received]()

    def next_call(self) -> Received | None:
        """Moves on by one call, and gives it if it is a repeat."""
        if self._found:
            return self._found.popleft()
        if self._data:
            self._end = framing.end_of_field(self._data, self._end)
        return None

    def look_ahead(self, call: Received, message: pb.Call) -> None:
        """Finds the repeats of the call that has just been accepted."""
        if not self._data or self._end == len(self._data):
            return
        if call.plan.op in _PROGRAMS:
            self._found, self._end = repeats.of_program(call, message, self._data, self._end)
        else:
            self._found, self._end = repeats.of_gradient(call.plan, self._data, self._end)


@dataclass(frozen=True)
class Reader:
    config: Config
    intake: Intake
    admission: Admission
    tensors: TensorCache
    programs: ProgramCache
    shared_files: SharedFiles
    metrics: Metrics

    def read_all(self, arrival: Arrival, caller: Caller) -> Calls:
        """Most calls of a message are like the one before them, and those are recognised and not read in full."""
        request = self.intake.parse(pb.ComputeRequest, data := arrival.take())
        batch, ahead = self._empty_batch(request), _Repeats(data, len(request.calls))
        del data
        steps = StepAllowance(self.config.max_program_steps)
        needed = 0  # by the last call that was read in full
        for index, message in enumerate(request.calls):
            try:
                if like := ahead.next_call():
                    batch.add(index, like, needed)
                    self.programs.hits += like.plan.op in _PROGRAMS
                elif isinstance(call := self.read(message, steps, caller.client), LossCall):
                    batch.uncompiled[index] = call
                else:
                    needed = self._accept(batch, index, call, caller)
                    ahead.look_ahead(batch.accepted[index], message)
            except GradwireError as error:
                batch.refused[index] = self._rejected(message.WhichOneof("op"), error)
        return batch

    def read(self, message: pb.Call, steps: StepAllowance, client: str) -> Received | LossCall:
        """A valid call, or else a loss whose program has yet to be compiled."""
        if message.WhichOneof("op") not in _PROGRAMS:
            return calls.read_call(message)
        call = LossCall(message, steps)
        plan = self.programs.find(call, client)
        return call if plan is None else call.received(plan)

    async def compile_all(self, batch: Calls, caller: Caller, arrival: float) -> None:
        for index in list(batch.uncompiled):
            call = batch.uncompiled.pop(index)
            try:
                self._accept(batch, index, await self.programs.load(call, caller.client, arrival), caller)
            except GradwireError as error:
                batch.refused[index] = self._rejected(call.op, error)
        batch.accepted = dict(sorted(batch.accepted.items()))

    def _empty_batch(self, request: pb.ComputeRequest) -> Calls:
        if (count := len(request.calls)) > (limit := self.config.max_calls_per_message):
            raise RefusalError(
                Cause.TOO_LARGE,
                f"the message has {count:,} calls; the server's limit is {limit:,} (--max-calls-per-message)",
            )
        return Calls((count + 1) * _CALL_BYTES, self.config.max_message_bytes, self.shared_files.memory_of(request))

    def _accept(self, batch: Calls, index: int, call: Received, caller: Caller) -> int:
        """Returns the memory that the call needs."""
        needed = self.admission.check(call.plan)
        if batch.shared is not None:
            call = placed(call, batch.shared)
        batch.add(index, call._replace(held=self.tensors.find(call, caller)) if call.keys else call, needed)
        return needed

    def _rejected(self, op: str | None, error: GradwireError) -> GradwireError:
        self.metrics.rejected(op, error)
        return error.with_traceback(None)


def _not_inline(call: Received, room: int) -> GradwireError:
    plan = call.plan
    if call.chunked:
        return InvalidArgumentError(
            f"{plan.op}: {call.chunked[0]} is chunked, which only ComputeLarge allows, or shared_memory"
        )
    return TooLargeError(
        f"{plan.op}: the result, of shape {max(plan.results, key=lambda spec: spec.nbytes).shape}, "
        f"takes {plan.result_bytes:,} bytes, and "
        f"this reply has room for {room:,} (--max-message-bytes); use ComputeLarge"
    )
