"""Short calls beside long losses, on a real server. The long ones would run for hours, so no test needs a clock."""

import contextlib

import numpy as np
import pytest

import gradwire
from tests.support.servers import metrics_of, server_process, wait_until

pytestmark = pytest.mark.xdist_group("fairness")
EYE, X = np.eye(8), np.linspace(0, 1, 1 << 16)


def iterated(steps):
    def function(x, *data):
        total = sum(each.sum() for each in data)
        return gradwire.scan(lambda y, _: (np.cos(y), None), x + total, None, length=steps)[0].mean()

    return function


ENDLESS, SHORT, FIXED_POINT = iterated(10_000_000), iterated(100), 0.7390851332151607


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (tokens := tmp_path_factory.mktemp("fairness") / "tokens").write_text("first\nsecond\n")
    with server_process("--token-file", tokens, "--metrics-listen", "127.0.0.1:0", "--max-call-work", "1e18") as server:
        yield server


@pytest.fixture
def clients(server):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(gradwire.Client(server.address, token=t, timeout=60)) for t in ("first", "second")]


def launches(server):
    return metrics_of(server).get('gradwire_batch_calls_count{op="evaluate"}', 0)


@contextlib.contextmanager
def endless_calls(server, client, *arguments, count=1):
    before, function = launches(server), client.with_options(timeout=None).function(ENDLESS)
    futures = [function.future(*arguments) for _ in range(count)]
    try:
        wait_until(lambda: launches(server) > before or futures[0].done())
        yield
        assert not any(future.done() for future in futures), futures[0].exception(0)
    finally:
        for future in futures:
            future.cancel()
    wait_until(lambda: metrics_of(server)["gradwire_queued_bytes"] == 0)


@pytest.mark.parametrize("steps", [100, pytest.param(30_000, marks=pytest.mark.slow)], ids=["short", "same lane"])
def test_a_loss_does_not_wait_for_a_longer_one(server, clients, steps):
    with endless_calls(server, clients[0], X):
        for client in clients[::-1]:
            assert client.function(iterated(steps))(X) == pytest.approx(FIXED_POINT)


def test_queued_long_losses_leave_memory_for_small_calls(server, clients):
    x = np.zeros(1_300_000)  # with its two carries, 31 MiB
    with clients[0].hold(x) as held, endless_calls(server, clients[0], held, count=7):
        for client in clients:
            np.testing.assert_array_equal(client.inverse_grad(EYE, EYE), -EYE)


def test_a_short_call_does_not_wait_out_the_long_loss_that_uploaded_their_array(server, clients):
    with clients[0].hold(np.ones(1000)) as held, endless_calls(server, clients[0], X, held):
        assert clients[0].grad(lambda w, data: w * data.sum())(1.0, held) == 1000
