"""The shapes, dtypes, signs and whole numbers that linear algebra gives, held to NumPy and SciPy."""

import numpy as np
import pytest
from numpy.linalg import eig, eigvals, lstsq
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire.scipy import linalg, stats
from tests.support.samples import normal

TALL, LOW_RANK, B = np.array([[1.0, 2], [3, 5], [1, 0]]), np.ones((3, 2)), np.array([1.0, 2, 4])
REAL, ROTATION = np.array([[2.0, 1], [0.5, -3]]), np.array([[1.0, -2], [2, 1]])
TOLD = r".*\n  at .*test_linalg_results"


def assert_same(found, expected):
    for got, right in zip(found, expected, strict=True):
        assert_allclose(got, right, atol=1e-12, strict=True)


@pytest.mark.parametrize("a", [TALL, LOW_RANK, np.eye(3)], ids=["tall", "low rank", "square"])
def test_residuals_are_numpys_and_scipys(local, a):
    def residuals(a):
        fits = [fit(a, b) for fit in (lstsq, linalg.lstsq) for b in (B, TALL + 1)]
        return [fit[1] for fit in (*fits, linalg.lstsq(a, B, lapack_driver="gelsy"))]

    assert_same(local.function(residuals)(a), residuals(a))


def test_a_loss_may_test_for_residuals(target):
    def loss(t, a):
        residuals = lstsq(a, t * B)[1]
        return residuals[0] if len(residuals) else -t

    assert target.client.grad(loss)(1.0, LOW_RANK) == -1
    assert target.client.grad(loss)(1.0, TALL) == pytest.approx(2 * loss(1.0, TALL))


def test_one_trace_for_many_matrices_tells_of_missing_residuals(target):
    count = target.client.function(lambda a: lstsq(a, B)[1].size + a[0, 0], retrace=False)
    assert count(TALL) == 2
    with pytest.raises(gradwire.NotDifferentiableError, match="lstsq gives no residuals.* compute them as" + TOLD):
        count(LOW_RANK)


def test_under_vmap_only_residuals_that_are_read_need_full_rank(local):
    stack = np.stack([TALL, LOW_RANK])
    assert_same(local.function(gradwire.vmap(lambda a: lstsq(a, B)[0]))(stack), [lstsq(a, B)[0] for a in stack])
    residuals = gradwire.vmap(lambda a: lstsq(a, B)[1])
    assert_allclose(local.function(residuals, invalid="nan")(stack), [lstsq(TALL, B)[1], [np.nan]])
    with pytest.raises(gradwire.NotDifferentiableError, match=r"matrix \[1\] has dependent columns"):
        local.function(residuals)(stack)


@pytest.mark.parametrize("a", [REAL, ROTATION, REAL + 0j, np.stack([REAL, ROTATION])], ids=range(4))
def test_eigenvalues_are_real_where_numpys_are(local, a):
    def results(a):
        return *eig(a), eigvals(a), *linalg.eig(a), linalg.eigvals(a), np.isrealobj(eigvals(a) * 2)

    assert_same(local.function(results)(a), results(a))


def test_real_eigenvalues_make_a_real_loss(target):
    def loss(a):
        w = eigvals(a)
        return np.max(w) ** 2 if w.dtype.kind == "f" else np.sum(w.imag**2)

    for a in REAL, ROTATION:
        right = (loss(a + 1e-6 * REAL) - loss(a - 1e-6 * REAL)) / 2e-6
        assert np.sum(target.client.grad(loss)(a) * REAL) == pytest.approx(right)
        slope = target.client.function(lambda a: gradwire.jvp(loss, (a,), (REAL,))[1])(a)
        assert slope == pytest.approx(right)


def test_eigenvalues_may_be_first_read_in_a_loop_or_by_an_edit(local):
    def results(a):
        (w, v), total = eig(a), 0.0
        v[0] = 0
        return v, gradwire.scan(lambda total, k: (total + k * w[0], None), total, B)[0]

    assert_same(local.function(results)(REAL), results(REAL))


def test_eigenvalues_that_cannot_be_looked_at_refuse_a_test_of_their_type(local):
    stack = np.stack([REAL, ROTATION])
    assert_same(local.function(gradwire.vmap(eigvals))(stack), eigvals(stack))
    with pytest.raises(gradwire.UntraceableError, match="whether eigenvalues are real" + TOLD):
        local.function(gradwire.vmap(lambda a: a * np.isrealobj(np.sort(eigvals(a)))))(stack)
    with pytest.warns(RuntimeWarning, match="this dtype is complex where NumPy's may be real"):
        local.function(lambda a: a * (eigvals(a).dtype.kind == "f"), retrace=False)(REAL)


def test_a_loss_that_is_the_same_either_way_takes_one_call(local):
    local.grad(lambda a: abs(eigvals(a)).max() + eigvals(a).real.sum() + lstsq(TALL @ a, B)[0].sum())(REAL)
    assert len(local.graphs) == 1


OPTIONS = [{}, {"lower": False}, {"subset_by_index": (1, 3)}]


@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.slow
def test_on_a_cpu_eigenvectors_have_the_signs_that_they_have_locally(client, dtype):
    a, x = normal(np.random.default_rng(0), (2, 6, 6), np.dtype(dtype))
    b = x @ x.conj().T + np.eye(6)
    np.fill_diagonal(a, a.diagonal().real)

    def vectors(a, b):
        results = [linalg.eigh(a, other, **options) for other in (None, b) for options in OPTIONS]
        results += linalg.eigh(a, driver="ev"), linalg.eigh(a, b, driver="gv"), np.linalg.eigh(a, "U")
        return [v for _, v in results]

    assert_same(client.function(vectors)(a, b), vectors(a, b))


def test_scipys_eigenvectors_have_the_same_derivatives_as_numpys(target):
    def loss(a, eigh):
        w, v = eigh(a)
        return np.sum(ROTATION * ((v * np.log(w)) @ v.T))

    assert_allclose(target.client.grad(loss)(2 * np.eye(2), linalg.eigh), np.eye(2) / 2, atol=1e-15)


@pytest.mark.parametrize("dtype", [np.int64, *[pytest.param(each, marks=pytest.mark.slow) for each in "QiIhb"]])
def test_integer_products_are_exact_and_wrap_around(target, dtype):
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 40, 40), dtype, endpoint=True)

    def products(a, b):
        stacks = a.reshape(100, 4, 4), b.reshape(100, 4, 4)
        others = np.convolve(a[0], b[0]), np.linalg.matrix_power(a[:3, :3], 5), np.tensordot(*stacks, (0, 0))
        return (a @ b[0]) % 100, a.dot(b), np.einsum("bij,bkj->bik", *stacks), a[:, :0] @ b[:0], (a > 0) @ b[0], *others

    for found, expected in zip(target.client.function(products)(a, b), products(a, b), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("least", [0, 1e-12, 1], ids=["singular", "nearly", "definite"])
@pytest.mark.slow
def test_a_normal_distribution_may_have_a_singular_covariance(client, least):
    basis = np.linalg.qr(np.sin(np.arange(9.0) ** 2).reshape(3, 3)).Q

    def results(t):
        turned = basis + t * np.eye(3)
        cov, points = (turned * [least, 1, 1]) @ turned.T, np.eye(3)[::-1] @ turned.T
        return stats.multivariate_normal.logpdf(
            points, cov=cov, allow_singular=True
        ), stats.multivariate_normal.entropy(cov=cov)

    def loss(t):
        densities, entropy = results(t)
        return densities[0] + 2 * entropy

    assert_same(client.function(results)(0.0), results(0.0))
    right = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert client.function(lambda t: [gradwire.grad(loss)(t), gradwire.jvp(loss, (t,), (1.0,))[1]])(
        0.0
    ) == pytest.approx([right] * 2)
