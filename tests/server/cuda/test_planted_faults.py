"""The test device must catch real mistakes. Each is planted in a copy of the kernels, and the table must fail."""

import contextlib
import shutil

import numpy as np
import pytest

import gradwire
from gradwire_proto import dtypes
from gradwire_server.backends.cuda import CudaBackend, instructions, sources
from gradwire_server.backends.cuda.slot import Slot
from tests.support.emulator import EmulatedDevice, KernelFault
from tests.support.emulator.builds import sanitizer_flags
from tests.support.kernels import Sketch, run_on_cuda
from tests.support.oracle import Problem, assert_close
from tests.support.servers import serving
from tests.support.table import TABLE

# The op, the dtype, the file, what to replace with what, and the words with which it must be caught.
FAULTS = {
    "lost conjugate": ("inverse_grad", "F", "small_matrices.cu", "conj(y(item, c, s))", "y(item, c, s)", "Not equal"),
    "wrong triangle": ("qr_grad", "f", "small_matrices.cu", "if (i > c) w(", "if (i < c) w(", "Not equal"),
    "missing barrier": ("reduce_grad", "f", "teams.cuh", "__syncthreads();  // the next", "//", "race"),
    "shuffle in a branch": (
        "reduce_grad",
        "f",
        "teams.cuh",
        "    int span =",
        "if (!active) return value; int span =",
        "skipped",
    ),
    "shared overrun": ("qr_grad", "f", "matrices.cuh", "columns | 1", "columns + 3", "AddressSanitizer"),
    "global overrun": ("fill_diagonal_grad", "f", "counter.cuh", "< extents[0]", "<= extents[0]", "AddressSanitizer"),
    "extra parameter": ("qr_grad", "f", "small_matrices.cu", "Index pivots)", "Index pivots, Index)", "number"),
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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("wrong", "words"), [("{0} + {1}", "signed integer overflow"), ("p0[i0 + lane + 1]", "AddressSanitizer")]
)
def test_generated_kernels_run_under_the_sanitizers(emulated_device, monkeypatch, wrong, words):
    if not sanitizer_flags():
        pytest.skip("needs ASan and UBSan")
    monkeypatch.setitem(instructions._EXPRESSIONS, "add", wrong)
    x, sketch = np.full(4, 2**30, np.int32), Sketch(4, literal=1)
    sketch.store(np.empty(4, np.int32), sketch.op("add", sketch.load(x), sketch.load(x)))
    with pytest.raises(KernelFault, match=words):
        run_on_cuda(CudaBackend(emulated_device), sketch)


def test_a_missing_wait_fails_the_table(emulated_device, monkeypatch, caplog):
    monkeypatch.setattr(emulated_device, "event", lambda: lambda: None)
    assert "freed while in use" in first_failure(CudaBackend(emulated_device), "inverse_grad", dtypes.FLOAT32, caplog)


def test_reusing_a_pinned_buffer_too_soon_fails_the_table(emulated_device, monkeypatch, caplog):
    windows = Slot._windows
    monkeypatch.setattr(
        Slot, "_windows", lambda *args: [(at, args[0]._buffers[0][: len(w)]) for at, w in windows(*args)]
    )
    backend = CudaBackend(emulated_device, pinned_bytes=256)
    assert "was reused" in first_failure(backend, "inverse_grad", dtypes.FLOAT32, caplog)
