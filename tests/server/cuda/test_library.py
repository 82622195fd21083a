"""What the back end adds to cuSOLVER's and cuBLAS's factorisations, for one matrix and for a batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire_graph.ops.factorisations import CholeskyFactor, Lu
from gradwire_graph.ops.linalg import Cholesky, Solve
from gradwire_server.backends.cuda.cublas import FILL_LOWER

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
