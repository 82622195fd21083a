"""Queued calls of one program share a launch, and nothing else."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire_proto import framing
from gradwire_proto.v1 import service_pb2 as pb
from tests.support.servers import Queue, serving

RNG = np.random.default_rng(0)
X, WS = RNG.standard_normal((3000, 3)), RNG.standard_normal((64, 3, 3)) + 3 * np.eye(3)


def loss(w, x, scale):
    return scale * np.sum(np.sin(x @ np.linalg.inv(w)))


def right(w, x, scale):
    inverse = np.linalg.inv(w)
    return loss(w, x, scale), -scale * inverse.T @ x.T @ np.cos(x @ inverse) @ inverse.T


@pytest.fixture
def shared(target, tmp_path):
    """A queue, and 32 clients with a token each. One client has at most two messages in flight."""
    (tmp_path / "tokens").write_text("".join(f"token-{index}\n" for index in range(32)))
    with serving(target.backend, token_file=tmp_path / "tokens") as running, contextlib.ExitStack() as stack:
        yield (
            Queue(running),
            lambda token: stack.enter_context(gradwire.Client(running.address, token=f"token-{token}")),
        )


def prepared(client, data):
    step = client.value_and_grad(loss, retrace=False)
    step(WS[0], data, 1.0)
    return step


def test_64_calls_share_launches_though_one_is_singular(shared):
    queue, connect = shared
    clients = [connect(0) for _ in range(64)]
    data, ws = clients[0].hold(X), WS.copy()
    ws[21], ws[40, 0, 0] = 0, np.nan
    steps = [prepared(client, data) for client in clients]
    calls = [lambda i=i: steps[i].future(ws[i], data, 1.0 + i) for i in range(64)]

    # The first time, the batch's program is yet to be compiled. Later, only the calls nearest the failure run alone.
    for largest_launch, most_alone in (1, 64), (64, 8):
        futures = queue.run(calls)
        assert max(queue.launches) == largest_launch
        assert queue.launches.count(1) <= most_alone
        assert isinstance(error := futures[21].exception(), gradwire.NotDifferentiableError)
        assert "np.linalg.inv(w)" in str(error)
        assert np.isnan(futures[40].result()[0])
        for index in set(range(64)) - {21, 40}:
            for got, expected in zip(futures[index].result(), right(ws[index], X, 1.0 + index), strict=True):
                assert_allclose(got, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("rows", "launches"), [(10, [8]), (3000, [1] * 8)])
def test_each_client_gets_the_results_of_its_own_held_data(shared, rows, launches):
    queue, connect = shared
    clients, calls = [connect(index) for index in range(8)], []
    for index, client in enumerate(clients):
        data = client.hold(X[:rows] + index)
        calls.append(lambda step=prepared(client, data), data=data: step.future(WS[0], data, 1.0))  # noqa: B008
    queue.run(calls)
    for index, future in enumerate(queue.run(calls)):
        assert_allclose(future.result()[1], right(WS[0], X[:rows] + index, 1.0)[1], rtol=1e-10, atol=1e-10)
    assert queue.launches == launches


def test_one_program_serves_batches_of_any_length(shared):
    queue, connect = shared
    clients = [connect(index) for index in range(23)]
    steps = [client.grad(lambda w: np.sum(np.sin(w @ w)), retrace=False) for client in clients]
    calls = [lambda i=i: steps[i].future(WS[i]) for i in range(23)]
    queue.run(calls[:4])
    for length in 5, 23, 11:
        futures = queue.run(calls[:length])
        assert queue.launches == [length]
        for w, future in zip(WS, futures, strict=False):
            assert_allclose(future.result(), np.cos(w @ w) @ w.T + w.T @ np.cos(w @ w), rtol=1e-10, atol=1e-10)


def test_futures_travel_together_and_recover_together(cpu_backend):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        data = client.hold(X)
        step = prepared(client, data)
        # The server forgets the array behind the client's back.
        running.server.held.holdings.cache.drop(b"digest " + data._key)
        assert running.server.held.nbytes == 0
        for w, future in [(w, step.future(w, data, 1.0)) for w in WS]:
            assert_allclose(future.result()[1], right(w, X, 1.0)[1], rtol=1e-10, atol=1e-10)


def test_calls_that_repeat_a_program_each_keep_their_own_data_and_timeout(cpu_backend):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        held = [client.hold(X), client.hold(X + 1)]
        step = prepared(client, held[0])
        step(WS[0], held[1], 1.0)
        transport, chosen = client._transport.get(), [0, 0, 0, 1, 1, 0, 0, 0]
        message = b""
        for at, which in enumerate(chosen):
            request = step._build(client, WS[at], held[which], 1.0 + at)
            call = transport._holding.short_message(request, transport._link.replicas[0])
            message += framing.call_header(1, len(call), {2: -1.0, 6: 1e-9}.get(at, 30.0)) + call
        reply = transport._link.replicas[0].compute(message, timeout=60, metadata=transport._link.metadata)
    results = pb.ComputeResponse.FromString(reply).results
    failures = {at: result.error.reason for at, result in enumerate(results) if result.HasField("error")}
    assert failures == {2: pb.REASON_INVALID_ARGUMENT, 6: pb.REASON_DEADLINE_EXCEEDED}
    for at in set(range(len(chosen))) - set(failures):
        assert_allclose(np.frombuffer(results[at].tensors[1].data), right(WS[at], X + chosen[at], 1.0 + at)[1].ravel())
