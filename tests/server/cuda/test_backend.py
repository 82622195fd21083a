"""Transfers, failures and the self-check: on the GPU if there is one, else on the test device."""

import concurrent.futures
import itertools

import numpy as np
import pytest

import gradwire
from gradwire_proto.dtypes import FLOAT32
from gradwire_server.backends.base import DeviceError
from gradwire_server.backends.cuda import CudaBackend, instructions
from gradwire_server.backends.cuda.selfcheck import self_check
from gradwire_server.backends.cuda.sources import MODULES
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import server_process, serving

pytestmark = pytest.mark.cuda


def test_the_self_check_passes_and_launches_every_kernel(cuda_device, monkeypatch):
    backend, launched, launch = CudaBackend(cuda_device, native=False), [], cuda_device.launch
    monkeypatch.setattr(cuda_device, "launch", lambda *args: (launched.append(args), launch(*args)))
    self_check(backend)
    functions = {id(function) for function, *_ in launched}
    hand_written = [(module, name) for module in MODULES for name in module.kernels]
    assert [each for each in hand_written if id(backend.loader.hand_written.function(*each)) not in functions] == []

    generated = [(function.name.rpartition("_")[0], arguments) for function, _, arguments, *_ in launched]
    assert {"map", "sweeps", "rows", "pairs", "turns"} <= dict(generated).keys()
    # A reduction's last arguments are its segments, its partials and its arrivals.
    segmented = {(kind, arguments[-3] > 1) for kind, arguments in generated if kind.startswith("reduce_")}
    assert segmented == set(itertools.product(["reduce_rows", "reduce_columns"], [False, True]))


def test_the_self_check_names_a_wrong_routine(cuda_device, monkeypatch):
    monkeypatch.setattr(cuda_device.blas, "trsm", lambda *args: None)
    with pytest.raises(DeviceError, match="self-check: an inverse of one matrix in float32"):
        self_check(CudaBackend(cuda_device), [FLOAT32])


def test_the_self_check_names_a_wrong_generated_kernel(cuda_device, monkeypatch):
    monkeypatch.setitem(instructions._COMBINERS, "minimum", "Maximum")
    with pytest.raises(DeviceError, match="self-check: a minimum of short columns in float32"):
        self_check(CudaBackend(cuda_device), [FLOAT32])


@pytest.mark.parametrize("n", [3, 17, 40])
def test_batches_larger_than_the_pinned_buffers_go_through_them_in_turns(cuda_device, client, n):
    q, r = np.linalg.qr(np.random.default_rng(0).standard_normal((12, 5, n, n)))
    with serving(CudaBackend(cuda_device, pinned_bytes=1000)) as running, gradwire.Client(running.address) as gpu:
        futures = [gpu.qr_grad.future(q[index], r[index], r[index], q[index]) for index in range(12)]
        np.testing.assert_allclose([each.result() for each in futures], client.qr_grad(q, r, r, q), atol=1e-9)


def test_lanes_work_side_by_side(cuda_device):
    def call(index):
        y = index * lopsided([4, 100, 20, 200][index % 4], np.float32)
        return is_inverse_grad(gpu.inverse_grad(y, y), y)

    with serving(CudaBackend(cuda_device)) as running, gradwire.Client(running.address) as gpu:
        assert all(concurrent.futures.ThreadPoolExecutor(8).map(call, range(32)))


def test_the_command_serves_on_the_gpu(on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")
    y = lopsided(2048, np.float32)
    with server_process("--device", "auto") as server, gradwire.Client(server.address) as client:
        assert client.describe().device == "cuda:0"
        assert is_inverse_grad(client.inverse_grad(y, y), y)
