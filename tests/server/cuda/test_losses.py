"""The benchmark's losses through a server, and the work that the back end leaves to the CPU."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
import losses
from gradwire_server.backends.cuda import CudaBackend
from loss_service import NUMPY, check
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import serving

pytestmark = pytest.mark.cuda

# With the most launches that a step may take. Two of them find out whether the gradient is finite.
QUICK = {"gp_cholesky": 35, "gp_textbook": 35, "logistic": 4}


def problem_named(name, length):
    return next(each for each in losses.problems(lambda cpu, cuda: length) if each.loss.__name__ == name)


def step(client, problem):
    return client.value_and_grad(functools.partial(problem.loss, NUMPY))(*problem.arrays)


@pytest.mark.parametrize(
    "name",
    [pytest.param(loss.__name__, marks=[pytest.mark.slow] * (loss.__name__ not in QUICK)) for loss in losses.LOSSES],
)
def test_a_loss_agrees_with_the_cpu(backend, client, name):
    problem = problem_named(name, 37)
    with serving(backend) as running, gradwire.Client(running.address) as gpu:
        for found, expected in zip(step(gpu, problem), step(client, problem), strict=True):
            check(name, found, [expected])


@pytest.mark.parametrize(("name", "most"), QUICK.items())
def test_a_step_takes_few_launches_and_another_size_compiles_nothing(emulated_device, name, most):
    """Library routines and fills count as launches."""
    with serving(CudaBackend(emulated_device)) as running, gradwire.Client(running.address) as gpu:
        for length, builds in (100, 1), (119, 0):
            emulated_device.log.clear()
            emulated_device.built.clear()
            step(gpu, problem_named(name, length))
            assert 0 < len(emulated_device.launches) <= most
            assert [emulated_device.log.count(each) for each in ("upload", "download", "wait")] == [1, 1, 1]
            assert [source.file for source in emulated_device.built].count("generated.cuh") == builds


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    ("product", "a_shape", "b_shape"),
    [
        (lambda a, b: a @ b, (20, 16_384), (16_384, 3)),
        (lambda a, b: a.T @ b.T, (20_003, 3), (20, 20_003)),
        (lambda a, b: a[5:] @ b[:, 1:], (20_010,), (20_005, 21)),
        (lambda a, b: (a.mT @ b[:, 7:]).mT, (3, 17_001, 20), (3, 17_008, 2)),
        (lambda a, b: a @ b, (2, 20, 17_001), (17_001,)),
    ],
)
def test_a_long_sum_in_a_product_is_cut_into_runs(emulated_device, product, a_shape, b_shape, dtype):
    rng, unit = np.random.default_rng(0), dtype(1 + 1j if dtype is np.complex64 else 1)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) * unit for shape in (a_shape, b_shape))
    with serving(CudaBackend(emulated_device)) as running, gradwire.Client(running.address) as gpu:
        emulated_device.log.clear()
        assert_array_equal(gpu.function(product)(a, b), product(a, b), strict=True)
    assert "add_runs" in emulated_device.launches


def test_a_float32_loss_is_not_widened(emulated_device):
    emulated_device.log.clear()
    emulated_device.built.clear()
    with serving(CudaBackend(emulated_device)) as running, gradwire.Client(running.address) as gpu:
        step(gpu, problem_named("logistic", 100))
    (source,) = emulated_device.built
    assert "float" in source.text
    assert "double" not in source.text
    assert not any("gemm" in name for name in emulated_device.launches)


@pytest.fixture
def with_cpu(emulated_device, cpu_backend):
    """A back end as `open_gpu` leaves it, and a client of it."""
    backend = CudaBackend(emulated_device)
    backend.cpu = cpu_backend
    emulated_device.log.clear()
    with serving(backend) as running, gradwire.Client(running.address) as client:
        yield client


@pytest.mark.parametrize(("size", "on_device"), [(10, False), (100_000, True)])
def test_a_loss_too_small_to_repay_its_launches_runs_on_the_cpu(emulated_device, with_cpu, size, on_device):
    x = np.linspace(0, 1, size)
    assert_allclose(with_cpu.grad(lambda x: np.sum(np.sin(x)))(x), np.cos(x))
    assert bool(emulated_device.launches) == on_device


def test_a_short_call_builds_no_kernel_and_a_long_one_of_the_same_items_takes_the_gpu(emulated_device, with_cpu):
    for count, on_device in (2, False), (1500, True), (3, False):
        y = np.broadcast_to(lopsided(12), (count, 12, 12))
        emulated_device.log.clear()
        emulated_device.built.clear()
        assert is_inverse_grad(with_cpu.inverse_grad(y, y), y)
        assert (bool(emulated_device.built), emulated_device.launches) == (on_device, ["inverse_grad"] * on_device)


def test_results_pass_between_programs_on_the_gpu_and_on_its_cpu(emulated_device, with_cpu):
    y = np.broadcast_to(lopsided(12), (1500, 12, 12))
    on_cpu = with_cpu.function(np.negative, hold=True)(np.ones(()))
    emulated_device.log.clear()
    on_gpu, corner = with_cpu.function(lambda y, s: (np.tanh(y @ y) * s, y[0, 0, 0] * s), hold=True)(y, on_cpu)
    assert emulated_device.launches
    emulated_device.log.clear()
    assert with_cpu.function(np.negative)(corner) == y[0, 0, 0]
    assert not emulated_device.launches
    assert_allclose(on_gpu, -np.tanh(y @ y))
