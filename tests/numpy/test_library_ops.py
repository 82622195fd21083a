"""Sorting, running totals, FFTs and decompositions, held to NumPy at the ends of their ranges, on each back end."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire.scipy import linalg
from gradwire_proto.dtypes import BFLOAT16, EXACT
from tests.support.samples import normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

INF, NAN = np.inf, np.nan
# On a GPU one thread takes a row of the first length, a block takes the second, and several share the third.
LENGTHS = 40, 2500, 33_000


@pytest.fixture
def run(target):
    return lambda function, *arrays: target.client.function(function)(*arrays)


def random(shape, dtype):
    return normal(np.random.default_rng(0), shape, np.dtype(dtype))


def spread(rows, n, filler, dtype):
    """Each row's values in order, at random places among n, and `filler` at the others."""
    rng, x = np.random.default_rng(0), np.full((len(rows), n), filler, dtype)
    for row, values in zip(x, rows, strict=True):
        row[np.sort(rng.choice(n, len(values), replace=False))] = values
    return x


def running(run, function, x):
    """Long rows go one at a time, since only then are they shared among blocks."""
    if x.shape[-1] == LENGTHS[-1]:
        return np.stack([run(function, row) for row in x])
    return run(lambda x: function(x, axis=-1), x)


def assert_same(found, expected):
    assert_array_equal(found, expected, strict=True)
    assert_array_equal(np.signbit(found) & ~np.isnan(found), np.signbit(expected) & ~np.isnan(expected))


def test_a_product_stays_zero_though_the_factors_after_it_overflow(run):
    assert_array_equal(run(np.cumprod, np.array([0, 5, 1e200, 1e200, 1])), np.zeros(5))


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_running_product_ends_as_it_does_from_left_to_right(run, dtype, n):
    big, least = 2.0 ** (np.finfo(dtype).maxexp - 2), np.finfo(dtype).smallest_subnormal
    rows = [
        [0, 5, big, -big, 3],
        [1 / big, 1 / big, big, -big, big, big, INF, 2],  # an underflow comes first
        [big, -big, 1 / big, -1 / big, 1 / big, 1 / big, 0, 2],  # an overflow comes first
        [1 / big, big, big, 1 / big, 1 / big, big],  # only the products of parts leave the range
        [least, 3, big, NAN, 0],
        [-INF, 1 / big, -INF, NAN],
    ]
    x = spread(rows, n, 1, dtype)
    assert_same(running(run, np.cumprod, x), np.cumprod(x, axis=-1))


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_running_sum_ends_as_it_does_from_left_to_right(run, dtype, n):
    big, least = 2.0 ** (np.finfo(dtype).maxexp - 1), np.finfo(dtype).smallest_subnormal
    rows = [
        [least, 3 * least, -least, 5 * least],
        [-big, big, big, -big, -big, big],  # only the sums of parts overflow
        [big, big, -big, -big, -big, -big, INF, 1, -INF],
        [-big, -big, big, NAN],
        [INF, -big, -big, -big, -INF],
    ]
    x = spread(rows, n, -0.0, dtype)
    assert_same(running(run, np.cumsum, x), np.cumsum(x, axis=-1))


@pytest.mark.parametrize("n", LENGTHS[:2])
@pytest.mark.parametrize("dtype", ["F", "D"])
def test_complex_running_totals_end_as_they_do_from_left_to_right(run, dtype, n):
    big = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x = spread([[big + 1j, big - 3j, -big, -big + 1j], [1 - big * 1j, -big * 1j, complex(NAN, big)]], n, 0, dtype)
    assert_array_equal(running(run, np.cumsum, x).view(dtype.lower()), np.cumsum(x, axis=-1).view(dtype.lower()))
    rows = [[1j / big, 1 / big, big, big * 1j, big], [1 + 1j, 0, big, big, INF], [big * 1j, big, 1 / big, 1 / big]]
    x = spread(rows, n, 1j, dtype)
    found, expected = running(run, np.cumprod, x), np.cumprod(x, axis=-1)
    assert_array_equal(np.where(np.isfinite(found), found, NAN), np.where(np.isfinite(expected), expected, NAN))


@pytest.mark.parametrize("shape", [(300, 7), (37, 65), (5, 700), (2, 5000), (1, 50_001)], ids=str)
@pytest.mark.parametrize("dtype", ["d", "D"])
def test_running_totals_of_every_shape_are_right(run, dtype, shape):
    x = random(shape, dtype)
    sums, products = run(lambda x, y: (np.cumsum(x, axis=1), np.cumprod(y, axis=1)), x, 1 + x / 100)
    assert_allclose(sums, np.cumsum(x, axis=1), atol=1e-10)
    assert_allclose(products, np.cumprod(1 + x / 100, axis=1), rtol=1e-11)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_the_running_sum_of_weights_never_steps_back(run, dtype):
    """A search in it, as for resampling, relies on that."""
    weights = np.exp(10 * random((40_000,), dtype))
    weights[::3] = 0
    steps = np.diff(run(np.cumsum, weights))
    assert steps.min() == 0
    assert not steps[2::3].any()


@pytest.mark.parametrize("dtype", EXACT[1:], ids=str)
def test_running_totals_of_integers_wrap_around(run, dtype):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 300), dtype) | 1
    sums, products = run(lambda x: (np.cumsum(x, 1, dtype), np.cumprod(x, 1, dtype)), x)
    assert_array_equal(sums, np.cumsum(x, 1, dtype), strict=True)
    assert_array_equal(products, np.cumprod(x, 1, dtype), strict=True)


@pytest.mark.parametrize("dtype", [*map(np.dtype, "efd"), BFLOAT16, *EXACT], ids=str)
def test_a_sort_is_stable_and_orders_every_kind_of_value(run, dtype):
    if dtype in EXACT[1:]:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([low, low + 1, low // 2, 0, 1, high // 2 + 1, high - 1, high], dtype)
    else:
        least = np.ones(1, f"u{dtype.itemsize}").view(dtype).astype(float)[0]
        values = np.array([NAN, -NAN, INF, -INF, 0.0, -0.0, least, 2 * least, -least, 1, -1, -2]).astype(dtype)
    x = np.random.default_rng(0).choice(values, (3, 50))
    expected = np.argsort(x.astype("f") if dtype == BFLOAT16 else x, kind="stable")
    assert_array_equal(run(lambda x: np.argsort(x, kind="stable"), x), expected)


@pytest.mark.parametrize("shape", [(1100, 2), (9, 300), (2, 1024), (3, 1025), (2, 3001), (1, 9000)], ids=str)
def test_rows_of_every_length_are_sorted(run, shape):
    x = np.round(random(shape, "d") * 30)
    x[:, 1::7] = NAN
    assert_array_equal(run(lambda x: np.argsort(x, kind="stable"), x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("n", [100_001, 30])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_a_loop_takes_real_ffts_of_rows_wherever_they_start(run, dtype, n):
    def both_ways(carry, row):
        spectrum = np.fft.rfft(row)
        return carry, (spectrum, np.fft.irfft(spectrum, n))

    x, eps = random((4, n), dtype), np.finfo(dtype).eps
    spectra, again = run(lambda x: gradwire.scan(both_ways, x[0, 0], x)[1], x)
    assert_allclose(spectra, np.fft.rfft(x), atol=100 * eps * n**0.5)
    assert_allclose(again, x, atol=100 * eps)


@pytest.mark.parametrize(
    "dims", [(1,), (2,), (17,), (6, 1), (4, 6), (3, 4, 5), (3, 2, 4, 18), (2, 3, 1, 2, 3)], ids=str
)
def test_ffts_of_any_rank_are_numpys_and_leave_their_inputs_alone(run, dims):
    """The inverse real one is given what is not the spectrum of a real signal."""
    axes = tuple(range(1, 1 + len(dims)))

    def transforms(x, half):
        complex_ones = np.fft.fftn(x, axes=axes), np.fft.ifftn(x, axes=axes)
        real_ones = np.fft.rfftn(x.real, axes=axes), np.fft.irfftn(half, dims, axes)
        return *complex_ones, *real_ones, half * real_ones[1].sum(), x * complex_ones[0]

    arrays = random((3, *dims), "D"), random((3, *dims[:-1], dims[-1] // 2 + 1), "D")
    for found, expected in zip(run(transforms, *arrays), transforms(*arrays), strict=True):
        assert_allclose(found, expected, atol=1e-12, strict=True)


def test_an_inverse_real_fft_ignores_what_a_real_signal_cannot_have(run):
    half = random((2, 5), "D")
    expected = np.fft.irfft(half)
    half.imag[:, [0, -1]] = NAN, INF
    assert_allclose(run(np.fft.irfft, half), expected, atol=1e-15)


def extreme_scales(dtype):
    """Powers of two, at which a matrix of small whole numbers is subnormal, or its squares leave the range."""
    limits = np.finfo(dtype)
    exponents = [limits.minexp - 8, limits.minexp * 3 // 4, 0, limits.maxexp * 3 // 4, limits.maxexp - 12]
    return np.ldexp(np.ones(5, limits.dtype), exponents)


def unscaled(values, scales):
    return values.astype(float) / scales[:, None].astype(float)


@pytest.mark.parametrize("n", [5, 33])
@pytest.mark.parametrize("dtype", "fdFD")
def test_eigh_is_right_at_any_scale(run, dtype, n):
    whole, scales = np.round(random((n, n), dtype) * 4), extreme_scales(dtype)
    a, tolerance = whole + whole.conj().T, 2000 * np.finfo(dtype).eps
    w, v = run(np.linalg.eigh, np.where(np.tri(n, dtype=bool), a * scales[:, None, None], NAN))
    assert_allclose(unscaled(w, scales), [np.linalg.eigvalsh(a)] * 5, atol=tolerance * n)
    assert_allclose((v * np.linalg.eigvalsh(a)) @ v.conj().mT, [a] * 5, atol=tolerance * n)


@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (33, 4), (4, 33)], ids=str)
@pytest.mark.parametrize("dtype", "fD")
def test_svd_is_right_at_any_scale(run, dtype, shape, complete):
    a, scales, k = np.round(random(shape, dtype) * 4), extreme_scales(dtype), min(shape)
    values, tolerance = np.linalg.svd(a, compute_uv=False), 2000 * np.finfo(dtype).eps
    u, s, vh = run(lambda a: np.linalg.svd(a, complete), a * scales[:, None, None])
    assert_allclose(unscaled(s, scales), [values] * 5, atol=tolerance)
    assert_allclose((u[..., :k] * values) @ vh[:, :k], [a] * 5, atol=tolerance)
    for vectors in u, vh.mT:
        assert_allclose(vectors.conj().mT @ vectors, [np.eye(vectors.shape[-1])] * 5, atol=tolerance)


decompositions = pytest.mark.parametrize("name", ["eigh", "svd"])


@decompositions
@pytest.mark.parametrize("n", [4, 33])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(run, name, n):
    a, decompose = random((4, n, n), "d"), getattr(np.linalg, name)
    a[1, 2, 0], a[2, -1, -1], a[3] = NAN, -INF, 0
    results = run(decompose, a)
    assert all(np.isnan(each[1:3]).all() and np.isfinite(each[::3]).all() for each in results)
    assert_allclose(results[name == "svd"][::3], decompose(a[::3])[name == "svd"], atol=1e-13)


@decompositions
@pytest.mark.parametrize("n", [4, 33])
def test_a_failure_to_converge_is_an_error_that_names_the_matrix(target, on_gpu, monkeypatch, name, n):
    """No matrix is known to fail, so NumPy is made to. The test device computes with it too."""
    if on_gpu and target.backend.device != "cpu":
        pytest.skip("cuSOLVER cannot be made to fail")
    a, decompose = random((3, n, n), "d"), getattr(np.linalg, name)
    a[1, 1, 0] = 0

    def failing(a, *arguments, **options):
        if (a[..., 1, 0] == 0).any() and a[..., 2, 0].all():
            raise np.linalg.LinAlgError
        return decompose(a, *arguments, **options)

    monkeypatch.setattr(np.linalg, name, failing)
    with pytest.raises(gradwire.NotDifferentiableError, match=r"matrix \[1\] has .* did not converge\n  at "):
        target.client.function(lambda a: decompose(a)[0])(a)


def test_what_the_host_computes_keeps_its_subnormals(run):
    a = np.diag([-100, 0]).astype(np.float32)
    expected = scipy.linalg.expm(a.astype(float)).astype(np.float32)
    assert 0 < expected[0, 0] < np.finfo(np.float32).tiny
    assert_array_equal(run(linalg.expm, a), expected, strict=True)
