"""Calls without held data visit every replica in turn, whichever route they take."""

import contextlib
import threading

import numpy as np
import pytest

import gradwire
from gradwire._transport import rpc
from tests.support.servers import Gate, Watched, serving, wait_until


def inverse(n):
    return lambda client: (client.inverse_grad, np.eye(n), np.eye(n))


def loss_of_products(n, count):
    def loss(a):
        for _ in range(count):
            a = a @ a
        return a.sum()

    return lambda client: (client.grad(loss, retrace=False), np.eye(n))


CALLS = {
    "cheap": inverse(4),
    "costly": inverse(150),
    "large": inverse(300),
    "short loss": loss_of_products(4, 1),
    "large loss": loss_of_products(300, 1),
    "long loss": loss_of_products(400, 25),
}


@pytest.fixture(scope="module", params=[(2, False), (3, False), (2, True)], ids=str)
def replicas(request, cpu_backend):
    count, shared_memory = request.param
    backends = [Watched(cpu_backend) for _ in range(count)]
    with contextlib.ExitStack() as stack:
        yield {stack.enter_context(serving(each, shared_memory=shared_memory)).address: each for each in backends}


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("kind", CALLS)
def test_calls_one_after_another_are_spread_evenly(replicas, kind, blocking):
    with gradwire.Client(list(replicas)) as client:
        transport, (method, *arguments) = client._transport.get(), CALLS[kind](client)
        wait_until(lambda: transport.reachable() and len(transport._link.replicas_up()) == len(replicas))
        for backend in replicas.values():
            backend.seen.clear()
        for _ in range(6):
            method(*arguments) if blocking else method.future(*arguments).result()
    assert [len(backend.seen) for backend in replicas.values()] == [6 // len(replicas)] * len(replicas)


@pytest.mark.parametrize("kind", ["cheap", "large"])
def test_a_call_that_times_out_has_had_its_turn(cpu_backend, monkeypatch, kind):
    monkeypatch.setattr(rpc, "_STREAM_PAUSE", 0)  # as when the timeout is the longer of the two
    hangs, gate = threading.Event(), Gate(lambda launch: hangs.is_set())
    with (
        serving(Watched(cpu_backend, gate), shared_memory=True) as hung,
        serving(cpu_backend, shared_memory=True) as healthy,
        gradwire.Client([hung.address, healthy.address]) as client,
    ):
        transport = client._transport.get()
        wait_until(lambda: transport.reachable() and len(transport._link.replicas_up()) == 2)
        method, *arguments = CALLS[kind](client.with_options(timeout=1))
        answered = 0
        for call in range(8):
            if call == 4:
                hangs.set()
            with contextlib.suppress(gradwire.DeadlineExceededError):
                method(*arguments)
                answered += hangs.is_set()
        gate.open()
    assert answered == 2
