"""What the back end adds to cuSOLVER's and cuBLAS's factorisations, for one matrix and for a batch."""

import collections
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse
from gradwire_graph.ops.linalg import Cholesky, Inverse, Qr, Solve
from gradwire_proto.dtypes import FLOAT64
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.cublas import FILL_LOWER, Cublas
from gradwire_server.backends.cuda.library import Library
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import SWAPS_PER_RUN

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
    [(1, 150, "d"), (2, 129, "D"), pytest.param(9, 131, "d", marks=pytest.mark.slow), (70, 9, "D")],
)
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


@pytest.mark.parametrize("shape", [(2, 3000, 3), (2, 3, 3000), (1, 97, 70)], ids=str)
def test_tiles_of_every_shape_are_transposed(evaluate, shape):
    a = general(*shape, "d")
    q, r = evaluate(Qr(complete=False).results, a)
    assert_allclose(q @ r, a, atol=1e-12)
    assert_array_equal(r, np.triu(r))
