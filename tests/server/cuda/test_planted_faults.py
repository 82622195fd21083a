"""The test device must catch real mistakes. Each is planted in a copy of the kernels, and the table must fail."""

import contextlib
import shutil

import numpy as np
import pytest

import gradwire
from gradwire_proto import dtypes
from gradwire_server.backends.cuda import CudaBackend, sources
from gradwire_server.backends.cuda.slot import Slot
from tests.support.emulator import EmulatedDevice
from tests.support.emulator.kernels import sanitizer_flags
from tests.support.oracle import Problem, assert_close
from tests.support.servers import serving
from tests.support.table import TABLE

# The op, the dtype, the file, what to replace with what, and the words with which it must be caught.
FAULTS = {
    "lost conjugate": ("inverse_grad", "F", "small_matrices.cu", "conj(y(item, c, s))", "y(item, c, s)", "Not equal"),
    "wrong triangle": ("lu_unpack_grad", "f", "masks.cu", "i <= j && du", "i < j && du", "Not equal"),
    "missing barrier": ("reduce_grad", "f", "reductions.cu", "__syncthreads();  // the next", "//", "race"),
    "barrier in a branch": (
        "reduce_grad",
        "f",
        "reductions.cu",
        "  Peak peak =",
        "if (!active) return; Peak peak =",
        "barrier",
    ),
    "shared overrun": ("qr_grad", "f", "matrices.cuh", "columns | 1", "columns + 3", "AddressSanitizer"),
    "global overrun": ("fill_diagonal_grad", "f", "masks.cu", "i < end; i", "i <= end; i", "AddressSanitizer"),
    "extra parameter": ("lu_unpack_grad", "f", "masks.cu", "Index m, Index n)", "Index m, Index n, Index)", "number"),
}


def first_failure(backend, op, dtype, caplog):
    with serving(backend) as running, gradwire.Client(running.address) as client:
        for sample in TABLE[op].samples:
            if sample.torch_backward:
                problem = Problem(sample, dtype)
                try:
                    assert_close(getattr(client, op)(**problem.arguments()), problem.by_torch(), dtype)
                except (AssertionError, gradwire.InternalError) as error:
                    return f"{error}\n{caplog.text}"
    return "the table passed"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_kernel_fault_fails_the_table(fault, tmp_path, caplog):
    op, dtype, file, right, wrong, words = FAULTS[fault]
    if words == "AddressSanitizer" and not sanitizer_flags():
        pytest.skip("needs ASan")
    directory = shutil.copytree(sources.DIRECTORY, tmp_path / "kernels")
    source = (directory / file).read_text()
    assert source.count(right) == 1
    (directory / file).write_text(source.replace(right, wrong))
    with contextlib.closing(EmulatedDevice(directory)) as device:
        assert words in first_failure(CudaBackend(device), op, np.dtype(dtype), caplog)


def test_a_missing_wait_fails_the_table(emulated_device, monkeypatch, caplog):
    monkeypatch.setattr(emulated_device, "event", lambda: lambda: None)
    assert "Not equal" in first_failure(CudaBackend(emulated_device), "inverse_grad", dtypes.FLOAT32, caplog)


def test_reusing_a_pinned_buffer_too_soon_fails_the_table(emulated_device, monkeypatch, caplog):
    windows = Slot._windows
    monkeypatch.setattr(
        Slot, "_windows", lambda *args: [(at, args[0]._buffers[0][: len(w)]) for at, w in windows(*args)]
    )
    backend = CudaBackend(emulated_device, pinned_bytes=256)
    assert "was reused" in first_failure(backend, "inverse_grad", dtypes.FLOAT32, caplog)
