"""The RPCs as a bare stub sees them."""

import queue
import time

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import gradwire
from gradwire._calls.request import build_request
from gradwire_graph.wire.calls import write_call
from gradwire_proto import framing
from gradwire_proto.v1 import service_pb2 as pb
from tests.support import wire
from tests.support.servers import bare_stub, serving

Y = np.array([[2, 1], [0, 1]], np.float32)
RIGHT = -Y.T @ Y @ Y.T
UNKNOWN_FIELD = b"\xf8\x06\x01"  # number 111


@pytest.fixture
def stub(address):
    with bare_stub(address) as stub:
        yield stub
        np.testing.assert_array_equal(wire.array(wire.compute(stub, wire.inverse_call(Y))[0]), RIGHT)


def edited(edit):
    call = wire.inverse_call(Y)
    edit(call)
    return call


def set_field(name, value):
    return lambda call: setattr(call.inverse_grad.out, name, value)


def reduction(kind):
    return pb.Call(reduce_grad={"kind": kind, "x": wire.tensor(Y), "out_grad": wire.tensor(Y)})


INVALID, UNSUPPORTED = pb.REASON_INVALID_ARGUMENT, pb.REASON_UNSUPPORTED


@pytest.mark.parametrize(
    ("call", "reason", "words"),
    [
        (edited(set_field("data", bytes(15))), INVALID, "inverse_grad: out has 15 bytes of data; expected 16"),
        (edited(set_field("data", bytes(20))), INVALID, "inverse_grad: out has 20 bytes of data; expected 16"),
        (edited(lambda c: c.inverse_grad.out.ClearField("data")), INVALID, "inverse_grad: out has no data"),
        (edited(set_field("chunked", True)), INVALID, "inverse_grad: out is chunked"),
        (edited(set_field("dtype", 0)), INVALID, "inverse_grad: out has no dtype"),
        (edited(set_field("dtype", 99)), UNSUPPORTED, "inverse_grad: out has an unknown dtype, number 99"),
        (edited(lambda c: setattr(c, "timeout_seconds", np.nan)), INVALID, "inverse_grad: timeout_seconds is nan"),
        (edited(lambda c: c.MergeFromString(UNKNOWN_FIELD)), UNSUPPORTED, "inverse_grad: the call has an unknown"),
        (edited(lambda c: c.inverse_grad.MergeFromString(UNKNOWN_FIELD)), UNSUPPORTED, "field, number 111"),
        (edited(lambda c: c.inverse_grad.out.MergeFromString(UNKNOWN_FIELD)), UNSUPPORTED, "out has an unknown field"),
        (pb.Call.FromString(b"\xfa\x06\x00"), UNSUPPORTED, "unknown op (field 111 of Call)"),
        (pb.Call(), INVALID, "the call has no op"),
        (pb.Call(qr_grad={}), INVALID, "qr_grad: r is missing"),
        (reduction(0), INVALID, "reduce_grad: kind is missing"),
        (reduction(99), UNSUPPORTED, "reduce_grad: kind has an unknown value, number 99"),
    ],
)
def test_a_malformed_call_is_refused_in_either_rpc(stub, call, reason, words):
    errors = [wire.compute(stub, call)[0].error]
    if "chunked" not in words:
        errors += [reply.result.error for reply in stub.ComputeLarge(iter([pb.ComputeLargeRequest(call=call)]))]
    for error in errors:
        assert error.reason == reason
        assert words in error.message


@pytest.mark.parametrize(
    ("data", "code"), [(b"\xff\xff", grpc.StatusCode.INVALID_ARGUMENT), (UNKNOWN_FIELD, grpc.StatusCode.UNIMPLEMENTED)]
)
def test_a_malformed_request_fails_its_rpc(address, stub, data, code):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary("/gradwire.v1.GradientService/Compute")(data, timeout=30)
    assert failure.value.code() == code


def test_timing_is_reported_only_on_request(stub):
    plain, timed, empty = wire.inverse_call(Y), wire.inverse_call(Y), wire.inverse_call(Y[:0, :0])
    timed.report_timing = empty.report_timing = True
    start = time.monotonic()
    results = wire.compute(stub, plain, timed, empty)
    assert [result.HasField("timing") for result in results] == [False, True, False]
    timing = results[1].timing
    assert timing.batch_calls == 2
    assert 0 < timing.queue_seconds < timing.queue_seconds + timing.compute_seconds < time.monotonic() - start


def test_a_request_may_be_empty(stub):
    assert list(wire.compute(stub)) == []


def test_the_results_of_one_request_are_bounded_together(stub):
    call = wire.call("reduce_grad", kind="sum", x=gradwire.Spec((40 << 20,), "i1"), out_grad=np.ones((), "i1"), axis=0)
    first, second = wire.compute(stub, call, call)
    assert wire.array(first).all()
    assert second.error.reason == pb.REASON_TOO_LARGE
    assert "use ComputeLarge" in second.error.message


HEADER = pb.ComputeLargeRequest(
    call=pb.Call(inverse_grad={"out": wire.tensor(Y, chunked=True), "out_grad": wire.tensor(Y, chunked=True)})
)


def chunks(data, size):
    return [pb.ComputeLargeRequest(chunk=data[start : start + size]) for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 7, 32])
def test_chunks_may_be_cut_anywhere(stub, size):
    grant, result, *rest = stub.ComputeLarge(iter([HEADER, *chunks(Y.tobytes() * 2, size)]), timeout=30)
    assert grant.HasField("grant")
    assert list(result.result.tensors) == [wire.tensor(Y, chunked=True)]
    assert b"".join(reply.chunk for reply in rest) == RIGHT.tobytes()


@pytest.mark.parametrize(("nbytes", "words"), [(31, "hold 31 bytes; expected 32"), (33, "hold at least 33 bytes")])
def test_chunks_must_add_up(stub, nbytes, words):
    _, reply = stub.ComputeLarge(iter([HEADER, *chunks(bytes(nbytes), 16)]), timeout=30)
    assert reply.result.error.reason == INVALID
    assert f"inverse_grad: the chunks {words}" in reply.result.error.message


@pytest.mark.parametrize("messages", [[], chunks(b"1234", 4), [HEADER, HEADER], [HEADER, pb.ComputeLargeRequest()]])
def test_a_stream_out_of_order_is_refused(stub, messages):
    with pytest.raises(grpc.RpcError) as failure:
        list(stub.ComputeLarge(iter(messages), timeout=30))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_grant_waits_for_memory_and_a_dropped_stream_gives_its_own_back(cpu_backend):
    """A stream's buffers alone fill a budget this small, so it has room for one stream at a time."""
    with serving(cpu_backend, max_queued_bytes=1000) as running, bare_stub(running.address) as stub:
        outboxes = [queue.Queue(), queue.Queue(), queue.Queue()]
        for outbox in outboxes:
            outbox.put(HEADER)
        holder = stub.ComputeLarge(iter(outboxes[0].get, None), timeout=30)
        assert next(holder).HasField("grant")
        with pytest.raises(grpc.RpcError) as failure:
            next(stub.ComputeLarge(iter(outboxes[1].get, None), timeout=0.3))
        assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        waiter = stub.ComputeLarge(iter(outboxes[2].get, None), timeout=30)
        holder.cancel()
        assert next(waiter).HasField("grant")
        for outbox in outboxes:
            outbox.put(None)


@pytest.mark.parametrize("service", ["", "gradwire.v1.GradientService"])
def test_health(address, service):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_lists_the_service_and_gives_its_schema(address):
    name, ask = "gradwire.v1.GradientService", reflection_pb2.ServerReflectionRequest
    with grpc.insecure_channel(address) as channel:
        questions = iter([ask(list_services=""), ask(file_containing_symbol=name)])
        listed, files = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(questions, timeout=30)
    assert name in [service.name for service in listed.list_services_response.service]
    schema = descriptor_pb2.FileDescriptorProto.FromString(files.file_descriptor_response.file_descriptor_proto[0])
    assert [method.name for method in schema.service[0].method][:3] == ["Compute", "ComputeStream", "ComputeLarge"]


def test_calls_that_repeat_a_form_are_each_read_and_checked(address):
    def framed(y, timeout=30.0):
        request = build_request("inverse_grad", {"out": y, "out_grad": np.eye(len(y))})
        message = write_call(request.plan, request.arrays)
        return framing.call_header(1, len(message), timeout) + message

    ys = [np.arange(n * n, dtype=float).reshape(n, n) + at for at, n in enumerate([2, 2, 2, 2, 3, 3, 2, 2, 2, 2, 2])]
    parts = [framed(y, {2: -1.0, 8: float("nan"), 9: 1e-9}.get(at, 30.0)) for at, y in enumerate(ys)]
    parts[6] = pb.ComputeRequest.FromString(parts[6]).SerializeToString()  # its fields in another order
    with grpc.insecure_channel(address) as channel:
        compute = channel.unary_unary("/gradwire.v1.GradientService/Compute", None, pb.ComputeResponse.FromString)
        results = compute(b"".join(parts), timeout=60).results
    failures = {2: pb.REASON_INVALID_ARGUMENT, 8: pb.REASON_INVALID_ARGUMENT, 9: pb.REASON_DEADLINE_EXCEEDED}
    assert {at: result.error.reason for at, result in enumerate(results) if result.HasField("error")} == failures
    for at in set(range(len(ys))) - set(failures):
        np.testing.assert_array_equal(wire.array(results[at]), -ys[at].T @ ys[at].T)
