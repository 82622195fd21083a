"""Servers that are killed, frozen, restarted and added, as real processes."""

import contextlib
import queue
import signal
import socket
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from tests.support import wire
from tests.support.cluster import Load, loopback_hosts, name_server
from tests.support.servers import bare_stub, calls_served, run_command, server_process, serving, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it listens on several loopback addresses")

METRICS = ("--metrics-listen", "127.0.0.1:0")
Y = np.array([[2, 1], [0, 1]], np.float32)


@pytest.mark.deploy
@pytest.mark.parametrize("found_by", ["list", "dns"])
def test_three_replicas_lose_no_call_to_a_kill_a_freeze_and_a_rolling_restart(found_by):
    hosts = loopback_hosts(3)
    with contextlib.ExitStack() as stack:

        def start(index):
            flags = *METRICS, "--shared-memory", "yes" if index else "no"
            return stack.enter_context(server_process(*flags, listen=f"{hosts[index]}:50051"))

        replicas = [start(index) for index in range(3)]
        address = hosts if found_by == "list" else f"dns://{stack.enter_context(name_server(hosts))}/gradwire.test"
        # Far less than a test may take, so that a call left with the frozen replica would fail.
        client = stack.enter_context(gradwire.Client(address, timeout=45))
        with Load(client) as load:
            wait_until(lambda: all(calls_served(replica) > 20 for replica in replicas))
            replicas[0].kill()
            load.goes_on()
            replicas[1].send_signal(signal.SIGSTOP)
            load.goes_on()
            replicas[0] = start(0)
            replicas[1].send_signal(signal.SIGCONT)
            for index in range(3):
                wait_until(lambda index=index: calls_served(replicas[index]) > 20)
                replicas[index].terminate()
                assert replicas[index].wait(30) == 0, replicas[index].log
                replicas[index] = start(index)
                load.goes_on()
            wait_until(lambda: calls_served(replicas[2]))


@pytest.mark.slow
def test_a_client_finds_a_new_replica_through_dns():
    first, second = loopback_hosts(2)
    hosts = [first]
    with (
        name_server(hosts) as resolver,
        server_process("--connection-seconds", "1", listen=f"{first}:50051"),
        server_process(*METRICS, listen=f"{second}:50051") as new,
        gradwire.Client(f"dns://{resolver}/gradwire.test:50051") as client,
        Load(client) as load,
    ):
        load.goes_on()
        assert not calls_served(new)
        hosts.append(second)
        wait_until(lambda: calls_served(new))


# A server that dies as the kernel's out-of-memory killer would end it, when it meets an order of 3 or 601.
FRAGILE = """
import os, sys
from gradwire_server import cli
from gradwire_server.engine import engine
submit = engine.Engine.submit
def fragile(self, jobs, alone):
    if any(job.plan.results[0].shape[-1] in (3, 601) for job in jobs):
        os.kill(os.getpid(), 9)
    return submit(self, jobs, alone=alone)
engine.Engine.submit = fragile
sys.exit(cli.main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 601], ids=["packed", "chunked"])
def test_a_call_that_kills_its_servers_is_stopped_and_takes_no_other_call_with_it(n):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(server_process(command=(sys.executable, "-c", FRAGILE))) for _ in range(4)]
        client = stack.enter_context(gradwire.Client([replica.address for replica in replicas], timeout=60))
        futures = [client.inverse_grad.future(np.eye(size), np.eye(size)) for size in [2] * 20 + [n] + [2] * 20]
        with pytest.raises(gradwire.UnavailableError, match="3 servers died under this call"):
            futures.pop(20).result()
        assert all(np.trace(future.result()) == -2 for future in futures)
        wait_until(lambda: sum(replica.poll() is None for replica in replicas) == 1)


def test_a_name_that_has_had_no_records_is_looked_up_again_soon(cpu_backend, monkeypatch):
    monkeypatch.setattr("gradwire._transport.link._RESOLVE_PAUSE", 0.1)
    (host,), hosts = loopback_hosts(1), []
    with name_server(hosts) as resolver, serving(cpu_backend, listen=f"{host}:50051"):
        client = gradwire.Client(f"dns://{resolver}/gradwire.test", connect_timeout=60)
        link, future = client._transport.get()._link, client.inverse_grad.future(Y, Y)
        first = link.replicas[0].channels
        wait_until(lambda: link.replicas[0].channels is not first)
        hosts.append(host)
        with client:
            np.testing.assert_array_equal(future.result(), -Y.T @ Y @ Y.T)


def health_of(address):
    with grpc.insecure_channel(address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


@contextlib.contextmanager
def admitted_call(address):
    """Yields a stream that has its grant, and the queue of what it sends."""
    outbox, chunked = queue.Queue(), wire.tensor(Y, chunked=True)
    outbox.put(pb.ComputeLargeRequest(call={"inverse_grad": {"out": chunked, "out_grad": chunked}}))
    with bare_stub(address) as stub:
        stream = stub.ComputeLarge(iter(outbox.get, None), timeout=60)
        assert next(stream).HasField("grant")
        yield stream, outbox
        outbox.put(None)


def port_is_closed(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) != 0


# LLVM's destructors crash a thread that is compiling only now and then. This one always does.
WITH_A_FATAL_DESTRUCTOR = """
import ctypes
from gradwire_server import cli
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.abort, None, None)
cli.main()
"""


def test_a_server_that_is_stopped_while_it_compiles_runs_no_destructor():
    with server_process(command=(sys.executable, "-c", WITH_A_FATAL_DESTRUCTOR)) as server:
        with gradwire.Client(server.address) as client:
            client.inverse_grad(Y, Y)
        server.terminate()
        assert server.wait(30) == 0, server.log


def test_sigterm_turns_health_finishes_what_was_admitted_and_exits(capsys):
    with server_process("--health-listen", "127.0.0.1:0") as server, admitted_call(server.address) as (stream, outbox):
        assert run_command("health", server.health) == 0
        with grpc.insecure_channel(server.address) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
            assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
            server.terminate()
            assert [reply.status for reply in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        with bare_stub(server.address) as stub, pytest.raises(grpc.RpcError) as refusal:
            wire.compute(stub, wire.inverse_call(Y))
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE

        wait_until(lambda: port_is_closed(server.address))
        assert health_of(server.health) == "NOT_SERVING"
        assert run_command("health", server.health) == 1
        outbox.put(pb.ComputeLargeRequest(chunk=Y.tobytes() * 2))
        outbox.put(None)
        assert b"".join(reply.chunk for reply in stream) == (-Y.T @ Y @ Y.T).tobytes()
        assert server.wait(30) == 0
    assert capsys.readouterr().out == "SERVING\nNOT_SERVING\n"


@pytest.mark.slow
def test_a_call_that_outlasts_the_drain_is_ended_so_that_it_can_be_retried():
    with server_process("--drain-seconds", "0.2") as server, admitted_call(server.address) as (stream, _):
        server.terminate()
        assert server.wait(30) == 0
        assert stream.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
