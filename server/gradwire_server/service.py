"""The three RPCs: messages in, jobs to the engine, messages out. No op is named here.

Handlers take and give bytes. That lets chunks skip protobuf, and makes a message that cannot be parsed
an INVALID_ARGUMENT where gRPC would say INTERNAL.
"""

import asyncio
import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from gradwire_proto import __version__, calls, chunks, codec, framing
from gradwire_proto.calls import Received
from gradwire_proto.dtypes import Contents, DType
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.rules import RULES
from gradwire_proto.rules.base import MAX_RANK
from gradwire_proto.rules.reductions import KINDS
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission import Admission
from gradwire_server.config import MAX_MESSAGE_BYTES, Config
from gradwire_server.engine import Engine
from gradwire_server.job import Job

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["GradientService"].full_name

_Context = Any  # grpc.aio.ServicerContext, on bytes
_Request = TypeVar("_Request", bound=Message)

_RESULTS = pb.ComputeResponse.RESULTS_FIELD_NUMBER
_GRANT = pb.ComputeLargeResponse(grant=pb.Grant()).SerializeToString()


class Service:
    def __init__(self, config: Config, engine: Engine) -> None:
        self._engine = engine
        self._admission = Admission(config)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {
            "Compute": grpc.unary_unary_rpc_method_handler(self._compute),
            "ComputeLarge": grpc.stream_stream_rpc_method_handler(self._compute_large),
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _compute(self, data: bytes, context: _Context) -> bytes:
        accepted: list[Received] = []
        refused: dict[int, GradwireError] = {}
        room = MAX_MESSAGE_BYTES
        for index, message in enumerate((await _parse(pb.ComputeRequest, data, context)).calls):
            try:
                accepted.append(call := self._accept_inline(message, room))
                room -= call.plan.result_bytes
            except GradwireError as error:
                refused[index] = error.with_traceback(None)

        pieces: list[Contents] = []
        finished = zip(accepted, await self._run(accepted), strict=True)
        for index in range(len(accepted) + len(refused)):
            if index in refused:
                pieces.append(framing.embed(_RESULTS, pb.Result(error=codec.write_error(refused[index]))))
                continue
            call, job = next(finished)
            if job.error or call.timed or len(job.results) > 1:
                pieces.append(framing.embed(_RESULTS, _result(call, job, chunked=False)))
            else:
                pieces += framing.result_header(call.plan), job.results[0]
        return b"".join(pieces)

    def _accept_inline(self, message: pb.Call, room: int) -> Received:
        call = calls.read_call(message)
        plan = call.plan
        if call.chunked:
            raise InvalidArgumentError(f"{plan.op}: {call.chunked[0]} is chunked, which only ComputeLarge allows")
        self._admission.check(plan)
        if plan.result_bytes > room:
            raise TooLargeError(
                f"{plan.op}: the result, of shape {plan.results[0].shape}, takes {plan.result_bytes:,} bytes, and "
                f"this reply has room for {room:,} (max_message_bytes); use ComputeLarge"
            )
        return call

    async def _compute_large(self, _: object, context: _Context) -> None:
        first = await context.read()
        header = None if first is grpc.aio.EOF else await _parse(pb.ComputeLargeRequest, first, context)
        if header is None or not header.HasField("call"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a ComputeLarge stream must start with a call")
            return
        try:
            call = calls.read_call(header.call)
            unread = sum(call.plan.specs[name].nbytes for name in call.chunked if name not in call.plan.read)
            async with self._admission.reserve(self._admission.check(call.plan, unread)):
                await context.write(_GRANT)
                await _receive_chunks(call, context)
                (job,) = await self._run([call])
                await context.write(
                    pb.ComputeLargeResponse(result=_result(call, job, chunked=True)).SerializeToString()
                )
                for chunk in chunks.split(job.results):
                    await context.write(chunk)
        except GradwireError as error:
            refusal = pb.Result(error=codec.write_error(error))
            await context.write(pb.ComputeLargeResponse(result=refusal).SerializeToString())

    async def _run(self, accepted: list[Received]) -> list[Job]:
        group, now = _Group(len(accepted)), time.monotonic()
        jobs = [Job(call.plan, call.contents, group.one_done, now + (call.timeout or math.inf)) for call in accepted]
        try:
            if self._engine.submit(jobs):
                await asyncio.sleep(0)  # the other handlers that are ready queue theirs, for the same launch
                self._engine.run_trivial()
            await group.all_done()
        except asyncio.CancelledError:
            for job in jobs:
                job.abandon()
            self._engine.run_trivial()
            await group.all_done()  # a running job still holds the memory that was granted for it
            raise
        for call in accepted:
            call.contents.clear()  # the inputs need not wait for the results to be sent
        return jobs

    async def _describe(self, data: bytes, context: _Context) -> bytes:
        await _parse(pb.DescribeRequest, data, context)
        return pb.DescribeResponse(
            version=__version__,
            device=self._engine.backend.device,
            device_name=self._engine.backend.name,
            ops=_op_infos({name: rule.dtypes for name, rule in RULES.items()}),
            reductions=_op_infos(KINDS),
            limits=pb.Limits(
                max_rank=MAX_RANK,
                max_message_bytes=MAX_MESSAGE_BYTES,
                max_call_bytes=self._admission.max_call_bytes,
                max_queued_bytes=self._admission.max_queued_bytes,
            ),
        ).SerializeToString()


class _Group:
    """Counts jobs as they end, on any thread. Waking the loop is dear, so only the last does, and only if need be."""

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


async def _parse(kind: type[_Request], data: bytes, context: _Context) -> _Request:
    name, request = kind.DESCRIPTOR.name, kind()
    try:
        request.ParseFromString(data)
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the message is not a valid {name}")
    if (number := calls.unknown_field(request)) is not None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{name} has an unknown field, number {number}")
    return request


async def _receive_chunks(call: Received, context: _Context) -> None:
    plan = call.plan
    try:
        gaps = {name: np.empty(plan.specs[name].nbytes, np.uint8).data for name in call.chunked}
    except MemoryError:
        raise TooLargeError(f"{plan.op}: the inputs do not fit in the server's memory") from None
    call.contents.update(gaps)
    assembler = chunks.Assembler(gaps.values())
    expected = assembler.missing
    while assembler.missing >= 0 and (data := await context.read()) is not grpc.aio.EOF:
        chunk: Contents | None = chunks.payload(data)
        if chunk is None:
            message = await _parse(pb.ComputeLargeRequest, data, context)
            if not message.HasField("chunk"):
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "only chunks may follow a ComputeLarge call")
            chunk = message.chunk
        assembler.add(chunk)
    if assembler.missing:
        raise InvalidArgumentError(
            f"{plan.op}: the chunks hold {'at least ' * (assembler.missing < 0)}{expected - assembler.missing} bytes; "
            f"expected {expected}, for {' and '.join(call.chunked) or 'no chunked tensor'}"
        )


def _result(call: Received, job: Job, *, chunked: bool) -> pb.Result:
    if job.error:
        return pb.Result(error=codec.write_error(job.error))
    result = pb.Result(tensors=map(codec.write_spec, call.plan.results))
    for tensor, contents in zip(result.tensors, job.results, strict=True):
        if chunked:
            tensor.chunked = True
        else:
            tensor.data = bytes(contents)
    if call.timed and job.batch_calls:
        result.timing.queue_seconds = job.started - job.created
        result.timing.compute_seconds = job.ended - job.started
        result.timing.batch_calls = job.batch_calls
    return result


def _op_infos(ops: Mapping[str, tuple[DType, ...]]) -> list[pb.OpInfo]:
    return [pb.OpInfo(name=name, dtypes=[codec.DTYPE_CODES[each] for each in dtypes]) for name, dtypes in ops.items()]
