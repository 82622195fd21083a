"""A long call can be stopped, and a library call neither freezes other threads nor keeps memory."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.linalg

import gradwire
from gradwire._functions.function import TracedFunction
from gradwire_graph.ops.matrix_functions import MatrixRoutine
from gradwire_graph.ops.sequences import Cumprod, Cumsum
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph
from gradwire_proto.dtypes import contents_of
from gradwire_proto.errors import InternalError
from gradwire_server.backends import child_process
from gradwire_server.backends.cpu import library
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import Loader
from gradwire_server.compiler import compile_loss


def pairs(x):
    return np.sum(np.sin(x[:, None] - 2 * x))


def triples(x):
    return np.sum(np.sin(x[:, None, None] * x[:, None] + x))


def pairs_in_a_loop(x):
    return gradwire.scan(lambda total, _: (pairs(x + total / x.size**2), None), x[0], None, length=3)[0]


def loaded(loss, x):
    """A function from a check to the value and the gradient, and whether any kernel is stoppable."""
    request = TracedFunction.of_loss(loss)(None, x)
    plan, arrays = request.plan, request.arrays.values()
    with GraphReader(list(plan.specs.values()), []) as reader:
        function = read_graph(plan.graph, reader, StepAllowance(1000))
    loader = Loader(Pool(2), 1 << 20)
    program = loader.load(compile_loss(function, [0], loader.target))
    kernels = [launch.kernel for launch in program.executable.launches() if hasattr(launch, "kernel")]

    def run(check):
        return [np.frombuffer(output) for output in program.run([*map(contents_of, arrays)], check)]

    return run, any(kernel.stoppable for kernel in kernels)


@pytest.mark.parametrize("loss", [pairs, triples, pairs_in_a_loop])
def test_a_stoppable_kernel_computes_the_same(loss, monkeypatch):
    x = np.linspace(0, 1, 101)
    plain, is_stoppable = loaded(loss, x)
    assert not is_stoppable
    monkeypatch.setattr(sys.modules["gradwire_server.compiler.emit"], "MAX_UNSTOPPABLE_WORK", 0)
    stoppable, is_stoppable = loaded(loss, x)
    assert is_stoppable
    for ours, expected in zip(stoppable(lambda: None), plain(lambda: None), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_short_tiles_spare_a_kernel_from_being_stoppable():
    assert not loaded(pairs, np.linspace(0, 1, 5000))[1]


@pytest.mark.parametrize(("loss", "size"), [(pairs, 4_000_000), (triples, 50_000), (pairs_in_a_loop, 4_000_000)])
def test_a_call_stops_in_the_middle_of_a_kernel(loss, size):
    """One launch would take minutes, and only the thread that watches it is told to stop."""

    def check():
        if threading.current_thread().name == "stop-flag":
            raise TimeoutError

    with pytest.raises(TimeoutError):
        loaded(loss, np.linspace(0, 1, size))[0](check)


def evaluated(op, x):
    library.evaluate(Pool(2), op, [x], [out := np.empty_like(x)])
    return out


@pytest.fixture
def matrices():
    return np.random.default_rng(0).normal(size=(2, 128, 128)) / 30 + np.eye(128)


@pytest.mark.parametrize("name", ["expm", "sqrtm", pytest.param("logm", marks=pytest.mark.slow)])
def test_large_matrix_functions_leave_the_process(name, matrices, monkeypatch):
    expected = [*map(getattr(scipy.linalg, name), matrices)]
    monkeypatch.delattr(scipy.linalg, name)
    np.testing.assert_allclose(evaluated(MatrixRoutine(name), matrices), expected, rtol=1e-9, atol=1e-13)


@pytest.mark.slow
def test_a_child_that_dies_fails_one_call_at_most(matrices):
    expected = evaluated(MatrixRoutine("expm"), matrices)
    for child in child_process._idle.queue:
        child.kill()
        child.wait()
    with pytest.raises(InternalError, match="ended with status"):
        evaluated(MatrixRoutine("no such function"), matrices)
    np.testing.assert_array_equal(evaluated(MatrixRoutine("expm"), matrices), expected)


@pytest.mark.parametrize(("op", "function"), [(Cumsum(), np.cumsum), (Cumprod(), np.cumprod)])
def test_a_long_running_total_is_taken_of_vectors(op, function, monkeypatch):
    """Over those, NumPy lets go of the GIL."""
    ranks, evaluate = [], type(op).evaluate
    monkeypatch.setattr(type(op), "evaluate", lambda op, x: ranks.append(x.ndim) or evaluate(op, x))
    x = np.random.default_rng(0).uniform(0.99, 1.01, (3, 100_000))
    np.testing.assert_allclose(evaluated(op, x), function(x, -1), rtol=1e-10)
    assert ranks == [1, 1, 1]


MEASURE_FFTS = """
import ctypes, numpy as np, scipy.fft
from gradwire_graph.ops.sequences import Fft, Irfft, Rfft

ctypes.CDLL(None).mallopt(-3, 1 << 16)  # so that what is freed goes back to the system

def resident(kind):
    return int(next(line for line in open("/proc/self/status") if line.startswith(kind)).split()[1]) << 10

start, shares = resident("VmRSS"), []
for n in [1 << 17, *range(100_003, 100_020)]:
    x, z = np.ones(n, "f"), np.ones(n, "F")
    for op, given in (Rfft((n,)), x), (Fft((n,), True), z), (Irfft((n,)), z[: n // 2 + 1]):
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before, (out,) = resident("VmRSS"), op.results_of(given)
        shares.append((resident("VmHWM") - before) / (op.temporaries * (given.nbytes + out.nbytes)))
print(resident("VmRSS") - start, max(shares))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ffts_stay_within_their_budget_and_keep_no_plans():
    kept, largest_share = map(float, subprocess.check_output([sys.executable, "-c", MEASURE_FFTS]).split())
    assert kept < 8 << 20
    assert largest_share <= 1
