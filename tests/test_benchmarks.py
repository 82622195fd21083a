"""The benchmarks must run and agree on their results. What they measure is never asserted."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from contestants import OnCuda
from gradwire_server.backends.cuda import CudaBackend

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, *flags, tmp_path):
    command = [sys.executable, BENCHMARKS / script, "--rounds", "1", "--json", tmp_path / "out.json", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (tmp_path / "out.json").exists(), result.stderr
    return json.loads((tmp_path / "out.json").read_text())


def test_the_kernel_benchmark(tmp_path):
    rows = run("kernels.py", "--only", "65536", "--dtypes", "complex64", tmp_path=tmp_path)
    assert [row["workload"] for row in rows] == ["inverse 65536x4x4 complex64", "qr 65536x4x4 complex64"]
    assert set(rows[0]) == {"workload", "gradwire_s", "torch_s", "jax_s"}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_the_service_benchmark(tmp_path):
    (figure,) = run("service.py", "--only", "throughput", tmp_path=tmp_path)
    assert figure["ratio"] == figure["gradwire"] / figure["other"]


@pytest.mark.cuda
@pytest.mark.parametrize("n", [4, 100])
def test_the_kernel_benchmarks_cuda_path(cuda_device, client, n):
    q, r = np.linalg.qr(np.random.default_rng(0).standard_normal((3, n, n)))
    ours = OnCuda(CudaBackend(cuda_device))("qr_grad", {"q": q, "r": r, "q_grad": r, "r_grad": q}, {})
    np.testing.assert_allclose(ours.to_numpy(ours.run()), client.qr_grad(q, r, r, q), atol=1e-9)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_the_soak():
    result = subprocess.run([sys.executable, BENCHMARKS / "soak.py", "--calls", "1"], capture_output=True, text=True)
    assert "growth after" in result.stdout, result.stderr
