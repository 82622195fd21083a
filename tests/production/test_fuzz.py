"""Seeded fuzzing of a real server: whatever comes, it answers, and never with a fault of its own."""

import random
from typing import NamedTuple

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

import gradwire
from gradwire._trace.trees import flatten
from gradwire_proto.v1 import service_pb2 as pb
from tests.support import wire
from tests.support.functions import ROWS, SHAPE
from tests.support.oracle import Problem
from tests.support.servers import metrics_of, server_process, wait_until
from tests.support.table import each_sample

pytestmark = pytest.mark.xdist_group("fuzz")

SERVICE = "/gradwire.v1.GradientService/"
Code = grpc.StatusCode
ALLOWED = {Code.OK, Code.INVALID_ARGUMENT, Code.UNIMPLEMENTED, Code.RESOURCE_EXHAUSTED}
ODD_INTEGERS = [0, 1, 2, 3, -1, -2, 31, 33, 2**20, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]


class Run(NamedTuple):
    rng: random.Random
    length: int  # multiplies each test's number of cases


@pytest.fixture(params=[1, pytest.param(9, marks=pytest.mark.slow)], ids=["short", "long"])
def run(request):
    """The two runs of a test have different seeds."""
    return Run(random.Random(request.node.name), request.param)


@pytest.fixture(scope="module")
def channel():
    with server_process("--max-queued-bytes", "64MiB", "--metrics-listen", "127.0.0.1:0") as server:
        with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel:
            yield channel
        with gradwire.Client(server.address) as client:
            assert client.inverse_grad([[2.0]], [[1.0]]) == -4
        wait_until(lambda: metrics_of(server)["gradwire_queued_bytes"] == 0)
    assert not [line for line in server.log if "ERROR" in line or "Traceback" in line], "".join(server.log)


@pytest.fixture(scope="module")
def seeds():
    """A valid call for each small sample of the table, and a loss for every sixth row of the functions."""
    calls = []
    for op, sample in each_sample():
        if np.prod(sample.shape) <= 40:
            arguments = Problem(sample, np.dtype("float32")).arguments()
            if arguments.get("axis", 0) in (None, ()):
                arguments["axis"] = np.arange(len(sample.shape) * (arguments["axis"] is None)).tolist()
            calls.append(wire.call(op, **{name: value for name, value in arguments.items() if value is not None}))
    a, b = np.random.default_rng(0).standard_normal((2, *SHAPE))
    return calls + [wire.traced_call(loss_of(row), a, b) for row in ROWS[::6]]


def loss_of(row):
    return lambda a, b: sum(np.sum(abs(1.0 * each)) for each in flatten([a, row.code(a, b)])[0])


def with_odd_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 1, 1, 1, 4, len(data)])
        data[start:stop] = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), b"\xff" * 9, data[: rng.randrange(20)]])
    return bytes(data)


def fields_of(message):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None or hasattr(value, "add") or message.HasField(field.name):
            yield message, field
        if field.message_type is not None:
            for each in value if hasattr(value, "add") else [value] * message.HasField(field.name):
                yield from fields_of(each)


def with_odd_fields(rng, call):
    """Still a valid message, so it gets further than most damaged bytes do."""
    call = pb.Call.FromString(call.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        message, field = rng.choice(list(fields_of(call)))
        value = getattr(message, field.name)
        if hasattr(value, "add") and value and rng.random() < 0.8:
            value.insert(rng.randrange(len(value)), rng.choice(value)) if rng.random() < 0.5 else value.pop(
                rng.randrange(len(value))
            )
        elif field.message_type is not None or rng.random() < 0.15:
            message.ClearField(field.name)
        elif hasattr(value, "append"):
            at = rng.randint(0, len(value))
            value[:] = [*value[:at], rng.choice(ODD_INTEGERS), *value[at + rng.randint(0, 1) :]]
        else:
            odd = {
                FieldDescriptor.TYPE_BYTES: rng.randbytes(
                    16 if field.name == "cache_key" or not isinstance(value, bytes) else len(value)
                ),
                FieldDescriptor.TYPE_STRING: "\n\x00{x}%s",
                FieldDescriptor.TYPE_BOOL: rng.random() < 0.5,
                FieldDescriptor.TYPE_ENUM: rng.randrange(-1, 40),
                FieldDescriptor.TYPE_DOUBLE: rng.choice([float("nan"), float("inf"), -1, 1e-300, 1e300]),
            }
            setattr(message, field.name, odd.get(field.type, rng.choice(ODD_INTEGERS)))
    return call


def check(result):
    assert result.error.reason != pb.REASON_INTERNAL, result
    assert not any(words in result.error.message for words in ("Traceback", ".py", "/")), result
    return result.error.reason


def test_request_bytes(channel, seeds, run):
    rng, compute, reasons = run.rng, channel.unary_unary(SERVICE + "Compute"), set()
    for _ in range(300 * run.length):
        data = pb.ComputeRequest(calls=rng.choices(seeds, k=rng.randint(1, 2))).SerializeToString()
        try:
            reply = compute(with_odd_bytes(rng, data), timeout=60)
        except grpc.RpcError as error:
            assert error.code() in ALLOWED, error  # noqa: PT017
        else:
            reasons.update(map(check, pb.ComputeResponse.FromString(reply).results))
    assert reasons >= {0, pb.REASON_INVALID_ARGUMENT, pb.REASON_UNSUPPORTED}


def test_request_fields(channel, seeds, run):
    rng, compute, reasons = run.rng, channel.unary_unary(SERVICE + "Compute"), set()
    for _ in range(60 * run.length):
        request = pb.ComputeRequest(calls=[with_odd_fields(rng, call) for call in rng.choices(seeds, k=5)])
        results = pb.ComputeResponse.FromString(compute(request.SerializeToString(), timeout=60)).results
        assert len(results) == 5
        reasons.update(map(check, results))
    assert reasons >= {0, pb.REASON_INVALID_ARGUMENT, pb.REASON_UNSUPPORTED, pb.REASON_TOO_LARGE}


def stream_for(rng, call):
    """A valid stream, with the call's tensors in chunks."""
    call, data = pb.Call.FromString(call.SerializeToString()), b""
    for message, field in fields_of(call):
        if field.name == "data" and message.HasField("data"):
            data, message.chunked = data + message.data, True
    if rng.random() < 0.2:
        call = with_odd_fields(rng, call)
    size = rng.randint(1 + len(data) // 6, 1 + len(data))
    chunks = [pb.ComputeLargeRequest(chunk=data[at : at + size]) for at in range(0, len(data), size)]
    return [each.SerializeToString() for each in [pb.ComputeLargeRequest(call=call), *chunks]]


def test_stream_order(channel, seeds, run):
    rng, compute, outcomes = run.rng, channel.stream_stream(SERVICE + "ComputeLarge"), set()
    for _ in range(70 * run.length):
        messages = stream_for(rng, rng.choice(seeds))
        for _ in range(rng.randint(0, 2)):
            at, other = rng.randrange(len(messages) + 1), rng.choice(messages or [b""])
            messages[at : at + rng.randint(0, 1)] = rng.choice([[], [other], [b""], [with_odd_bytes(rng, other)]])
        stream = compute(iter(messages), timeout=60)
        try:
            for reply in map(pb.ComputeLargeResponse.FromString, stream):
                if reply.HasField("result"):
                    outcomes.add(check(reply.result))
                if rng.random() < 0.1:
                    stream.cancel()
        except grpc.RpcError:
            assert stream.code() in ALLOWED or stream.cancelled(), stream
            outcomes.add(stream.code())
    assert outcomes >= {0, pb.REASON_INVALID_ARGUMENT, Code.INVALID_ARGUMENT, Code.CANCELLED}


@pytest.mark.parametrize(
    "rpc",
    [
        SERVICE + "Compute",
        SERVICE + "Describe",
        SERVICE + "Release",
        SERVICE + "Absent",
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_every_other_rpc_with_any_number_of_messages(channel, rpc, run):
    rng, valid = run.rng, [b"", b"\x0a\x01x", b"\x22\x05a.b.c", b"\x2a\x05\x0a\x01a\x10\x01", b"\x3a\x00"]
    for _ in range(15 * run.length):
        messages = [rng.choice([data, with_odd_bytes(rng, data)]) for data in rng.choices(valid, k=rng.randint(0, 3))]
        stream = channel.stream_stream(rpc)(iter(messages), timeout=60)
        try:
            list(stream)
        except grpc.RpcError:
            assert stream.code() in {*ALLOWED, Code.NOT_FOUND}, (stream, messages)
