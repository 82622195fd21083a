"""One attempt at carrying calls to a replica: packed in a message, alone in one, in shared memory or in chunks."""

import copy
import queue
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from gradwire._calls.future import CallFuture, Outcome
from gradwire._calls.request import Request, Results, check_result, new_array, one_or_tuple, read_arrays
from gradwire._held.blocks import blocks_of
from gradwire._transport.failures import is_server_lost
from gradwire._transport.link import Link
from gradwire._transport.replica import Replica
from gradwire._transport.shared_memory import Buffer
from gradwire._transport.stream import PackStream, Stream
from gradwire_graph.plans import Plan
from gradwire_graph.wire.calls import result_header, result_headers, shared_reply
from gradwire_proto import chunks, framing
from gradwire_proto.dtypes import Array, contents_of
from gradwire_proto.errors import GradwireError, InternalError
from gradwire_proto.v1 import service_pb2 as pb

# Gives one outcome for each call, or raises grpc.RpcError. The last argument is the RPC's timeout.
Attempt = Callable[[Link, Replica, Sequence[CallFuture], float], list[Outcome]]
Answer = tuple[list[Array], pb.Notice | None]

# Inputs or results larger than this go in chunks. Shared memory pays sooner.
MAX_INLINE_BYTES, _MAX_INLINE_ON_THIS_HOST = 2 << 20, 256 << 10

# So many calls in a pack are a sign that more packs will follow, and a stream only pays then.
_BUSY_PACK_CALLS = 16
# A stream to a server that hangs keeps its sender for up to two seconds too long, which is little beside this.
_MIN_STREAM_TIMEOUT = 20.0
_STREAM_PAUSE, _SHARING_PAUSE = 5.0, 60.0  # in seconds, after a server has refused one
_CALLS = pb.ComputeRequest.CALLS_FIELD_NUMBER
_Reply = TypeVar("_Reply", bound=Message)


class AlreadyEndedError(Exception):
    """A call timed out or was cancelled just as it was being sent."""


def is_large(link: Link, input_bytes: int, result_bytes: int) -> bool:
    """Whether a call's tensors should travel outside its messages."""
    if (nbytes := max(input_bytes, result_bytes)) <= _MAX_INLINE_ON_THIS_HOST:
        return False
    return nbytes > MAX_INLINE_BYTES or all(each.shares_memory for each in link.replicas)


def try_direct(
    link: Link, replica: Replica, request: Request, message: bytes, timeout: float, buffer: Buffer | None = None
) -> Answer | None:
    """A call's results and any notice, if the replica gives them at the first attempt, over its lasting stream."""
    if (now := time.monotonic()) < replica.no_stream_until:
        return None
    # It is handed back only after a reply, so no call can get the reply to one that was interrupted.
    stream, replica.stream = replica.stream, None
    if stream is None or stream.expires < now:
        if stream:
            stream.end()
        stream = Stream(replica.channels[0], link.metadata, link.in_flight)
    pieces = buffer.field if buffer else b"", framing.call_header(_CALLS, len(message), timeout), message
    reply = stream.exchange(b"".join(pieces), timeout)
    if type(reply) is not bytes:
        stream.end()
        link.take_turn()  # or a replica that hangs would get every call
        if not stream.answered:  # as when the server has too many streams
            replica.no_stream_until = now + _STREAM_PAUSE
        if reply is not None:
            request.servers_lost += is_server_lost(reply)
            link.failure(replica, reply, len(message))
        return None
    replica.stream = stream
    if buffer:
        answer = _shared_answer(request.plan, reply, buffer)
        link.buffers.give_back(buffer)
        return answer
    arrays, end = _read_as_planned(request.plan, reply, 0)
    if arrays and end == len(reply):
        return arrays, None
    result = _planned_result(request.plan, reply)
    return (read_arrays(request.plan, result), _notice_of(result)) if result else None


def _shared_answer(plan: Plan, reply: bytes, buffer: Buffer) -> Answer | None:
    if reply == shared_reply(plan):
        return buffer.results(plan), None
    return (buffer.results(plan), _notice_of(result)) if (result := _planned_result(plan, reply)) else None


def _notice_of(result: pb.Result) -> pb.Notice | None:
    return result.notice if result.HasField("notice") else None


def _planned_result(plan: Plan, reply: bytes) -> pb.Result | None:
    """The one result in a reply, if it has the planned tensors."""
    try:
        (result,) = parse(pb.ComputeResponse, reply).results
        check_result(plan, result)
    except (GradwireError, ValueError):
        return None
    return result


def _read_as_planned(plan: Plan, reply: bytes, start: int) -> tuple[list[Array], int]:
    """The arrays of the result that starts here, and where it ends. There are none unless it is just as planned."""
    arrays, view, end = [], memoryview(reply), start
    for header, spec in zip(result_headers(plan), plan.results, strict=True):
        begin = end + len(header)
        if not reply.startswith(header, end) or (end := begin + spec.nbytes) > len(reply):
            return [], start
        arrays.append(new_array(spec, view[begin:end]))
    return arrays, end


def send_packed(link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
    message = _frame(_CALLS, calls)
    suits_stream = len(calls) >= _BUSY_PACK_CALLS and timeout >= _MIN_STREAM_TIMEOUT
    reply = _try_stream(link, replica, message, timeout) if suits_stream else None
    return _outcomes(calls, reply or replica.compute(message, timeout=timeout, metadata=link.metadata))


def _try_stream(link: Link, replica: Replica, message: bytes, timeout: float) -> bytes | None:
    """The reply, unless the server will not take the message on a lasting stream."""
    if (now := time.monotonic()) < replica.no_stream_until:
        return None
    stream = replica.idle_pack_stream(timeout) or PackStream(
        replica.channels[0], link.metadata, link.in_flight, timeout
    )
    reply = stream.exchange(message)
    if isinstance(reply, bytes):
        if link.paused:
            stream.end()
        else:
            replica.pack_streams.append(stream)
        return reply
    stream.end()
    if reply is not None and reply.code() != grpc.StatusCode.UNIMPLEMENTED:
        raise reply
    if not stream.answered:  # as when the server has too many streams
        replica.no_stream_until = now + _STREAM_PAUSE
    return None


def send_alone(link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
    """This costs a thread more than `send_packed`, and lets a cancellation reach the server."""
    rpc = replica.compute.future(_frame(_CALLS, calls), timeout=timeout, metadata=link.metadata)
    _cancel_with(calls[0], rpc)
    return _outcomes(calls, rpc.result())


def send_large(link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
    if (request := calls[0].request) is None:
        raise AlreadyEndedError
    return [share_or_stream(link, replica, calls[0], request.arrays)]


def share_or_stream(link: Link, replica: Replica, call: CallFuture, arrays: Mapping[str, Array]) -> Outcome:
    """For a call whose message marks these arrays as chunked. None of them is held."""
    if buffer := link.buffer_for(replica, arrays, call.plan):
        request = buffer.field + _frame(_CALLS, [call])
        rpc = replica.compute.future(request, timeout=time_left(call), metadata=link.metadata)
        _cancel_with(call, rpc)
        if rpc.code() != grpc.StatusCode.UNIMPLEMENTED:
            outcome = _shared_outcome(call, rpc.result(), buffer)
            link.buffers.give_back(buffer)
            return outcome
        # Its address may stand for servers on several hosts, or it may be short of files for now.
        replica.no_sharing_until = time.monotonic() + _SHARING_PAUSE
    return stream(link, replica, call, arrays, {})


def _shared_outcome(call: CallFuture, reply: bytes, buffer: Buffer) -> Outcome:
    if len(results := parse(pb.ComputeResponse, reply).results) != 1:
        raise InternalError(f"the server sent {len(results)} results for one call")
    try:
        check_result(call.plan, results[0])
    except GradwireError as error:
        return error.with_traceback(None)
    _keep_reports(call, results[0])
    return one_or_tuple(buffer.results(call.plan))


def stream(
    link: Link, replica: Replica, call: CallFuture, arrays: Mapping[str, Array], keys: Mapping[str, bytes]
) -> Outcome:
    """Sends the call's message, and then in chunks those of `arrays` whose keys the server does not have."""
    header = _frame(pb.ComputeLargeRequest.CALL_FIELD_NUMBER, [call])
    wanted: queue.SimpleQueue[list[Array]] = queue.SimpleQueue()
    unreadable: list[GradwireError] = []

    def upload() -> Iterator[bytes]:
        yield header
        try:
            yield from chunks.split(block for array in wanted.get() for block in blocks_of(array))
        except GradwireError as error:
            unreadable.append(type(error)(f"{call.plan.op}: {error}"))

    metadata = (*link.metadata, (chunks.PROGRESS_KEY, "1"))
    replies = replica.compute_large(upload(), timeout=time_left(call), metadata=metadata, wait_for_ready=False)
    _cancel_with(call, replies)
    try:
        for data in replies:
            reply = parse(pb.ComputeLargeResponse, data)
            if reply.HasField("result"):
                return unreadable.pop() if unreadable else _download(call, reply.result, replies)
            if reply.HasField("grant"):
                held = set(reply.grant.held_keys)
                wanted.put([array for name, array in arrays.items() if keys.get(name) not in held])
        raise InternalError(f"{call.plan.op}: the server ended the stream with no result")
    except GradwireError as error:
        return error.with_traceback(None)  # whose frames would keep the held arrays from being released
    finally:
        wanted.put([])
        replies.cancel()


def time_left(call: CallFuture) -> float:
    return max(call.deadline - time.monotonic(), 0)


def parse(kind: type[_Reply], data: bytes) -> _Reply:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InternalError(f"the server's reply is not a valid {kind.DESCRIPTOR.name}") from None


def _cancel_with(call: CallFuture, rpc: Any) -> None:
    # Weakly, or a future that the caller keeps would keep the reply's bytes too.
    reference = weakref.ref(rpc)
    call.add_done_callback(lambda _: (running := reference()) and running.cancel())


def _download(call: CallFuture, result: pb.Result, replies: Any) -> Results:
    plan = call.plan
    check_result(plan, result)
    _keep_reports(call, result)
    arrays = [np.empty(spec.shape, spec.dtype) for spec in plan.results]
    assembler = chunks.Assembler(map(contents_of, arrays))
    for data in replies:
        assembler.add(chunks.payload(data) or parse(pb.ComputeLargeResponse, data).chunk)
    if assembler.missing:
        received = plan.result_bytes - assembler.missing
        raise InternalError(f"{plan.op}: the server's reply has {received} bytes; expected {plan.result_bytes}")
    return one_or_tuple(arrays)


def _frame(field: int, calls: Sequence[CallFuture]) -> bytes:
    """A message that has the calls, each with the time that it has left, in the given field."""
    pieces: list[bytes] = []
    now = time.monotonic()
    for call in calls:
        if (message := call.message) is None:
            raise AlreadyEndedError
        left = call.deadline - now if call.deadline > now else 1e-9  # zero would mean no limit
        pieces += framing.before_timeout(field, len(message)), framing.TIMEOUT.pack(left), message
    return b"".join(pieces)


def _outcomes(calls: Sequence[CallFuture], reply: bytes) -> list[Outcome]:
    outcomes: list[Outcome] = []
    view, start = memoryview(reply), 0
    # A result that is just what the plan promised needs no parsing. From the first that is not, protobuf reads.
    plan = None
    for call in calls:
        if call.plan is not plan:
            plan, header = call.plan, result_header(call.plan)
            skip, size = len(header), len(header) + plan.result_bytes
        if not header:  # it has several arrays, or none
            arrays, start = _read_as_planned(plan, reply, start)
            if not arrays:
                break
            outcomes.append(tuple(arrays))
        elif (end := start + size) <= len(view) and reply.startswith(header, start):
            outcomes.append(new_array(plan.results[0], view[start + skip : end]))
            start = end
        else:
            break
    if len(outcomes) == len(calls) and start == len(reply):
        return outcomes

    results = parse(pb.ComputeResponse, reply[start:]).results
    if len(outcomes) + len(results) != len(calls):
        raise InternalError(f"the server sent {len(outcomes) + len(results)} results for {len(calls)} calls")
    for call, result in zip(calls[len(outcomes) :], results, strict=True):
        try:
            outcomes.append(one_or_tuple(read_arrays(call.plan, result)))
            _keep_reports(call, result)
        except GradwireError as error:
            outcomes.append(error.with_traceback(None))
    return outcomes


def _keep_reports(call: CallFuture, result: pb.Result) -> None:
    if result.HasField("timing"):
        call.timing = copy.copy(result.timing)  # or it would keep the whole reply alive
    if result.HasField("profile"):
        call.profile = result.profile
    if result.HasField("notice"):
        call.notice = copy.copy(result.notice)
