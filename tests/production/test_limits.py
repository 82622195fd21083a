"""Requests that are too large, and clients that are too many, too slow or too greedy."""

import concurrent.futures
import contextlib
import queue
import resource
import sys
import threading
import time

import grpc
import numpy as np
import pytest

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.rpc.reader import Reader
from tests.support import wire
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import (
    Gate,
    Watched,
    bare_stub,
    memory_of,
    metrics_of,
    run_command,
    server_process,
    serving,
    wait_until,
)

MIB = 1 << 20
COMPUTE = "/gradwire.v1.GradientService/Compute"
HEALTH = "/grpc.health.v1.Health/Check"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")


@on_linux
@pytest.mark.deploy
def test_200_connections_of_64_mb_are_all_served_within_the_budget():
    source, barrier = np.random.default_rng(0).integers(1, 256, (8000, 8000), np.uint8), threading.Barrier(200)
    right = np.where(np.eye(8000, dtype=bool), 0, source).view(np.uint64)

    def send(_):
        with gradwire.Client(server.address, connect_timeout=60) as client:
            barrier.wait()
            return np.array_equal(client.fill_diagonal_grad(source).view(np.uint64), right)

    with server_process("--max-queued-bytes", "1GiB") as server, concurrent.futures.ThreadPoolExecutor(200) as pool:
        idle = memory_of(server, "VmRSS")
        assert list(pool.map(send, range(200))) == [True] * 200
        growth = memory_of(server, "VmHWM") - idle
    # The budget, and the overhead that docs/configuration.md states for the process and 400 connections.
    assert growth <= (1024 + 300 + 400) * MIB


@on_linux
@pytest.mark.deploy
def test_whole_messages_of_60_mb_wait_their_turn_too():
    call = wire.call("lu_unpack_grad", l_grad=np.ones((2, 2)), u_grad=np.ones((2, 2)), x=np.ones((2, 2)))
    call.lu_unpack_grad.x.data = bytes(60_000_000)  # refused, but only once it has been read
    message = pb.ComputeRequest(calls=[call]).SerializeToString()

    def send(_):
        with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            return pb.ComputeResponse.FromString(channel.unary_unary(COMPUTE)(message, 120)).results[0].error.reason

    with server_process("--max-queued-bytes", "256MiB") as server, concurrent.futures.ThreadPoolExecutor(40) as pool:
        idle = memory_of(server, "VmRSS")
        assert set(pool.map(send, range(40))) == {pb.REASON_INVALID_ARGUMENT}
        growth = memory_of(server, "VmHWM") - idle
    # As stated for 40 connections, their unread RPCs, and four messages being read.
    assert growth <= (40 + 40 * 4 + 4 * 3 * 64) * MIB


@on_linux
@pytest.mark.slow
def test_tiny_requests_for_terabytes_and_for_millions_of_objects_under_a_memory_cap():
    with server_process() as server, gradwire.Client(server.address) as client, bare_stub(server.address) as stub:
        assert client.inverse_grad([[2.0]], [[1.0]]) == -4
        cap = memory_of(server, "VmData") + 768 * MIB
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
        huge = {"kind": "sum", "x": gradwire.Spec((1 << 20, 1 << 20), "d"), "out_grad": np.ones(()), "axis": (0, 1)}
        with pytest.raises(gradwire.TooLargeError, match=r"8,796,093,022,216 bytes.*\(--max-call-bytes\)"):
            client.with_options(timeout=5).reduce_grad(**huge)
        assert wire.call("reduce_grad", **huge).ByteSize() < 50
        assert wire.compute(stub, wire.call("reduce_grad", **huge))[0].error.reason == pb.REASON_TOO_LARGE

        many_dims = pb.ComputeRequest(calls=[{"inverse_grad": {"out": {"dims": [1] * 5_000_000}}}])
        with grpc.insecure_channel(server.address) as channel:
            for message in b"\x0a\x00" * 30_000_000, many_dims.SerializeToString():
                refusal = channel.unary_unary(COMPUTE).future(message, 60)
                assert refusal.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                assert "--max-calls-per-message" in refusal.details()
        assert client.inverse_grad([[2.0]], [[1.0]]) == -4


def test_each_limit_names_itself_and_its_flag(cpu_backend):
    limits = {"max_rank": 3, "max_call_work": 10**8, "max_calls_per_message": 256, "max_queued_bytes": 50 * MIB}
    with (
        serving(backend := Watched(cpu_backend), **limits) as server,
        gradwire.Client(server.address) as client,
        bare_stub(server.address) as stub,
    ):
        assert client.describe().limits.items() >= limits.items()
        for shape, words in [
            ((1, 1, 2, 2), r"4 dimensions; the server's limit on rank is 3 \(--max-rank\)"),
            ((300, 300), r"2.33e\+08 operations; the server's limit is 1e\+08 \(--max-call-work\)"),
            ((1500, 1500), r"the server's limit is 52,428,800 \(--max-queued-bytes\)"),
        ]:
            with pytest.raises(gradwire.TooLargeError, match=words):
                client.inverse_grad(np.ones(shape), np.ones(shape))
        with pytest.raises(grpc.RpcError, match=r"257 calls; the server's limit is 256 \(--max-calls-per-message\)"):
            wire.compute(stub, *[wire.inverse_call(np.eye(1))] * 257)
        assert not backend.seen
        futures = [client.inverse_grad.future([[2.0]], [[1.0]]) for _ in range(2000)]
        assert all(future.result() == -4 for future in futures)


def test_overload_is_refused_quickly_and_retried_with_back_off(cpu_backend):
    y, backend = lopsided(600), Watched(cpu_backend, gate := Gate())
    with (
        serving(backend, max_queued_bytes=40 * MIB, max_waiting=1) as server,
        gradwire.Client(server.address) as client,
    ):
        refusals, server.server._metrics.refused = [], lambda cause: refusals.append(cause)
        futures = [client.inverse_grad.future(y, y) for _ in range(2)]
        wait_until(lambda: gate.reached.is_set() and server.server.admission.large.waiting)
        with pytest.raises(gradwire.UnavailableError, match=r"did not take the call .* overloaded.*--max-waiting"):
            client.with_options(timeout=2).inverse_grad(y, y)
        assert 1 <= refusals.count("overloaded") <= 7  # pauses of at least 0.05, 0.1, 0.2, 0.4, 0.5 and 0.5 s
        assert client._transport.get().reachable()
        futures += [client.inverse_grad.future(y, y) for _ in range(4)]
        gate.open()
        assert all(is_inverse_grad(future.result(), y) for future in futures)


def header(x, out_grad):
    return pb.ComputeLargeRequest(
        call={"reduce_grad": {"kind": "REDUCTION_SUM", "x": x, "out_grad": out_grad, "axes": [0]}}
    )


def stall_in_the_upload(stub, trickle=False):
    def messages():
        yield header(
            wire.tensor(gradwire.Spec((1, 20 * MIB), "u1")), wire.tensor(np.ones(20 * MIB, "u1"), chunked=True)
        )
        while not stream or not stream[0].done():
            time.sleep(0.05)
            if trickle:
                yield pb.ComputeLargeRequest(chunk=b"1")

    stream = []
    stream.append(stub.ComputeLarge(messages(), timeout=60))
    return stream[0]


def never_read(stub):
    request = header(wire.tensor(gradwire.Spec((40 * MIB,), "u1")), wire.tensor(np.ones((), "u1")))
    return stub.ComputeLarge(iter([request]), timeout=60)


@pytest.mark.parametrize("stall", [stall_in_the_upload, lambda stub: stall_in_the_upload(stub, True), never_read])
@pytest.mark.slow
def test_a_client_that_stalls_loses_its_grant(stall):
    flags = ["--max-queued-bytes", "50MiB", "--stall-seconds", "1", "--metrics-listen", "127.0.0.1:0"]
    with server_process(*flags) as server, bare_stub(server.address) as stub, gradwire.Client(server.address) as other:
        stream = stall(stub)
        assert next(stream).HasField("grant")
        assert is_inverse_grad(other.with_options(timeout=20).inverse_grad(y := lopsided(600), y), y)
        assert metrics_of(server)['gradwire_refused_rpcs_total{cause="stalled"}'] == 1
        wait_until(lambda: metrics_of(server)["gradwire_queued_bytes"] == 0)
        with pytest.raises(grpc.RpcError, match=r"within 1 s \(--stall-seconds\)") as refusal:
            list(stream)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


def test_an_unread_reply_keeps_no_grant_and_holds_up_only_its_own_client(cpu_backend):
    call = wire.call("reduce_grad", kind="sum", x=gradwire.Spec((60 * MIB,), "u1"), out_grad=np.ones((), "u1"), axis=0)
    with (
        serving(cpu_backend, max_queued_bytes=200 * MIB) as server,
        # Otherwise gRPC may widen its window until the client's buffers take whole replies, as if it had read them.
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        admission, message = server.server.admission, pb.ComputeRequest(calls=[call]).SerializeToString()
        unread = [channel.stream_stream(COMPUTE)(iter([message]), timeout=60) for _ in range(6)]
        wait_until(
            lambda: (admission.queued_bytes, admission.replies.used, admission.replies.waiting) == (0, 240 * MIB, 2)
        )
        wait_until(lambda: not admission.large.waiting and not admission.queued_bytes)
        with gradwire.Client(server.address, timeout=30) as other:
            assert all(other.reduce_grad("sum", gradwire.Spec((n * MIB,), "u1"), 1).all() for n in (1, 190))
        for each in unread:
            each.cancel()
        wait_until(lambda: not admission.busy)


@pytest.mark.slow
def test_a_client_whose_messages_take_long_to_check_leaves_time_for_others(cpu_backend, monkeypatch):
    order, read = [], Reader.read_all

    def slowly(*arguments):
        calls = read(*arguments)
        order.append(count := len(calls.accepted))
        end = time.thread_time() + 0.2 * (count > 1)
        while time.thread_time() < end:
            pass
        return calls

    monkeypatch.setattr(Reader, "read_all", slowly)
    with (
        serving(cpu_backend) as server,
        bare_stub(server.address) as stub,
        gradwire.Client(server.address) as other,
    ):
        other.inverse_grad([[2.0]], [[1.0]])  # so that the program is compiled, and calls are accepted as they are read
        order.clear()
        flood = [stub.Compute.future(pb.ComputeRequest(calls=[wire.inverse_call(np.eye(1))] * 2)) for _ in range(6)]
        wait_until(lambda: order)
        assert other.inverse_grad([[2.0]], [[1.0]]) == -4
        assert all(len(future.result().results) == 2 for future in flood)
    assert order.index(1) <= 3


def test_slow_clients_hold_up_neither_a_new_client_nor_health(cpu_backend):
    with serving(cpu_backend, max_queued_bytes=256 * MIB) as server, contextlib.ExitStack() as stack:
        never, silent = queue.Queue(), []
        for _ in range(4):
            channel = stack.enter_context(
                grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])
            )
            for rpc in COMPUTE, HEALTH:
                channel.unary_unary(rpc)(b"", timeout=30)
                silent += [channel.stream_unary(rpc).future(iter(never.get, None)) for _ in range(20)]
        stack.callback(lambda: [never.put(None) for _ in silent])
        assert run_command("health", server.address) == 0
        with gradwire.Client(server.address, timeout=10) as other:
            assert other.inverse_grad([[2.0]], [[1.0]]) == -4


def test_rpcs_that_never_send_their_message_hold_up_only_their_own_client(cpu_backend):
    with serving(cpu_backend, stall_seconds=60) as server, grpc.insecure_channel(server.address) as channel:
        never = queue.Queue()
        silent = [channel.stream_unary(COMPUTE).future(iter(never.get, None)) for _ in range(70)]
        with gradwire.Client(server.address, timeout=10) as other:
            assert all(other.inverse_grad([[2.0]], [[1.0]]) == -4 for _ in range(20))
        assert not any(each.done() for each in silent)
        for _ in silent:
            never.put(None)


@pytest.mark.parametrize(("n", "budget"), [(150, 1 << 30), (600, 90 * MIB)], ids=["for compute", "for memory"])
def test_a_flood_from_one_token_does_not_starve_another(cpu_backend, tmp_path, n, budget):
    (tmp_path / "tokens").write_text("flood\nmodest\n")
    backend = Watched(cpu_backend, gate := Gate())
    with (
        serving(backend, token_file=tmp_path / "tokens", max_queued_bytes=budget) as server,
        contextlib.ExitStack() as stack,
    ):
        submitted, submit = [], server.server.engine.submit
        server.server.engine.submit = lambda jobs, alone: submit(jobs) or submitted.extend(jobs)
        # More connections win it nothing, and nor do more shapes.
        flooders = [stack.enter_context(gradwire.Client(server.address, token="flood")) for _ in range(4)]
        ys = [lopsided(n + 1 + i % 8) for i in range(32)]
        flood = [flooders[i % 4].inverse_grad.future(y, y) for i, y in enumerate(ys)]
        wait_until(lambda: gate.reached.is_set() and len(submitted) + server.server.admission.large.waiting == 32)

        modest = stack.enter_context(gradwire.Client(server.address, token="modest"))
        future = modest.inverse_grad.future(own := lopsided(n), own)
        wait_until(lambda: any(job.client == "token on line 2" for job in submitted))
        gate.open()
        assert all(is_inverse_grad(each.result(), y) for each, y in zip([future, *flood], [own, *ys], strict=True))
    assert [run.program.executable.outputs[0].shape[-2:] for run in backend.seen].index((n, n)) <= 2


def test_a_call_that_ends_while_it_waits_for_memory_is_never_computed(cpu_backend):
    y, backend = np.eye(600), Watched(cpu_backend, gate := Gate())
    with serving(backend, max_queued_bytes=40 * MIB) as server, gradwire.Client(server.address) as client:
        budget, first = server.server.admission.large, client.inverse_grad.future(y, y)
        assert gate.reached.wait(30)
        cancelled, expired = client.inverse_grad.future(y, y), client.with_options(timeout=1).inverse_grad.future(y, y)
        wait_until(lambda: budget.waiting == 2)
        assert cancelled.cancel()
        assert isinstance(expired.exception(30), gradwire.DeadlineExceededError)
        wait_until(lambda: budget.waiting == 0)
        gate.open()
        first.result()
        wait_until(lambda: budget.used == 0)
    assert len(backend.seen) == 1


@pytest.mark.slow
def test_a_burst_of_5000_rpcs_is_served(address):
    message = pb.ComputeRequest(calls=[wire.inverse_call(np.eye(2))])
    with bare_stub(address) as stub:
        futures = [stub.Compute.future(message, timeout=120) for _ in range(5000)]
        assert all(np.trace(wire.array(future.result().results[0])) == -2 for future in futures)
