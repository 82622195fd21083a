"""Transfers, failures and the self-check: on the GPU if there is one, else on the test device."""

import concurrent.futures

import numpy as np
import pytest

import gradwire
from gradwire_server.backends.base import DeviceError
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.selfcheck import self_check
from gradwire_server.backends.cuda.sources import MODULES
from tests.support.servers import server_process, serving

pytestmark = pytest.mark.cuda


def test_the_self_check_passes_and_launches_every_kernel(cuda_device, monkeypatch):
    launched, launch = set(), cuda_device.launch
    monkeypatch.setattr(cuda_device, "launch", lambda *args: (launched.add(args[:2]), launch(*args)))
    self_check(CudaBackend(cuda_device))
    assert launched == {(module, kernel) for module in MODULES for kernel in module.kernels}


def test_the_self_check_names_a_wrong_result(cuda_device, monkeypatch):
    gemm = cuda_device.blas.gemm
    monkeypatch.setattr(
        cuda_device.blas, "gemm", lambda *args, **kw: gemm(*args, **kw | {"alpha": kw["alpha"] * 1.0002})
    )
    with pytest.raises(DeviceError, match=r"self-check: inverse_grad\(out=float32"):
        self_check(CudaBackend(cuda_device))


@pytest.mark.parametrize("n", [3, 17, 40])
def test_batches_larger_than_the_pinned_buffers_go_through_them_in_turns(cuda_device, client, n):
    q, r = np.linalg.qr(np.random.default_rng(0).standard_normal((12, 5, n, n)))
    with serving(CudaBackend(cuda_device, pinned_bytes=1000)) as running, gradwire.Client(running.address) as gpu:
        futures = [gpu.qr_grad.future(q[index], r[index], r[index], q[index]) for index in range(12)]
        np.testing.assert_allclose([each.result() for each in futures], client.qr_grad(q, r, r, q), atol=1e-9)


def test_lanes_work_side_by_side(cuda_device):
    def call(index):
        y = index * np.eye([4, 300, 20, 700][index % 4], dtype=np.float32)
        return np.array_equal(gpu.inverse_grad(y, y), -(y**3))

    with serving(CudaBackend(cuda_device)) as running, gradwire.Client(running.address) as gpu:
        assert all(concurrent.futures.ThreadPoolExecutor(8).map(call, range(32)))


def test_running_out_of_device_memory_splits_the_call(cuda_device, monkeypatch):
    backend = CudaBackend(cuda_device)
    compute = backend.compute

    def compute_at_most_five(signature, count, *arrays):
        if count > 5:
            cuda_device.xp.empty(1 << 50, np.uint8)
        compute(signature, count, *arrays)

    monkeypatch.setattr(backend, "compute", compute_at_most_five)
    y = np.arange(40.0).reshape(40, 1, 1)
    with serving(backend) as running, gradwire.Client(running.address) as gpu:
        np.testing.assert_array_equal(gpu.inverse_grad(y, y), -(y**3))
    assert backend.launches == {"fused": 8}


def test_the_command_serves_on_the_gpu(on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")
    y = 2 * np.eye(2048, dtype=np.float32)
    with server_process("--device", "auto") as server, gradwire.Client(server.address) as client:
        assert client.describe().device == "cuda:0"
        np.testing.assert_array_equal(client.inverse_grad(y, y), -4 * y)
