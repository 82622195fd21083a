"""What the back end adds to the routines of cuBLAS, cuSOLVER and cuFFT, for one item and for a batch."""

import collections
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

import gradwire
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse
from gradwire_graph.ops.linalg import Cholesky, Inverse, Qr, Solve
from gradwire_graph.ops.sequences import Cumsum, Fft
from gradwire_proto.dtypes import COMPLEX64, FLOAT64
from gradwire_proto.errors import TooLargeError
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda import CudaBackend, cufft
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.cublas import FILL_LOWER, Cublas
from gradwire_server.backends.cuda.library import Library, fourier, spectra
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import SWAPS_PER_RUN
from gradwire_server.compiler import compile_function
from tests.support.emulator.cufft import FftBinding
from tests.support.graphs import traced
from tests.support.servers import serving

pytestmark = pytest.mark.cuda

N = 10  # too large to be unrolled
every_path = pytest.mark.parametrize("count", [1, 3])


def positive(count, n=N, dtype=np.float64):
    a = np.random.default_rng(0).standard_normal((count, n, n))
    return (a @ a.mT / n + np.eye(n)).astype(dtype)


@every_path
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_subnormal_pivot_is_divided_by(evaluate, count, dtype):
    a, tiny = np.tile(np.eye(N, dtype=dtype), (count, 1, 1)), np.finfo(dtype).smallest_subnormal
    a[-1, :2, 0] = 8 * tiny, 2 * tiny
    packed, _, _, codes = evaluate(Lu().results, a)
    a[-1, 1, 0] = 0.25
    assert_array_equal(packed, a)
    assert not codes.any()


@every_path
@pytest.mark.parametrize(("op", "spoiler"), [(Lu(), 0), (CholeskyFactor(), -1)], ids=["lu", "cholesky"])
def test_a_failed_or_non_finite_matrix_spares_the_others(evaluate, count, op, spoiler):
    for value, code in (spoiler, 5), (np.nan, 0), (np.inf, 0):
        a = positive(count)
        a[-1, :, 4] = value
        factors, *_, codes = evaluate(op.results, a)
        assert codes.tolist() == [0] * (count - 1) + [code]
        assert code or np.isnan(factors[-1]).all()
        assert_allclose(factors[:-1], op.evaluate(a[:-1])[0], atol=1e-12)


@pytest.mark.parametrize(
    ("count", "n", "routines"),
    [
        (1, 100, {"dgetrf", "dpotrf", "dtrsm"}),
        (2, 70, {"dgetrf", "dpotrf", "dtrsm"}),
        (9, 70, {"dgetrfBatched", "dpotrfBatched", "dtrsmBatched"}),
    ],
)
def test_only_many_matrices_go_to_the_batched_routines(evaluate, backend, on_gpu, count, n, routines):
    if on_gpu:
        pytest.skip("it reads the test device's log")
    a = positive(count, n)
    backend.gpu.log.clear()
    (found,) = evaluate(lambda a: Solve()(a, Cholesky()(a)), a)
    assert_allclose(found, np.linalg.solve(a, np.linalg.cholesky(a)), atol=1e-12)
    assert {name for name in backend.gpu.launches if name[:4] in ("dget", "dpot", "dtrs")} == routines
    assert [backend.gpu.solver_binding.calls[name][1] for name in routines if "potrf" in name] == [FILL_LOWER]


def general(count, m, n, dtype):
    real, imag = np.random.default_rng(0).standard_normal((2, count, m, n))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize(
    ("count", "n", "dtype"),
    [(1, 150, "d"), (2, 129, "D"), (9, 131, "d"), (70, 9, "D")],
)
@pytest.mark.slow
def test_inverses_by_panels_are_right(evaluate, count, n, dtype):
    """On the test device a panel has 64 columns or more."""
    a = general(count, n, n, dtype)
    definite = a @ a.conj().mT / n + np.eye(n)
    inverse, definite_inverse = evaluate(
        lambda a, b: (Inverse()(a), CholeskyInverse()(Cholesky()(b))), a, np.tril(definite)
    )
    assert_allclose(a @ inverse, np.broadcast_to(np.eye(n), a.shape), atol=1e-10)
    assert_allclose(definite_inverse, np.linalg.inv(definite), atol=1e-13)


@pytest.mark.parametrize(("op", "least"), [(CholeskyInverse(), 2 / 3), (LuInverse(), 4 / 3)], ids=["cholesky", "lu"])
@pytest.mark.parametrize("n", [8192, 10_001, 12_288])
def test_a_large_inverse_skips_the_zeros_of_its_triangles(op, least, n):
    binding = mock.Mock()
    device = mock.Mock(multiprocessors=132, blas=Cublas(binding, lambda: 0))
    device.build.return_value.functions = collections.defaultdict(lambda: mock.Mock(wave=1))
    routine = Library(HandWritten(device)).plan(op, [Spec((1, n, n), FLOAT64)] * (op.arity + 1))
    routine.queue(*[Pointer(0, 8)] * (op.arity + 1 + len(routine.temporaries)))
    sizes = [call.args[5:7] for call in binding.dtrsm.call_args_list]
    assert len(binding.mock_calls) == len(sizes) <= 32
    assert least < sum(columns * rows**2 for columns, rows in sizes) / n**3 < least + 0.08


@pytest.mark.slow
@pytest.mark.parametrize("swaps", ["random", "shift", "reversal"])
def test_the_order_and_sign_are_right_after_several_runs_of_swaps(evaluate, swaps):
    n = 2 * SWAPS_PER_RUN + 3
    rows = np.arange(n)
    rows = {"random": np.random.default_rng(0).permutation(n), "shift": np.roll(rows, -1), "reversal": rows[::-1]}[
        swaps
    ]
    a = np.eye(n, dtype=np.float32)[rows]
    order, sign = evaluate(lambda a: Lu().results(a)[1:3], a)
    assert_array_equal(a[order], np.eye(n))
    assert sign == np.linalg.det(a)


@every_path
def test_a_matrix_with_no_room_to_be_lifted_is_factorised_as_it_is(evaluate, count):
    a = positive(count, dtype=np.float32)
    a[-1] *= np.float32(1e36)
    assert_allclose(evaluate(Lu().results, a)[0], Lu().evaluate(a)[0], rtol=1e-3)


@pytest.mark.parametrize(("op", "spoiler"), [(Lu(), 0), (CholeskyFactor(), -1)], ids=["lu", "cholesky"])
def test_a_whole_block_finds_the_first_bad_pivot(evaluate, op, spoiler):
    a = np.eye(140, dtype=np.float32)
    a[[133, 137], [133, 137]] = spoiler
    assert evaluate(op.results, a)[-1] == 134


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3000, 3), (2, 3, 3000), (1, 97, 70)], ids=str)
def test_tiles_of_every_shape_are_transposed(evaluate, shape):
    a = general(*shape, "d")
    q, r = evaluate(Qr(complete=False).results, a)
    assert_allclose(q @ r, a, atol=1e-12)
    assert_array_equal(r, np.triu(r))


@pytest.mark.parametrize(
    ("count", "n", "routines"),
    [(1, 4, {"dsyevd", "dgesvd"}), (2, 32, {"dsyevjBatched", "dgesvdjBatched"}), (2, 33, {"dsyevd", "dgesvd"})],
)
def test_only_stacks_of_small_matrices_go_to_jacobis_method(evaluate, backend, on_gpu, count, n, routines):
    if on_gpu:
        pytest.skip("it reads the test device's log")
    backend.gpu.log.clear()
    w, s = evaluate(lambda a: (Eigh().results(a)[0], Svd(complete=False).results(a)[1]), positive(count, n))
    assert_allclose(w, s[:, ::-1])
    assert {name for name in backend.gpu.launches if name[:4] in ("dsye", "dges")} == routines
    assert backend.gpu.log.count("wait") == 1


def test_a_stack_goes_to_jacobis_method_in_groups(evaluate, monkeypatch):
    monkeypatch.setattr(spectra, "_MAX_GROUP", 3)
    a = positive(7, 4)
    w, v, u, s, vh = evaluate(lambda a: (*Eigh().results(a), *Svd(complete=False).results(a)), a)
    assert_allclose((v * w[:, None]) @ v.mT, a, atol=1e-13)
    assert_allclose((u * s[:, None]) @ vh, a, atol=1e-13)


@pytest.mark.parametrize("op", [Eigh(), Svd(complete=False)], ids=["eigh", "svd"])
def test_a_decomposition_budgets_what_cusolver_asks_for_and_never_overflows_it(emulated_device, op):
    def workspace(*shape):
        function = traced(op.results, [np.broadcast_to(0.0, shape)])
        return compile_function(function, CudaBackend(emulated_device).target).workspace_bytes

    assert workspace(1000, 2, 2) > 1000 * 1000 * 8
    assert workspace(3_000_000, 2, 2) < 500e6
    with pytest.raises(TooLargeError, match="30000×30000 matrix is too large for cuSOLVER"):
        workspace(30_000, 30_000)


@pytest.mark.slow
def test_a_long_float32_running_sum_does_not_drift(evaluate):
    x = np.full(40_000, 0.1, np.float32)
    assert_array_max_ulp(evaluate(Cumsum(), x)[0], np.cumsum(x, dtype=float).astype(np.float32), 1)


def test_an_ffts_work_area_and_plan_are_in_its_programs_budget(emulated_device):
    backend, n = CudaBackend(emulated_device), 1_000_003  # a prime
    function = traced(Fft((n,), inverse=False), [np.broadcast_to(0j, (2, n))])
    program = backend.load(compile_function(function, backend.target))
    assert program.executable.workspace_bytes >= 2 * n * 16
    assert program.peak_bytes - program.executable.workspace_bytes > 2 * 2 * n * 16


def test_a_plan_too_large_to_keep_is_not_made_while_compiling(emulated_device):
    fft = cufft.Cufft(binding := mock.Mock(), lambda: 0, emulated_device.new_stream(urgent=False))
    assert fft.work_bytes(cufft.Transform("C2C", COMPLEX64, 2, (100_000_007,))) == 8 * 2 * 100_000_007 * 8
    assert not binding.mock_calls


def test_the_test_device_refuses_a_real_row_that_is_out_of_line(emulated_device, monkeypatch, caplog):
    monkeypatch.setattr(fourier, "_aligned_copy_bytes", lambda signal: 0)

    def spectra_of_rows(x):
        return gradwire.scan(lambda carry, row: (carry, np.fft.rfft(row)), x[0, 0], x)[1]

    with serving(CudaBackend(emulated_device)) as running, gradwire.Client(running.address) as client:
        assert_allclose(client.function(spectra_of_rows)(np.eye(2, 6)), np.fft.rfft(np.eye(2, 6)))
        with pytest.raises(gradwire.InternalError):
            client.function(spectra_of_rows)(np.eye(2, 7))
    assert "cuFFT needs both sides aligned" in caplog.text


def test_plans_are_kept_for_each_stream_up_to_a_limit(emulated_device, monkeypatch):
    monkeypatch.setattr(cufft, "KEPT_PLAN_BYTES", 7 << 20)  # for three short ones
    binding = FftBinding(emulated_device, emulated_device.driver.stream)
    first, second = (emulated_device.new_stream(urgent=False) for _ in range(2))
    fft, memory = cufft.Cufft(binding, emulated_device.driver.stream, first), emulated_device.allocate(1 << 20)

    def live_plans_after(stream, n):
        with stream():
            fft.execute(cufft.Transform("C2C", COMPLEX64, 1, (n,)), memory.address, memory.address, memory.address)
            emulated_device.event()()
        return {handle: plan.dims[0] for handle, plan in binding.plans.items()}

    assert live_plans_after(first, 4) == live_plans_after(first, 4)
    assert list(live_plans_after(second, 4).values()) == [4, 4]
    for n in range(5, 10):
        kept = live_plans_after(first, n)
    assert list(kept.values()) == [7, 8, 9]
    assert live_plans_after(first, 100_003) == kept  # its tables are too large to keep
    emulated_device.free(memory)
