"""The budget of the GPU's memory. The test device refuses any allocation past its capacity."""

import concurrent.futures
import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire_proto.dtypes import contents_of
from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.memory import DoesNotFitError
from gradwire_server.compiler import compile_function
from tests.support.emulator import EmulatedDevice
from tests.support.graphs import traced
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import serving, wait_until

MIB = 1 << 20


@contextlib.contextmanager
def gpu_with(capacity):
    with contextlib.closing(EmulatedDevice(capacity=capacity)) as device:
        backend = CudaBackend(device)
        with serving(backend) as running, gradwire.Client(running.address) as client:
            yield backend, client


def scaled_corner(w, data):
    return w * data[-1]


def test_three_held_arrays_take_turns_where_two_fit():
    with gpu_with(20 * MIB) as (backend, client), contextlib.ExitStack() as holding:
        held = [holding.enter_context(client.hold(np.full(MIB, float(number)))) for number in range(3)]
        # The third evicts the first. The second is then the most recently used, so the first evicts the third.
        for number, uploads in (0, 2), (1, 2), (2, 2), (1, 1), (0, 2), (1, 1):
            backend.gpu.log.clear()
            assert client.grad(scaled_corner)(1.0, held[number]) == number
            assert backend.gpu.log.count("upload") == uploads
        assert backend.budget.copies == 2
        holding.close()
        wait_until(lambda: backend.gpu.memory()[0] == backend.budget.nbytes == 0)


def test_a_single_call_evicts_held_arrays_too():
    with gpu_with(MIB) as (backend, client), client.hold(np.ones(100_000)) as held:
        assert client.grad(scaled_corner)(1.0, held) == 1
        y = lopsided(128)
        assert is_inverse_grad(client.inverse_grad(y, y), y)
        assert backend.budget.copies == 0


def test_what_cannot_fit_alone_is_too_large_and_evicts_nothing():
    with gpu_with(MIB) as (backend, client), client.hold(np.ones(1000)) as held:
        client.grad(scaled_corner)(1.0, held)
        with pytest.raises(gradwire.TooLargeError, match="does not fit in the memory of cuda:0"):
            client.grad(scaled_corner)(1.0, np.ones(MIB // 8))
        assert backend.budget.copies == 1


def test_memory_that_is_held_back_for_a_library_evicts_copies_and_is_not_allocated():
    with gpu_with(MIB) as (backend, client), client.hold(np.ones(MIB // 16)) as held:
        client.grad(scaled_corner)(1.0, held)
        budget = backend.budget
        with pytest.raises(DoesNotFitError):
            budget.lease(256, (), lambda: None, held_back=MIB)
        assert budget.copies == 1
        lease = budget.lease(256, (), lambda: None, held_back=MIB // 2)
        assert (budget.copies, budget.nbytes, backend.gpu.memory()[0]) == (0, 256 + MIB // 2, 256)
        budget.release(lease)
        assert budget.nbytes == 0


def test_a_batch_that_does_not_fit_is_split():
    y = np.arange(40.0 * 144).reshape(40, 12, 12)
    with gpu_with(3 * 6 * y[0].nbytes) as (backend, client):
        assert_array_equal(client.inverse_grad(y, y), -y.mT @ y @ y.mT)
        assert backend.gpu.launches == ["inverse_grad"] * 8


def test_runs_that_fit_one_at_a_time_wait_for_each_other():
    x = np.arange(10_000.0)
    with contextlib.closing(EmulatedDevice(capacity=3 * x.nbytes)) as device:
        backend = CudaBackend(device)
        loaded = backend.load(compile_function(traced(lambda x: x + x, [x]), backend.target))

        def run(scale):
            run = ProgramRun(loaded, [contents_of(scale * x)], lambda: None)
            assert_array_equal(np.frombuffer(backend.runner(urgent=False).run_program(run)[0]), 2 * scale * x)

        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(run, range(8)))
        assert backend.budget.nbytes == 0


def test_when_a_library_runs_out_held_arrays_go_and_the_call_is_retried(monkeypatch):
    with gpu_with(MIB) as (backend, client), client.hold(np.ones(1000)) as held:
        client.grad(scaled_corner)(1.0, held)
        gemm, y = backend.gpu.binding.dgemm, lopsided(40)

        def needy_gemm(*arguments):
            if backend.budget.copies:
                raise MemoryError("CUBLAS_STATUS_ALLOC_FAILED")
            gemm(*arguments)

        monkeypatch.setattr(backend.gpu.binding, "dgemm", needy_gemm)
        assert is_inverse_grad(client.inverse_grad(y, y), y)
        assert backend.budget.copies == 0


def test_a_sum_over_all_pairs_runs_in_tiles_that_fit():
    x = np.random.default_rng(0).standard_normal((400, 2))

    def loss(x):
        return np.sum(np.exp(-np.sum((x[:, None] - x) ** 2, axis=-1)))

    apart = x[:, None] - x
    expected = -4 * np.sum(apart * np.exp(-np.sum(apart**2, axis=-1, keepdims=True)), axis=1)
    with gpu_with(MIB) as (_, client):
        assert_allclose(client.grad(loss)(x), expected, atol=1e-10)


@contextlib.contextmanager
def counting_transfers(device):
    """Yields the sizes of all copies between the host and the device."""
    sizes = []

    def counted(copy):
        return lambda *arguments: sizes.append(arguments[0].nbytes) or copy(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        for name in "upload", "download", "read", "write":
            patch.setattr(device, name, counted(getattr(device, name)))
        yield sizes


def advance(state, x):
    return state + x, state[-1]


def test_a_loops_state_stays_on_the_device_in_the_room_of_two():
    with gpu_with(2 * MIB + 16384) as (backend, client):
        step = client.function(advance, retrace=False, hold=0)
        state, _ = step(np.zeros(MIB // 8), 1.0)
        with counting_transfers(backend.gpu) as sizes:
            for number in range(1, 10):
                state, last = step(state, 1.0)
                assert last == number
        assert max(sizes) < 4096
        assert_array_equal(state, 10)
        assert backend.budget.copies == 1
        state.close()
        wait_until(lambda: backend.gpu.memory()[0] == backend.budget.nbytes == 0)


def test_under_pressure_a_result_moves_to_the_host_and_is_not_computed_again():
    with gpu_with(3 * MIB + 16384) as (backend, client):
        step = client.function(advance, retrace=False, hold=0)
        states = [step(np.zeros(MIB // 8), float(number))[0] for number in range(4)]
        assert backend.budget.copies == 2
        backend.gpu.log.clear()
        assert_array_equal(np.mean(client.fetch(states), axis=1), range(4))
        assert backend.gpu.launches == []
        assert step(states[1], 1.0)[1] == 1


def test_a_call_that_fails_or_does_not_fit_leaves_no_results_on_the_device():
    with gpu_with(MIB) as (backend, client):
        with pytest.raises(gradwire.OutOfRangeError):
            client.function(lambda x, i: x[i], hold=True)(np.ones(3), np.array([3]))
        with pytest.raises(gradwire.TooLargeError, match="does not fit"):
            client.function(advance, hold=0)(np.ones(MIB // 12), 1.0)
        wait_until(lambda: backend.gpu.memory()[0] == backend.budget.nbytes == 0)
