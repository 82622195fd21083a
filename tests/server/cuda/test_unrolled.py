"""Kernels of sweeps, rows and pairs, in the corners that random programs seldom reach. Each must agree with the CPU."""

import contextlib
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import functions
from gradwire_proto.dtypes import FLOAT32
from gradwire_server.backends.base import DeviceError
from gradwire_server.backends.cuda import CudaBackend, sources
from gradwire_server.backends.cuda.selfcheck import check_unrolled
from gradwire_server.compiler import tiles
from gradwire_server.compiler.kernel import Form
from tests.support.emulator import EmulatedDevice, KernelFault
from tests.support.servers import serving

pytestmark = pytest.mark.cuda


def squares(a, b):
    return ((a[:, None] - b) ** 2).sum(axis=-1)


def two_layers(w, x):
    """The hidden layer is spread over the lanes, and the next product needs all of it in each."""
    return (np.tanh(np.tanh(x @ w[:19]) @ w[19:]) ** 2).sum()


def softmax_over_pairs(a, b):
    scores = a @ b.T
    return functions.logsumexp(scores, 1).mean() + functions.logsumexp(scores, 0).mean()


def nearest_points(a, b):
    """Its gradient finds the pairs that equal each minimum, so they must have the same bits on every pass."""
    return squares(a, b).min(axis=0).mean() + squares(a, b).min(axis=1).mean()


def against_a_matrix(points, p):
    q = 1 / (1 + squares(points, points))
    return -((p + p.T) * np.log(q / q.sum())).sum()


def shifted_columns(x, y):
    padded = np.concatenate([x[:, 1:], y[:, :2] * x[:, :2]], axis=1)
    return (padded[:, ::-1] ** 2 * np.arange(padded.shape[1], like=x)).max(axis=1).sum()


def by_labels(w, x):
    labels = np.arange(len(x)) ** 2 % w.shape[1]
    scores = x @ w
    others = np.take_along_axis(scores, np.stack([labels, labels, -labels], 1), 1)
    return (functions.logsumexp(scores, 1) - scores[np.arange(len(x)), labels]).sum() + np.sin(others).sum()


def by_types(strengths, points):
    types = np.arange(len(points), like=points) ** 2 % 3
    return (strengths[types[:, None], types] * np.exp(-squares(points, points))).sum()


# The loss, the shapes of its arguments, its form of kernel, and instructions that it must have.
CASES = {
    "two layers": (two_layers, [(19 + 21, 21), (131, 19)], Form.ROWS, {"from_lane", "term"}),
    "long rows": (lambda w, x: np.logaddexp(0, x @ w).sum(), [(203,), (300, 203)], Form.ROWS, {"across", "term"}),
    "shifted columns": (shifted_columns, [(300, 7), (300, 3)], Form.ROWS, set()),
    "lookups within rows": (by_labels, [(20, 5), (131, 20)], Form.ROWS, set()),
    "a scatter of pairs": (by_types, [(3, 3), (70, 2)], Form.PAIRS, {"gather"}),
    "a softmax both ways": (softmax_over_pairs, [(270, 6), (300, 6)], Form.PAIRS, {"term"}),
    "nearest points": (nearest_points, [(70, 5), (300, 5)], Form.PAIRS, set()),
    "a matrix and its transpose": (against_a_matrix, [(70, 2), (70, 70)], Form.PAIRS, set()),
    "more totals than registers": (
        lambda a, b: np.exp(-squares(a, b) / 20).sum(),
        [(70, 19), (70, 19)],
        Form.PAIRS,
        set(),
    ),
}
QUICK = ["two layers", "nearest points"]


@pytest.fixture
def loaded(backend, monkeypatch):
    """A client of the back end, and the executables that it has loaded."""
    executables, load = [], backend.load
    monkeypatch.setattr(backend, "load", lambda executable: (executables.append(executable), load(executable))[1])
    with serving(backend) as running, gradwire.Client(running.address) as gpu:
        yield gpu, executables


def kernels_in(executables):
    return [launch.kernel for each in executables for launch in each.launches() if hasattr(launch, "kernel")]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_a_loss_agrees_with_the_cpu(loaded, client, name):
    (loss, shapes, form, instructions), (gpu, executables) = CASES[name], loaded
    arrays = [np.random.default_rng(seed).standard_normal(shape) / 2 for seed, shape in enumerate(shapes)]
    wrt = (0,) if name in ("two layers", "long rows", "a matrix and its transpose") else (0, 1)
    (value, gradients), (right, right_gradients) = (each.value_and_grad(loss, wrt)(*arrays) for each in (gpu, client))
    for found, expected in zip([value, *gradients], [right, *right_gradients], strict=True):
        assert_allclose(found, expected, rtol=1e-11, atol=1e-11 * np.abs(expected).max())
    bodies = [kernel.body for kernel in kernels_in(executables) if kernel.form is form]
    assert bodies
    assert instructions <= {instruction.name for body in bodies for instruction in body}


def normalised(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    spread = np.sqrt((centred * centred.conj()).real.mean(axis, keepdims=True))
    return centred / spread, spread


def first_peaks(x, axis):
    """It reads positions and a shifted view, and its totals are integers and bools."""
    peaks = x[:, 1:] == x[:, 1:].max(axis, keepdims=True)
    return np.where(peaks, np.arange(peaks.shape[-1], like=x), 0) * peaks.sum(axis, keepdims=True), peaks.all(axis)


def against_another_row(x, axis):
    """Its last step needs the total of a row that another team has."""
    return (x / (x - x.max(axis, keepdims=True)).sum(axis, keepdims=True)[::-1],)


# The function, its argument's shape and dtype, the axes, and the launches that it takes.
SWEEPS = {
    "long rows": (normalised, (21, 1103), float, 1, 1),
    "complex rows": (normalised, (21, 131), complex, 1, 1),
    "columns of a stack": (normalised, (18, 70, 7), np.float32, 1, 1),
    "two axes apart": (normalised, (9, 20, 11), float, (0, 2), 1),
    "one short row": (normalised, (3001,), float, 0, 1),
    "one row for several blocks": (normalised, (20_001,), float, 0, 3),
    "columns for several blocks": (normalised, (9001, 70), np.float32, 0, 3),
    "ties": (first_peaks, (21, 300), np.int8, 1, 1),
    "another row's total": (against_another_row, (21, 3000), float, 1, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_reductions_join_the_work_that_uses_them(loaded, name):
    (function, shape, dtype, axis, launches), (gpu, executables) = SWEEPS[name], loaded
    real, imag = 3 * np.random.default_rng(0).standard_normal((2, *shape))
    x = real + 1j * imag if dtype is complex else real.astype(dtype)
    for found, expected in zip(gpu.function(lambda x: function(x, axis))(x), function(x, axis), strict=True):
        assert_allclose(found, expected, atol=1e-4 if dtype is np.float32 else 1e-12, rtol=0)
    forms = [kernel.form for kernel in kernels_in(executables)]
    assert Form.SWEEPS in forms
    assert len(forms) == launches


def test_an_idle_lane_or_row_adds_nothing_even_if_it_computes_nan(loaded):
    """The lanes past a row's end load zeros, and their logarithms and quotients must stay out of every total."""
    x = 1 + np.random.default_rng(0).random((131, 45))

    def totals(x):
        shares = np.log(x) / x.prod(axis=1, keepdims=True) ** (1 / 45) / x
        return shares.sum(axis=0), shares.min(axis=1), (-shares).max()

    for found, expected in zip(loaded[0].function(totals)(x), totals(x), strict=True):
        assert_allclose(found, expected, rtol=1e-12)
    assert any(kernel.form is Form.ROWS and kernel.sizes[-1] > 1 for kernel in kernels_in(loaded[1]))


@pytest.mark.slow
def test_a_float32_total_of_many_rows_keeps_its_digits(loaded):
    x = np.full((400_000, 2), 0.1, np.float32)
    found = loaded[0].function(lambda x: (x * x.sum(axis=1, keepdims=True)).sum(axis=0))(x)
    assert_allclose(found, 400_000 * np.float64(x[0, 0] * (x[0, 0] + x[0, 0])), rtol=2e-6)


def test_a_long_sum_over_pairs_is_cut_into_launches_so_that_it_can_be_stopped(loaded, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_LAUNCH_WORK", 100_000)
    x = np.random.default_rng(0).standard_normal((90, 2))
    assert_allclose(loaded[0].function(lambda x: np.exp(-squares(x, x)).sum(axis=0))(x), np.exp(-squares(x, x)).sum(0))
    assert any(0 < stage.tile < stage.rows for stage in loaded[1][0].stages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        ("if (element < rows * WIDTH) visit", "if (element < ROWS * WIDTH) visit", KernelFault),
        ("apart < LANES; apart *= 2", "apart < LANES / 2; apart *= 2", DeviceError),
        ("other < THREADS; other += WARP", "other < THREADS / 2; other += WARP", DeviceError),
    ],
)
def test_the_self_check_finds_a_planted_fault(tmp_path, right, wrong, error):
    directory = shutil.copytree(sources.DIRECTORY, tmp_path / "kernels")
    source = (directory / "lanes.cuh").read_text()
    assert source.count(right) == 1
    (directory / "lanes.cuh").write_text(source.replace(right, wrong))
    with contextlib.closing(EmulatedDevice(directory)) as device:
        backend = CudaBackend(device, native=False)
        with pytest.raises(error):
            check_unrolled(backend, backend.runner(urgent=False), FLOAT32)
