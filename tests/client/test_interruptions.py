"""Calls end though the job is interrupted or forks, or its link is slow."""

import concurrent.futures
import time

import numpy as np
import pytest

import gradwire
from tests.support.relay import SlowLink, relay
from tests.support.servers import Watched, run_program, server_process, serving


@pytest.mark.slow
def test_a_loop_of_blocking_calls_survives_ctrl_c_after_ctrl_c():
    program = """
        import random, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        step = client.grad(lambda w, data: np.sum(data @ w), retrace=False)
        small, large, y = client.hold(np.ones((9, 2))), np.ones((150_000, 2)), lopsided(200)
        def fresh():
            with client.hold(np.ones((9, 2))) as held:
                return step(np.ones(2), held)[0] == 9
        calls = [
            lambda: step(np.ones(2), small)[0] == 9,
            lambda: step(np.ones(2), large)[0] == len(large),
            lambda: is_inverse_grad(client.inverse_grad(y, y), y),
            lambda: client.describe().device == "cpu",
            fresh,
        ]
        assert all(call() for call in calls)
        for turn in range(1000):
            try:
                # It repeats, since Python drops an exception that lands in a finaliser.
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 4e-3), 0.5)
                while True:
                    assert calls[turn % 5]()
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        print(all(call() for call in calls))
        client.close()
    """
    with server_process() as server:
        result = run_program(server.address, program)
    assert result.stdout == b"True\n", result.stderr.decode()


@pytest.mark.slow
def test_a_job_that_forks_every_second_finishes_a_longer_loss(cpu_backend):
    program = """
        future = client.grad(lambda x: x * x).future(3.0)
        while not future.done():
            time.sleep(1)
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        print(future.result())
    """
    with serving(Watched(cpu_backend, lambda launch: time.sleep(3))) as running:
        result = run_program(running.address, program)
    assert result.stdout == b"6.0\n", result.stderr.decode()


@pytest.mark.deploy
def test_transfers_end_at_a_megabit_a_second_behind_deep_buffers():
    def up(client, size):
        return client.grad(lambda w, data: w * data.sum())(1.0, np.ones(size // 8)) == size // 8

    def down(client, size):
        return client.reduce_grad("sum", gradwire.Spec((size // 8,), "float64"), 1.0).sum() == size // 8

    def transfer(direction, size):
        with gradwire.Client(address, timeout=150) as client:
            return direction(client, size)

    with server_process() as server, relay(server.address, SlowLink(125_000)) as (address, _):
        sizes = [6_000_000] * 2 + [1_900_000] * 2  # in chunks, and in one message
        assert all(concurrent.futures.ThreadPoolExecutor(4).map(transfer, [up, down] * 2, sizes))
