"""The three RPCs: messages in, jobs to the engine, messages out. No op is named here.

Handlers take and give bytes. That lets chunks skip protobuf, and makes a message that cannot be parsed
an INVALID_ARGUMENT where gRPC would say INTERNAL.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from gradwire_proto import __version__, calls, chunks, codec
from gradwire_proto.calls import Received
from gradwire_proto.dtypes import Array, DType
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
_Outcome = list[Array] | GradwireError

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
        request, response = await _parse(pb.ComputeRequest, data, context), pb.ComputeResponse()
        accepted: list[Received] = []
        waiting: list[pb.Result] = []
        room = MAX_MESSAGE_BYTES
        for message in request.calls:
            result = response.results.add()
            try:
                call = self._accept_inline(message, room)
            except GradwireError as error:
                codec.write_error(result, error)
            else:
                room -= call.plan.result_bytes
                accepted.append(call)
                waiting.append(result)
        for call, result, outcome in zip(accepted, waiting, await self._run(accepted), strict=True):
            _write_result(result, call, outcome, chunked=False)
        return response.SerializeToString()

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
        response = pb.ComputeLargeResponse()
        try:
            call = calls.read_call(header.call)
            unread = sum(call.plan.specs[name].nbytes for name in call.chunked if name not in call.plan.read)
            async with self._admission.reserve(self._admission.check(call.plan, unread)):
                await context.write(_GRANT)
                await _receive_chunks(call, context)
                (outcome,) = await self._run([call])
                _write_result(response.result, call, outcome, chunked=True)
                await context.write(response.SerializeToString())
                for chunk in chunks.split(outcome if isinstance(outcome, list) else []):
                    await context.write(chunk)
        except GradwireError as error:
            codec.write_error(response.result, error)
            await context.write(response.SerializeToString())

    async def _run(self, accepted: list[Received]) -> list[_Outcome]:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        all_done, ended = asyncio.Event(), itertools.count(1)
        total = sum([call.plan.result_bytes > 0 for call in accepted])

        def on_done() -> None:
            # Waking the loop is dear, so only the last job does it.
            if next(ended) == total:
                loop.call_soon_threadsafe(all_done.set)

        jobs = [
            Job(plan, arrays, on_done, now + (timeout or math.inf)) if plan.result_bytes else None
            for plan, arrays, _, timeout in accepted
        ]
        if total:
            self._engine.submit(filter(None, jobs))
            try:
                await all_done.wait()
            except asyncio.CancelledError:
                for job in filter(None, jobs):
                    job.abandon()
                await all_done.wait()  # a running job still holds the memory that was granted for it
                raise
        for call in accepted:
            call.arrays.clear()  # the inputs need not wait for the results to be sent
        return [
            job.error or job.results if job else [np.empty(spec.shape, spec.dtype) for spec in call.plan.results]
            for call, job in zip(accepted, jobs, strict=True)
        ]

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
        call.arrays.update({name: np.empty(plan.specs[name].shape, plan.specs[name].dtype) for name in call.chunked})
    except MemoryError:
        raise TooLargeError(f"{plan.op}: the inputs do not fit in the server's memory") from None
    assembler = chunks.Assembler(call.arrays[name] for name in call.chunked)
    expected = assembler.missing
    while assembler.missing >= 0 and (data := await context.read()) is not grpc.aio.EOF:
        chunk: bytes | memoryview | None = chunks.payload(data)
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


def _write_result(result: pb.Result, call: Received, outcome: _Outcome, *, chunked: bool) -> None:
    if isinstance(outcome, GradwireError):
        codec.write_error(result, outcome)
        return
    for spec, array in zip(call.plan.results, outcome, strict=True):
        tensor = result.tensors.add()
        codec.write_spec(tensor, spec)
        if chunked:
            tensor.chunked = True
        else:
            tensor.data = array.tobytes()


def _op_infos(ops: Mapping[str, tuple[DType, ...]]) -> list[pb.OpInfo]:
    return [pb.OpInfo(name=name, dtypes=[codec.DTYPE_CODES[each] for each in dtypes]) for name, dtypes in ops.items()]
