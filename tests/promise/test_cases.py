"""Gradients that the textbook's rules get wrong, or turn to NaN."""

import functools
import math
import warnings

import numpy as np
import pytest
import scipy.special

import gradwire
from gradwire.scipy import spatial, special, stats
from tests.support.cases import CASES, NAN, Case, is_right

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")
ROWS, INF = np.array([[1, 2], [NAN, 1], [3, -1]]), math.inf
POINTS = np.array([[1.0, 1], [4, 5], [1, 1]])
PAIRS = [[0, 0], [3, 4]], [[-1.2, -1.6], [1.2, 1.6]]


def _in_a_loop(x):
    return gradwire.scan(lambda total, each: (total + np.where(each > 0, np.sqrt(each), 0), None), 0.0, x)[0]


def _filled(x):
    logs = np.log(x)
    logs[0] = 0
    return logs.sum()


def _off_diagonal(x):
    inverse = 1 / (x[:, None] - x) ** 2
    np.fill_diagonal(inverse, 0)
    return inverse.sum()


def _distances(a, b):
    return np.sqrt(np.sum((a[:, None] - b) ** 2, -1)).sum()


def _case(name, loss, x, right, *rest):
    return Case(name, lambda _, x: loss(x), x, right, *rest)


OTHERS = [
    _case("power", lambda x: -np.log((1 + np.exp(-x)) ** -1.25), -60, -1.25, "float32"),
    _case("high power", lambda x: np.log(x**-20), 60, -20 / 60, "float32"),
    _case("nanstd", np.nanstd, [1e-24, NAN, 3e-24], [-0.5, 0, 0.5], "float32"),
    _case("negative order", lambda x: np.linalg.norm(x, -20), [1e-3, 2e-3], [0.999999, 4.7683668e-7], "float32"),
    _case("minkowski", lambda x: spatial.distance.pdist(x, "minkowski", p=200).sum(), [[0], [1e-3]], [[-1], [1]]),
    _case("clip spelled out", lambda x: np.maximum(0.5, np.minimum(x, 0.5)), 0.5, 0),
    _case("clip by arrays", lambda x: np.clip(x, np.array([1.0, 1]), np.array([1.0, 2])).sum(), [1, 1], [0, 0.5]),
    _case("hypot", lambda x: np.hypot(x[0], x[1]), [3e-42, 3e-42], [0.5**0.5] * 2, "float32"),
    _case("tril", lambda a: np.linalg.cholesky(np.tril(a)).sum(), np.eye(2) * 4, [[0.25, 0], [0.5, 0.25]]),
    _case("masked", lambda a: np.linalg.cholesky(a * np.tri(2)).sum(), np.eye(2) * 4, [[0.25, 0], [0.5, 0.25]]),
    _case(
        "two scales", lambda a: np.linalg.cholesky(a)[1, 0], [[1e6, 0], [5, 1]], [[-2.5e-9, 0], [1e-3, 0]], "float32"
    ),
    _case("repeated rows", lambda s: _distances(POINTS / s, POINTS / s), [1, 1], [-7.2, -12.8]),
    _case("shared row", lambda s: _distances(POINTS[:1] / s, POINTS[1:] / s), 1, -5),
    _case("zero factor", lambda x: np.sqrt(np.prod(x * np.array([0, 1.0]))) + x[0], [1, 1], [1, 0]),
    _case("hermitian", lambda a: np.linalg.cholesky(a + np.eye(2, like=a)).sum(), np.eye(2) * 3, [[0.25] * 2] * 2),
    _case("upper", lambda a: np.linalg.cholesky(a, upper=True).sum(), [[4, 2], [9, 5]], [[0.1875, 0.25], [0, 0.25]]),
    _case("select", lambda x: np.select([x < 0, x > 0], [np.log(-x), np.log(x)]).sum(), [-2, 0, 4], [-0.5, 0, 0.25]),
    _case("mask", lambda x: np.sqrt(x)[x > 0].sum(), [-1, 0, 4], [0, 0, 0.25]),
    _case("gather", lambda x: np.log(x)[[1, 1]].sum(), [0, 4], [0, 0.5]),
    _case("triu", lambda x: np.triu(1 / abs(x[:, None] - x), 1).sum(), [0, 2], [0.25, -0.25]),
    _case("overwritten", _filled, [0, 4], [0, 0.25]),
    _case("fill_diagonal", _off_diagonal, [0, 2], [0.5, -0.5]),
    _case("sum where", lambda x: np.sum(np.log(x), where=x > 0), [0, 4], [0, 0.25]),
    _case("nanmax", lambda x: np.nanmax(np.sqrt(x)), [-1, 4], [0, 0.25]),
    _case("nanvar", lambda w: np.nanvar(w * ROWS[:, 0]), 2, 4),
    _case("fmax", lambda x: np.fmax(np.sqrt(x), 1).sum(), [-1, 4], [0, 0.25]),
    _case("nan_to_num", lambda x: np.nan_to_num(x * np.log(x)).sum(), [0, 1], [0, 1]),
    _case("sort", lambda x: np.sort(np.log(x))[-1], [0, 4, 2], [0, 0.25, 0]),
    _case("median", lambda x: np.median(np.log(x)), [0, 4, 2], [0, 0, 0.5]),
    _case("cumsum", lambda x: np.cumsum(np.sqrt(x))[0], [4, 0], [0.25, 0]),
    _case("rows", lambda w: np.sum(np.tanh(ROWS @ w)[::2]), [0, 0], [4, 1]),
    _case("einsum", lambda w: np.nansum(np.einsum("ij,j->i", ROWS, w) ** 2), [1, 1], [18, 8]),
    _case("mixture", lambda w: scipy.special.expit(w * np.array([0, -INF, 1])).sum(), 1, 0.19661193),
    _case("logsumexp", lambda w: np.logaddexp.reduce(np.log(w * np.array([0, 2.0]))), 4, 0.25),
    _case("zero weight", lambda w: np.sqrt(w * np.array([0, 1.0])).sum(), 4, 0.25),
    _case("zero row", lambda w: np.sqrt(np.array([[0, 0], [1, 3.0]]) @ w).sum(), [1, 1], [0.25, 0.75]),
    _case("open interval", lambda w: stats.norm.cdf(np.array([INF, 0]), w[0], w[1]).sum(), [0, 1], [-0.39894228, 0]),
    _case("special", lambda x: np.where(x > 0, scipy.special.gammaln(x), 0).sum(), [0, 1], [0, -0.57721566]),
    _case("complex", lambda z: np.where(z != 0, np.log(z), 0).real.sum(), [0, 2j], [0, 0.5j], "complex128"),
    _case("half", lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [-1, 4], [0, 0.25], "float16"),
    _case("norms", lambda x: np.linalg.norm(x[:, None] - x, axis=-1).sum(), *PAIRS),
    _case("by coordinate", lambda x: np.sqrt(sum((c[:, None] - c) ** 2 for c in x.T)).sum(), *PAIRS),
    _case("batch", lambda a: np.linalg.det(np.log(a))[1], [[[0]], [[4]]], [[[0]], [[0.25]]]),
    _case("scan", _in_a_loop, [-1, 0, 4], [0, 0, 0.25]),
    _case("checkpoint", lambda x: gradwire.checkpoint(np.log)(x)[1], [0, 4], [0, 0.25]),
    _case("vmap", lambda x: gradwire.vmap(lambda y: np.where(y > 0, np.sqrt(y), 0))(x).sum(), [-1, 4], [0, 0.25]),
    _case(
        "cond", lambda x: gradwire.vmap(lambda y: gradwire.cond(y > 0, np.sqrt, np.sin, y))(x).sum(), [0, 4], [1, 0.25]
    ),
]
EVERY = CASES + OTHERS


def check(client, case):
    loss, x = functools.partial(case.loss, np), case.array
    gradient = client.grad(loss)(x)
    assert is_right(case, gradient), gradient
    for change in np.ones_like(x), (np.arange(x.size) % 2 * 3).astype(x.dtype).reshape(x.shape):
        slope = client.function(lambda x, change: gradwire.jvp(loss, (x,), (change,))[1])(x, change)
        terms = np.real(change * case.right).astype(float)
        assert slope == pytest.approx(terms.sum(), abs=case.tolerance * np.abs(terms).sum() + 1e-40)


@pytest.mark.parametrize("case", [case for case in EVERY if "2_000_000" not in case.text], ids=lambda case: case.text)
def test_a_case_op_by_op(local, case):
    check(local, case)


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.text)
def test_a_case_compiled(target, case):
    check(target.client, case)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((600_000, 20), (20,)), ((300_000, 20), (20, 20)), ((2, 300_000, 20), (2, 20, 20))]
)
@pytest.mark.slow
def test_a_product_adds_up_many_rows_without_drift(target, x_shape, w_shape):
    def loss(w):
        return np.mean(np.tanh(np.zeros(x_shape, w.dtype, like=w) + 20) @ w)

    w = np.ones(w_shape, np.float32)
    np.testing.assert_allclose(target.client.grad(loss)(w), 20 / w.size, rtol=1e-5)


def test_second_derivatives_and_jacobians_are_guarded_too(target):
    x = np.array([-1.0, 0, 4])
    hessian = target.client.hessian(lambda x: np.where(x > 0, np.sqrt(x), x * x).sum())(x)
    np.testing.assert_array_equal(hessian, np.diag([2, 2, -1 / 32]))
    for outputs in 1, 4:  # in reverse mode, and in forward mode
        jacobian = target.client.jacobian(lambda x, n=outputs: np.tile(np.log(x)[2], n))(x)
        np.testing.assert_array_equal(jacobian, [[0, 0, 0.25]] * outputs)
    points = np.array(PAIRS[0], float)
    hessian = target.client.hessian(lambda x: np.linalg.norm(x[:, None] - x, axis=-1).sum())(points)
    np.testing.assert_allclose(hessian[0, :, 0], np.array([[16, -12], [-12, 9]]) * 2 / 125)


def test_one_singular_entry_of_a_jacobian_leaves_the_others(client):
    with pytest.warns(gradwire.NonFiniteGradientWarning):
        np.testing.assert_array_equal(client.jacobian(np.sqrt)(np.array([0.0, 4])), [[INF, 0], [0, 0.25]])


def test_a_gradient_that_is_only_tested_is_guarded(client):
    def count(x):
        return np.sum(gradwire.grad(lambda x: np.where(x > 0, np.sqrt(x), x).sum())(x) > 0)

    assert client.function(count)(np.array([-1.0, 4])) == 2


@pytest.mark.parametrize(
    ("loss", "x"),
    [
        (lambda x: np.cos(np.sqrt(x)), 0.0),
        (lambda x: np.sqrt(x) ** 2, 0.0),
        (lambda x: np.sqrt(x) * np.sqrt(x), 0.0),
        (lambda x: np.exp(np.log(x)), 0.0),
        (lambda x: 1 / (1 / x), 0.0),
        (lambda x: special.logsumexp(np.log(x * np.array([1, 0]) + np.array([0, 1]))), 0.0),
        (lambda x: gradwire.scan(lambda total, y: (total + np.exp(y), None), 0.0, np.log(x))[0], np.zeros(1)),
        (lambda x: np.cbrt(x**3), 0.0),
        (lambda x: np.sqrt(x[0] - x[1]), np.ones(2)),
        (lambda x: np.sqrt(x) @ np.sqrt(x), np.zeros(2)),
    ],
)
def test_a_real_singularity_stays_visible(target, loss, x):
    def forward(x):
        return gradwire.jvp(loss, (x,), (np.ones_like(x),))[1]

    with warnings.catch_warnings(action="ignore"):
        assert not np.isfinite(target.client.grad(loss)(x)).any()
        assert not np.isfinite(target.client.function(forward)(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scatter_keeps_subnormal_terms_and_totals(target, dtype):
    """Every partial sum is exact, so the order of the terms does not matter."""
    least, tiny = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).tiny
    rows = [[least] * 4, [tiny, -tiny / 2, 0, 0], [1.25 * tiny, -tiny, 0, 0], [0, 3 * least, -0.0, 0], [tiny / 2] * 4]
    terms = np.array([*rows, [1, 2, 0, -4], [least, NAN, least, 0], [least, -INF, least, 0]], dtype)
    index = np.repeat(np.arange(len(terms)), 4)
    found = target.client.grad(lambda t, w: np.sum(t[index] * w))(np.zeros(len(terms), dtype), terms.ravel())
    np.testing.assert_array_equal(found, terms.sum(1))
