"""How calls travel: packed, chunked, from many threads and processes, and against the clock."""

import asyncio
import concurrent.futures
import gc
import itertools
import linecache
import pickle
import sys
import time
import tracemalloc

import numpy as np
import pytest

import gradwire
from gradwire_server.host import usable_memory
from gradwire_server.rpc.service import Service
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import Gate, Watched, run_program, server_process, serving, wait_until


def cube(client, value):
    return client.inverse_grad.future([[float(value)]], [[-float(value)]])


@pytest.fixture
def held(cpu_backend):
    """A client of a server that computes nothing until `gate` is opened."""
    backend = Watched(cpu_backend, gate := Gate())
    with serving(backend) as running, gradwire.Client(running.address) as client:
        yield client, gate, backend
        gate.open()


@pytest.fixture
def messages(monkeypatch):
    """How many calls each RPC brought to a server of this process."""
    counts, run = [], Service._run
    monkeypatch.setattr(
        Service, "_run", lambda self, calls, *rest: counts.append(len(calls)) or run(self, calls, *rest)
    )
    return counts


def test_pending_small_calls_share_a_message_and_costly_ones_do_not(held, messages):
    client, gate, _ = held
    futures = []
    for value in range(3):
        futures.append(cube(client, value))
        wait_until(lambda: len(messages) == len(futures))
    futures += [cube(client, value) for value in range(3, 100)]
    y = lopsided(200)
    costly = [client.inverse_grad.future(y, y) for _ in range(3)]
    wait_until(lambda: len(messages) == 6)
    gate.open()
    assert [future.result().item() for future in futures] == [value**3 for value in range(100)]
    assert all(is_inverse_grad(future.result(), y) for future in costly)
    assert messages == [1, 1, 1, 1, 1, 1, 97]


def test_threads_share_a_client(client):
    def work(thread):
        y = thread * lopsided([2, 150, 400][thread % 3])
        return all(is_inverse_grad(client.inverse_grad(y, y), y) for _ in range(20))

    assert all(concurrent.futures.ThreadPoolExecutor(12).map(work, range(24)))


def test_aio_calls_run_together(client):
    async def main():
        return await asyncio.gather(*(client.inverse_grad.aio([[value]], [[-value]]) for value in np.arange(500.0)))

    assert np.ravel(asyncio.run(main())).tolist() == [value**3 for value in range(500)]


def test_a_callback_may_make_a_blocking_call(client):
    seen = []
    for value in range(50):
        cube(client, value).add_done_callback(lambda done: seen.append(client.inverse_grad([[1.0]], done.result())))
    wait_until(lambda: len(seen) == 50)
    assert sorted(-each.item() for each in seen) == [value**3 for value in range(50)]


def test_a_callback_may_wait_for_a_call_that_shared_its_message(held):
    client, gate, _ = held
    futures, seen = [cube(client, value) for value in range(50)], []
    futures[20].add_done_callback(lambda _: seen.append(futures[30].result(timeout=30).item()))
    gate.open()
    wait_until(lambda: seen)
    assert seen == [30**3]


def test_a_kept_future_holds_little_but_its_result(client):
    y = np.eye(200)
    client.inverse_grad(y, y)
    tracemalloc.start()
    futures = [client.inverse_grad.future(y, y) for _ in range(50)]
    concurrent.futures.wait(futures)
    try:
        wait_until(lambda: gc.collect() >= 0 and tracemalloc.get_traced_memory()[0] < 1.3 * 50 * y.nbytes)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("n", [1, 200], ids=["bare", "alone"])
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_ctrl_c_at_any_line_of_a_call_leaves_the_client_working(client, n, interrupt):
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, argument):
            # Python runs no signal handler between a `with` block's last line and its lock's release.
            leaving = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if event == "line" and not leaving and next(lines) == line:
                raise interrupt
            return trace if frame.f_globals["__name__"].startswith("gradwire.") else None

        return trace

    client, y = client.with_options(timeout=10), lopsided(n)
    client.describe()
    for line in itertools.count():
        sys.settrace(interrupt_at(line))
        try:
            client.inverse_grad(y, y)
            break
        except interrupt:
            assert is_inverse_grad(client.inverse_grad.future(y, y).result(timeout=30), y)
        finally:
            sys.settrace(None)
    assert line > 30
    client.with_options(connect_timeout=0.01).close()


def test_a_small_call_with_a_large_result_is_chunked(client):
    dx = client.reduce_grad("sum", gradwire.Spec((3, 10_000_000), "float32"), [1, 2, 3], axis=1)
    assert (dx == [[1], [2], [3]]).all()


@pytest.mark.skipif(usable_memory() < 15e9, reason="needs 15 GB of memory")
@pytest.mark.slow
def test_inputs_and_results_past_two_gib():
    n = 46_500
    g = np.empty((n, n), np.uint8)
    g[:] = row = np.arange(n) % 255 + 1
    assert g.nbytes > 2**31
    with server_process() as server, gradwire.Client(server.address) as client:
        dx = client.fill_diagonal_grad(g)
    assert not dx.diagonal().any()
    np.fill_diagonal(dx, row)
    assert all(np.array_equal(dx[start : start + 500], g[start : start + 500]) for start in range(0, n, 500))


@pytest.mark.parametrize("n", [1, 200, 600], ids=["packed", "alone", "chunked"])
def test_a_call_that_a_server_took_times_out(held, n):
    client, gate, _ = held
    client.describe()
    with pytest.raises(
        gradwire.DeadlineExceededError, match=r"inverse_grad: no result from 127.* within 0.3 s"
    ) as late:
        client.with_options(timeout=0.3).inverse_grad(np.eye(n), np.eye(n))
    assert isinstance(late.value, TimeoutError)
    gate.open()
    assert cube(client, 2).result() == 8


def test_a_queued_call_times_out_by_its_own_clock(held):
    client, gate, _ = held
    patient = [cube(client, value) for value in range(600)]
    assert gate.reached.wait(30)
    assert isinstance(cube(client.with_options(timeout=0.2), 1).exception(timeout=30), gradwire.DeadlineExceededError)
    assert not any(future.done() for future in patient)
    gate.open()
    assert [future.result().item() for future in patient] == [value**3 for value in range(600)]


@pytest.mark.parametrize("n", [1, 200, 600], ids=["packed", "alone", "chunked"])
def test_a_cancelled_call_harms_no_other(held, n):
    client, gate, _ = held
    y = lopsided(n)
    futures = [client.inverse_grad.future(y, y) for _ in range(4)]
    assert gate.reached.wait(30)
    assert all(future.cancel() for future in futures[::2])
    assert concurrent.futures.wait(futures[::2], timeout=30).not_done == set()
    gate.open()
    assert all(is_inverse_grad(future.result(), y) for future in futures[1::2])


def test_close_lets_calls_finish_and_refuses_new_ones(address):
    with gradwire.Client(address) as client:
        futures = [cube(client, value) for value in range(300)]
    assert [future.result(timeout=0).item() for future in futures] == [value**3 for value in range(300)]
    with pytest.raises(gradwire.UnavailableError, match="closed"):
        cube(client, 1).result()


def test_close_fails_the_calls_that_do_not_finish(held):
    client, gate, _ = held
    futures = [client.inverse_grad.future(np.eye(n), np.eye(n)) for n in (1, 200, 600)]
    assert gate.reached.wait(30)
    client.with_options(connect_timeout=0.1).close()
    for future in futures:
        with pytest.raises(gradwire.UnavailableError, match="closed"):
            future.result(timeout=30)


def test_a_client_and_its_methods_pickle_as_their_settings(client):
    client.describe()
    assert pickle.loads(pickle.dumps(client.inverse_grad))([[2.0]], [[1.0]]) == -4
    assert pickle.loads(pickle.dumps(client.with_options(timeout=7)))._timeouts.total == 7


@pytest.mark.parametrize("busy", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["idle", "busy"])
def test_a_client_works_on_both_sides_of_a_fork(address, busy):
    result = run_program(
        address,
        f"""
        import multiprocessing
        # Found now, since a fork beside a thread that is in BLAS may hang.
        problems = [(y, -y.T @ y @ y.T) for y in map(lopsided, (2, 200, 600))]
        def work(value):
            for y, right in problems:
                assert (client.inverse_grad(y, value * y) == value * right).all()
                assert (client.inverse_grad.future(y, value * y).result() == value * right).all()
            return value
        def keep_busy():
            while not stop.is_set():
                done.append(work(1))
        stop, done = threading.Event(), []
        work(1)
        threads = [threading.Thread(target=keep_busy) for _ in range(2 * {busy})]
        for thread in threads: thread.start()
        for _ in range(3):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(pool.map_async(work, [2, 3]).get(60), work(4))
        stop.set()
        for thread in threads: thread.join()
        """,
    )
    assert result.stdout.decode() == "[2, 3] 4\n" * 3, result.stderr.decode()
    assert b"Traceback" not in result.stderr


@pytest.mark.slow
def test_a_long_call_survives_a_fork(cpu_backend):
    with serving(Watched(cpu_backend, lambda launch: time.sleep(1.5))) as running:
        program = """
            client.describe()
            futures = [client.inverse_grad.future(np.eye(n), np.eye(n)) for n in (1, 600)]
            time.sleep(0.2)
            if os.fork() == 0:
                os._exit(int(client.describe().device != "cpu"))
            print(os.wait()[1], [int(np.trace(future.result())) for future in futures])
        """
        result = run_program(running.address, program)
    assert result.stdout == b"0 [-1, -600]\n", result.stderr.decode()
    assert b"skipping fork() handlers" not in result.stderr


def test_calls_in_flight_do_not_hold_up_an_exit(held):
    address = repr(held[0]).split("'")[1]
    program = "client.describe(); futures = [client.inverse_grad.future(np.eye(n), np.eye(n)) for n in (1, 200, 600)]"
    result = run_program(address, program)
    assert (result.returncode, result.stderr) == (0, b"")
