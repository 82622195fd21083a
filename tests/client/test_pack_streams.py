"""A busy client's packs travel on lasting streams, and fare as they would in RPCs of their own."""

import concurrent.futures
import time

import pytest

import gradwire
from gradwire._transport import rpc, stream
from gradwire_server.rpc import intake
from tests.support.servers import Gate, Watched, run_program, server_process, serving, wait_until


def cubes(client, count):
    return [client.inverse_grad.future([[float(value)]], [[-float(value)]]) for value in range(count)]


def assert_right(futures):
    assert [future.result().item() for future in futures] == [value**3 for value in range(len(futures))]


def in_flight(client):
    return client._transport.get()._link.in_flight


@pytest.fixture
def streamed(monkeypatch):
    """For each pack that was tried on a stream, whether it was answered there."""
    answered, try_stream = [], rpc._try_stream

    def watched(*args):
        reply = try_stream(*args)
        answered.append(reply is not None)
        return reply

    monkeypatch.setattr(rpc, "_try_stream", watched)
    return answered


def test_packs_share_a_few_streams_that_end_by_themselves(cpu_backend, streamed):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        assert_right(cubes(client, 10_000))
        assert len(streamed) > 40
        assert all(streamed)
        wait_until(lambda: not in_flight(client))
        assert_right(cubes(client, 1000))


def test_a_server_that_takes_no_stream_still_answers(cpu_backend, monkeypatch, streamed):
    monkeypatch.setattr(intake, "_STREAMS_PER_CLIENT", 0)
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        assert_right(cubes(client, 2000))
    assert set(streamed) == {False}


def test_a_refusal_reaches_every_call(cpu_backend, monkeypatch, tmp_path):
    monkeypatch.setattr(rpc, "_BUSY_PACK_CALLS", 1)
    (tokens := tmp_path / "tokens").write_text("the-right-token-of-this-test\n")
    with serving(cpu_backend, token_file=tokens) as running, gradwire.Client(running.address, token="no") as client:
        assert {type(future.exception()) for future in cubes(client, 500)} == {gradwire.AuthenticationError}


def test_calls_with_little_time_take_no_stream_which_would_outlast_them(cpu_backend, streamed):
    with serving(cpu_backend) as running, gradwire.Client(running.address, timeout=15) as client:
        assert_right(cubes(client, 2000))
    assert not streamed


def test_a_stream_that_gets_no_answer_lets_its_sender_go(cpu_backend, monkeypatch):
    monkeypatch.setattr(rpc, "_BUSY_PACK_CALLS", 1)
    monkeypatch.setattr(rpc, "_MIN_STREAM_TIMEOUT", 0)
    with serving(Watched(cpu_backend, gate := Gate())) as running, gradwire.Client(running.address) as client:
        client.describe()
        futures = cubes(client.with_options(timeout=0.3), 500)
        assert {type(future.exception()) for future in futures} == {gradwire.DeadlineExceededError}
        wait_until(lambda: not in_flight(client))
        gate.open()
        assert_right(cubes(client, 500))


@pytest.mark.slow
def test_killing_a_replica_loses_no_call(streamed):
    with server_process() as one, server_process() as two, gradwire.Client([one.address, two.address]) as client:
        futures = cubes(client, 10_000)
        concurrent.futures.wait(futures[:2000])
        one.kill()
        assert_right(futures)
        assert_right(cubes(client, 10_000))
    assert any(streamed)


@pytest.mark.slow
@pytest.mark.parametrize("blocking", [False, True])
def test_a_server_that_died_while_a_stream_was_idle_died_under_no_call(monkeypatch, blocking):
    monkeypatch.setattr(rpc, "_BUSY_PACK_CALLS", 1)
    monkeypatch.setattr(rpc, "_MIN_STREAM_TIMEOUT", 0)
    monkeypatch.setattr(stream, "_LIFE_SECONDS", 10)
    with server_process() as server, gradwire.Client(server.address) as client:
        client.inverse_grad.future([[1.0]], [[1.0]]).result()  # compiles, under the usual timeout
        client._transport.get()._link.replicas[0].pack_streams.clear()
        method = client.with_options(timeout=1).inverse_grad
        call = method if blocking else lambda *arrays: method.future(*arrays).result()
        assert call([[1.0]], [[-1.0]]) == 1
        server.kill()
        server.wait()
        time.sleep(0.3)
        with pytest.raises(gradwire.UnavailableError, match="Is gradwire-server running"):
            call([[1.0]], [[-1.0]])


@pytest.mark.slow
def test_both_sides_of_a_fork_go_on_and_exit(address):
    result = run_program(
        address,
        """
        def total(futures):
            return sum(future.result().item() for future in futures)
        def flood():
            return [client.inverse_grad.future([[1.0]], [[-1.0]]) for _ in range(3000)]
        for _ in range(5):
            futures = flood()
            if not (child := os.fork()):
                os._exit(total(flood()) != 3000)
            print(total(futures), os.waitpid(child, 0)[1])
        flood()
        """,
    )
    assert (result.returncode, result.stdout.decode()) == (0, "3000.0 0\n" * 5), result.stderr.decode()
