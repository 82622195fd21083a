"""Batching, splitting and isolation, seen from the launches that reach the back end."""

import contextlib
import threading
import time
from functools import partial

import numpy as np
import pytest
import scipy.special

import gradwire
from gradwire_graph.plans import plan_call
from gradwire_server.backends.base import MAX_BATCH_BYTES, DeviceLostError
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.cache import Cache
from gradwire_server.engine.compiled import compile_gradient
from gradwire_server.engine.engine import Engine
from gradwire_server.engine.job import Job
from gradwire_server.rpc import service
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import Gate, Queue, Watched, serving, wait_until

BACKEND = CpuBackend(threads=3)


def job(op, backend=BACKEND, **arrays):
    plan = plan_call(op, tuple((name, array.shape, array.dtype) for name, array in arrays.items()), ())
    contents = {name: array.tobytes() for name, array in arrays.items()}
    return Job(plan, compile_gradient(backend, plan), contents, lambda: None)


def sheared(scale, *shape):
    """Not symmetric, so that a wrong transpose shows."""
    return np.broadcast_to(scale * (np.eye(shape[-1]) + np.eye(shape[-1], k=1)), shape).copy()


def inverse_job(scale, *shape, **options):
    return job("inverse_grad", out=sheared(scale, *shape), out_grad=sheared(1, *shape), **options)


def is_right(job, scale):
    shape = job.plan.results[0].shape
    y, g = sheared(scale, *shape[-2:]), sheared(1, *shape[-2:])
    return job.error is None and np.all(np.frombuffer(job.results[0]).reshape(shape) == -y.T @ g @ y.T)


def engine_for(backend):
    return Engine(backend, Cache(1 << 20))


def run(backend, jobs):
    """All are queued before any starts."""
    engine = engine_for(backend)
    engine.submit(jobs)
    engine.close()
    assert all(each.done for each in jobs)


def item_shape(launch):
    return launch.program.executable.outputs[0].shape


@pytest.fixture
def backend():
    return Watched(BACKEND)


def test_64_queued_calls_of_two_alternating_shapes_run_as_two_launches_and_one_fails_alone(backend):
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.standard_normal([(5, 3), (4, 4)][index % 2])) for index in range(64)]
    factors[21].R[1, 1] = 0

    with serving(backend) as running, contextlib.ExitStack() as stack:
        # A client has two messages in flight, so this takes several.
        clients = [stack.enter_context(gradwire.Client(running.address)) for _ in range(32)]
        calls = [partial(clients[index // 2].qr_grad.future, q, r, q, r) for index, (q, r) in enumerate(factors)]
        futures = Queue(running).run(calls)

        launches = sorted((item_shape(launch), launch.items) for launch in backend.seen)
        assert launches == [((4, 4), 32), ((5, 3), 32)]
        with pytest.raises(gradwire.NotDifferentiableError, match=r"qr_grad: the matrix .* pivot 1"):
            futures[21].result()
        for index, (q, r) in enumerate(factors):
            if index != 21:
                np.testing.assert_allclose(futures[index].result(), clients[0].qr_grad(q, r, q, r), atol=1e-12)


def test_calls_with_different_batch_dimensions_share_a_launch(backend):
    jobs = [inverse_job(1, 3, 3), inverse_job(2, 5, 3, 3), inverse_job(3, 2, 2, 3, 3)]
    run(backend, jobs)
    assert [launch.items for launch in backend.seen] == [10]
    assert all(is_right(each, scale) for scale, each in enumerate(jobs, start=1))


def test_calls_that_differ_in_dtype_or_absent_cotangent_do_not(backend):
    eye = np.eye(2)
    arguments = [{"q_grad": eye}, {"r_grad": eye}, {"r_grad": eye.astype("f")}, {"q_grad": eye}]
    run(backend, [job("qr_grad", q=eye, r=eye, **each) for each in arguments])
    assert sorted(launch.items for launch in backend.seen) == [1, 1, 2]


def test_a_lone_call_runs_while_nothing_else_comes(backend):
    engine = engine_for(backend)
    engine.submit([lone := inverse_job(2, 2, 2)])
    wait_until(lambda: lone.done)
    assert is_right(lone, 2)
    engine.close()


def test_trivial_calls_share_a_launch_on_the_submitters_thread(backend):
    backend.trivial_work = 1 << 20
    engine, jobs = engine_for(backend), [inverse_job(scale, 2, 2) for scale in range(5)]
    assert all(engine.submit([each]) for each in jobs)
    launches = []  # a worker may start the large job at any moment
    backend.before = lambda launch: launches.append((threading.get_ident(), launch.items))
    assert not engine.submit([large := inverse_job(1, 200, 200)])
    engine.run_trivial()
    assert [items for thread, items in launches if thread == threading.get_ident()] == [5]
    assert all(is_right(each, scale) for scale, each in enumerate(jobs))
    assert not large.done


def test_a_longer_call_stays_on_the_event_loop_only_while_it_is_quick_and_its_client_is_alone(backend, monkeypatch):
    def on_a_worker(client):
        assert (client.inverse_grad(np.eye(20), np.eye(20)) == -np.eye(20)).all()
        return threads[-1] == "lane"

    threads, backend.trivial_work = [], 1 << 12
    backend.before = note = lambda launch: threads.append(threading.current_thread().name)
    monkeypatch.setattr(service, "_QUIET_SECONDS", 0)
    with serving(backend) as running, gradwire.Client(running.address) as one, gradwire.Client(running.address) as two:
        on_a_worker(two)
        wait_until(lambda: not on_a_worker(one))
        backend.before = lambda launch: note(launch) or time.sleep(0.01)
        on_a_worker(one)
        assert on_a_worker(one)  # since it was slow last time
        backend.before = note
        monkeypatch.setattr(service, "_QUIET_SECONDS", 60)
        assert [on_a_worker(client) for client in (two, one, one)] == [True] * 3


@pytest.mark.parametrize(
    ("function", "shape", "on_a_worker"),
    [
        (np.exp, (5000,), False),
        (lambda x: scipy.special.gammaincinv(2.5, x), (50,), False),
        (lambda x: scipy.special.gammaincinv(2.5, x), (5000,), True),
        (lambda x: np.linalg.svd(x, compute_uv=False), (200, 6, 6), True),
    ],
    ids=["exp", "few_special", "many_special", "svd"],
)
def test_a_slow_function_of_a_small_array_keeps_off_the_event_loop(backend, monkeypatch, function, shape, on_a_worker):
    threads, backend.trivial_work = [], 1 << 20
    backend.before = lambda launch: threads.append(threading.current_thread().name)
    monkeypatch.setattr(service, "_QUIET_SECONDS", np.inf)
    x = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    with serving(backend) as running, gradwire.Client(running.address) as client:
        np.testing.assert_allclose(client.function(lambda x: function(x))(x), function(x), rtol=1e-10)
    assert [name == "lane" for name in threads] == [on_a_worker]


def test_an_oversized_batch_and_an_oversized_call_are_split(backend):
    jobs = [inverse_job(scale, 30_000, 4, 4) for scale in range(1, 6)] + [inverse_job(6, 200_000, 4, 4)]
    run(backend, jobs)
    assert all(is_right(each, scale) for scale, each in enumerate(jobs, start=1))
    assert len(backend.seen) == 4
    assert max(sum(map(len, launch.inputs)) for launch in backend.seen) <= MAX_BATCH_BYTES


def test_a_fault_in_a_later_part_has_its_index_in_the_whole_call(backend):
    eye = np.broadcast_to(np.eye(4), (200_000, 4, 4))
    r = eye.copy()
    r[150_000, 2, 2] = 0
    run(backend, [split := job("qr_grad", q=eye.copy(), r=r)])
    assert len(backend.seen) > 1
    assert "matrix [150000]" in str(split.error)


def test_long_calls_do_not_hold_up_short_ones(backend):
    backend.before = gate = Gate(lambda launch: item_shape(launch)[0] >= 600)
    small, medium, large = map(lopsided, (4, 150, 600))
    with serving(backend) as running, gradwire.Client(running.address, timeout=30) as client:
        long_calls = [client.inverse_grad.future(large, large) for _ in range(12)]
        assert gate.reached.wait(30)
        for y in (small, medium):
            assert is_inverse_grad(client.inverse_grad(y, y), y)
        assert not any(future.done() for future in long_calls)
        gate.open()
        assert all(is_inverse_grad(future.result(), large) for future in long_calls)


def test_a_crash_in_one_call_spares_its_batch_and_leaks_nothing(backend, caplog):
    def crash_on_seven(launch):
        if (np.frombuffer(launch.inputs[0]) == 7).any():
            raise RuntimeError("/secret/path")

    backend.before = crash_on_seven
    run(backend, jobs := [inverse_job(scale, 2, 2) for scale in range(12)])
    assert [scale for scale, each in enumerate(jobs) if not is_right(each, scale)] == [7]
    assert type(jobs[7].error) is gradwire.InternalError
    assert "secret" not in str(jobs[7].error)
    assert "/secret/path" in caplog.text


@pytest.mark.parametrize("room", [3, 0])
def test_running_out_of_memory_splits_the_batch(backend, room):
    def limit(launch):
        if launch.items > room:
            raise MemoryError

    backend.before = limit
    run(backend, jobs := [inverse_job(1, 2, 2), inverse_job(2, 11, 2, 2), inverse_job(3, 2, 2)])
    if room:
        assert all(is_right(each, scale) for scale, each in enumerate(jobs, start=1))
    else:
        assert {type(each.error) for each in jobs} == {gradwire.TooLargeError}


def test_expired_and_abandoned_calls_are_not_computed(backend):
    jobs = [inverse_job(scale, 2, 2) for scale in range(3)]
    jobs[0].deadline = time.monotonic() - 1
    jobs[1].abandon()
    run(backend, jobs)
    assert [launch.items for launch in backend.seen] == [1]
    assert [type(each.error) for each in jobs[:2]] == [gradwire.DeadlineExceededError] * 2
    assert is_right(jobs[2], 2)


def test_a_lost_device_ends_the_server_with_a_failure(backend):
    def lose(launch):
        raise DeviceLostError("illegal address")

    backend.before = lose
    with serving(backend) as running, gradwire.Client(running.address, timeout=1) as client:
        with pytest.raises(gradwire.UnavailableError):
            client.inverse_grad([[1.0]], [[1.0]])
        assert running.status.result(timeout=30) == 1


@pytest.mark.cuda
@pytest.mark.slow
def test_on_cuda_a_batch_is_one_upload_and_one_download(emulated_device):
    backend = CudaBackend(emulated_device)
    jobs = [inverse_job(scale, 3, 3, backend=backend) for scale in range(30)]
    emulated_device.log.clear()
    run(backend, jobs)
    assert [each for each in emulated_device.log if each in ("upload", "download")] == ["upload", "download"]
    assert all(is_right(each, scale) for scale, each in enumerate(jobs))
