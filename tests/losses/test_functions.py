"""Random programs of the table's functions, large arrays, and the edges of the number formats."""

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

import gradwire
from gradwire import functions
from tests.support.oracle import assert_close
from tests.support.programs import RandomProgram
from tests.support.samples import normal

inf, nan = np.inf, np.nan
slow = pytest.mark.slow
STEP = 1e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", [*range(8), *[pytest.param(seed, marks=slow) for seed in range(8, 60)]])
def test_random_programs(client, local, seed):
    """Finite differences of NumPy's values are independent of our rules, and the reference evaluator has the digits."""
    program, rng = RandomProgram(seed), np.random.default_rng(seed)
    value, gradients = client.value_and_grad(program.loss, (0, 1))(*program.arguments)
    assert value == pytest.approx(program.loss(*program.arguments), rel=1e-12)
    for got, right in zip(gradients, local.grad(program.loss, (0, 1))(*program.arguments), strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=1000 * np.finfo(float).eps * abs(right).max(initial=1))

    changes = [normal(rng, x.shape, x.dtype) for x in program.arguments]
    ahead, behind = (
        program.loss(*[x + step * dx for x, dx in zip(program.arguments, changes, strict=True)])
        for step in (STEP, -STEP)
    )
    slope = sum(np.vdot(gradient, dx).real for gradient, dx in zip(gradients, changes, strict=True))
    assert slope == pytest.approx((ahead - behind) / (2 * STEP), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex128, marks=slow)])
def test_arrays_large_enough_to_be_shared_among_threads(target, dtype):
    def loss(m, a, scale):
        k = m.where(a.real > 0, m.exp(a * scale), a.T) @ a.conj().T / 400
        factor = m.linalg.cholesky(k @ k.conj().T + m.diag(abs(a[0]) + 1))
        return abs(m.linalg.solve(factor, a)).mean() + m.linalg.slogdet(m.linalg.inv(factor))[1] / 400

    a = np.random.default_rng(0).standard_normal((400, 800)).view(complex)
    a = (a if dtype == np.complex128 else a.real).astype(dtype)
    value, (da, d_scale) = target.client.value_and_grad(lambda *args: loss(np, *args), (0, 1))(a, 0.1)
    tensors = [torch.tensor(each, requires_grad=True) for each in (a.astype(np.result_type(a, float)), np.array(0.1))]
    (right := loss(torch, *tensors)).backward()
    assert (value, d_scale) == pytest.approx(
        (right.item(), tensors[1].grad.item()), rel=1000 * float(np.finfo(dtype).eps)
    )
    assert_close(da, tensors[0].grad.numpy(), dtype)


@pytest.mark.parametrize(
    ("loss", "x", "value", "gradient"),
    [
        (np.linalg.det, np.diag([0.0, 1, 2, 3]), 0, np.diag([6, 0, 0, 0])),
        (np.prod, [2.0, 0, 3], 0, [0, 6, 0]),
        (np.linalg.norm, np.float32([3e20, 4e20]), 5e20, [0.6, 0.8]),
        (np.linalg.norm, np.float32([3e-30, 4e-30]), 5e-30, [0.6, 0.8]),
        (np.linalg.norm, [0.0, 0], 0, [0, 0]),
        (functions.logsumexp, [-inf, -inf], -inf, [0, 0]),
        (functions.logsumexp, np.float32([-1e9] * 4), -1e9, [0.25] * 4),
        (lambda x: np.log(np.logaddexp(0, x)), -40.0, -40, 1),
        (lambda x: np.logaddexp(x[0], x[1]), [-inf, -inf], -inf, [0.5, 0.5]),
        (np.std, [1.0, 1], 0, [0, 0]),
        (np.var, np.tile(np.float16([0.5, -0.5]), 2**16), 0.25, np.tile([2.0**-17, -(2.0**-17)], 2**16)),
        (lambda x: np.linalg.norm(x, 3), [0.0, 0], 0, [0, 0]),
        (lambda x: np.linalg.norm(x, 0.5), [0.0, 4], 4, [0, 1]),
        (np.max, [1.0, 3, 3], 3, [0, 0.5, 0.5]),
        (np.nanmean, [1.0, nan, 3], 2, [0.5, 0, 0.5]),
        (np.mean, np.ones(70_000, np.float16), 1, np.full(70_000, 1 / 70_000, np.float16)),
        (lambda x: np.maximum(x, 0).sum(), [-1.0, 0, 1], 1, [0, 0.5, 1]),
        (lambda x: abs(x).sum(), [0j, 3 + 4j], 5, [0, 0.6 + 0.8j]),
        (lambda x: x[0] ** x[1] + x[2] ** x[3], [0.0, 0, 0, 3], 1, [0, 0, 0, 0]),
        (lambda x: np.where(x > 0, x, 0).sum(), [-inf, nan, 2], 2, [0, 0, 1]),
        (lambda x: (x * x[::-1]).sum(), np.float32([2.0**-140, 1]), 2.0**-139, [2, 2.0**-139]),
        (lambda x: np.linalg.slogdet(x)[1], np.eye(4) * 2.0**600, 2400 * np.log(2), np.eye(4) * 2.0**-600),
        (lambda x: np.linalg.inv(x).sum(), [[inf]], nan, [[nan]]),
        (lambda x: np.linalg.cholesky(x).sum(), [[nan]], nan, [[nan]]),
        (lambda x: np.linalg.qr(x[:, :0], "complete").Q.sum() + x[:0].prod(), np.ones((3, 1)), 4, np.zeros((3, 1))),
        (np.sum, np.ones((0, 2)), 0, np.ones((0, 2))),
    ],
)
def test_hard_cases(target, loss, x, value, gradient):
    got, dx = target.client.value_and_grad(loss)(x)
    np.testing.assert_allclose(got, value, rtol=1e-6)
    np.testing.assert_allclose(dx, gradient, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_values_are_rounded_as_numpy_rounds_them(target, dtype):
    def loss(x, y):
        return (x * x / x.dtype.type(3) + y.astype(x.dtype)).astype(np.float64).sum()

    x, y = np.linspace(1, 2, 50).astype(dtype), np.linspace(0, 1, 50)
    value, (dx, dy) = target.client.value_and_grad(loss, (0, 1))(x, y)
    assert value == loss(x, y)
    assert_close(dx, x.astype(float) * 2 / 3, dtype)
    assert (dy == 1).all()


def test_integers_and_promotion_follow_numpy(target):
    def loss(scale, small, labels, mask):
        signs = 2 * labels - 1
        counts = mask.sum() + (small * small).max() + labels @ labels + (labels**3).prod() + (mask + mask).mean()
        counts += ((-1) ** labels * labels**labels).sum() + (small < 300).sum() + small[np.array(1)]
        assert (small * scale).dtype == np.float64
        assert (np.ones(1, "f") * (scale / 2)).dtype == np.float32
        assert (np.ones(1, "f") * np.exp(scale)).dtype == np.float64
        return (scale * signs).sum() + counts + np.float32(1) * (mask * scale * 1.3).astype(int).sum()

    data = np.array([100, 3], np.int8), np.array([1, 3, 2]), np.array([True, False, True])
    assert target.client.value_and_grad(loss)(2.0, *data) == (loss(2.0, *data), 9)


@pytest.mark.parametrize("n", [3, 150])
def test_the_extra_functions_agree_with_scipy_on_plain_arrays(n):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((n, 2 * n)).view(complex) / n + np.eye(n), rng.standard_normal((n, 2))
    for options in {}, {"lower": True, "trans": "C"}, {"trans": 1, "unit_diagonal": True}:
        for rhs in b, b[:, 0]:
            right = scipy.linalg.solve_triangular(a, rhs, **options)
            np.testing.assert_allclose(functions.solve_triangular(a, rhs, **options), right)
    np.testing.assert_allclose(functions.logsumexp(1000 * b, 0), scipy.special.logsumexp(1000 * b, 0))
    p, lower, upper = functions.lu_unpack(*scipy.linalg.lu_factor(a[::-1]))
    np.testing.assert_allclose(p @ lower @ upper, a[::-1], atol=1e-14)
    filled = functions.fill_diagonal(b, 5, wrap=True)
    np.fill_diagonal(b, 5, wrap=True)
    np.testing.assert_array_equal(filled, b)
    with pytest.raises(gradwire.InvalidArgumentError, match="solve_triangular: a has shape"):
        functions.solve_triangular(a, b[1:])
