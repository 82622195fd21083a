"""Values that are known exactly: where the frameworks go wrong, and the edges of the number formats."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import gradwire
from gradwire_proto import dtypes
from tests.support import exact
from tests.support.oracle import wide
from tests.support.samples import filled_cells, householder_qr, normal, well_conditioned

inf, nan = math.inf, math.nan
single_and_double = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture
def client(target):
    return target.client


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def qr_of_ones(client, a):
    q, r = np.linalg.qr(a)
    return client.qr_grad(q, r, np.ones_like(q), np.ones_like(r))


def test_qr_of_a_singular_square_matrix(client):
    np.testing.assert_allclose(qr_of_ones(client, [[1.0, 2], [2, 4]]), [[1.699, -1.342], [-1.968, -0.447]], atol=5e-4)


def test_qr_of_a_wide_matrix_whose_last_pivot_is_zero(client):
    right = [[0.008, -1.4, -1.4], [-1.256, -0.2, -0.2]]
    np.testing.assert_allclose(qr_of_ones(client, [[3.0, 0, 1], [4, 0, 2]]), right, atol=1e-12)


@pytest.mark.parametrize("n", [8, 100, 300])
def test_float32_qr_with_a_nearly_dependent_last_column(client, rng, n):
    a = rng.standard_normal((15, n, n)) if n == 8 else well_conditioned(rng, (3, n, n), dtypes.FLOAT32)
    a[..., -1] = np.matmul(a[..., :-1], rng.standard_normal(n - 1)) + 1e-5 * rng.standard_normal(a.shape[:2])
    a = a.astype(np.float32)
    x = torch.from_numpy(wide(a)).requires_grad_()
    q, r = torch.linalg.qr(x)
    (q.sum() + r.sum()).backward()
    q, r = (factor.detach().numpy().astype(np.float32) for factor in (q, r))
    dx = client.qr_grad(q, r, np.ones_like(q), np.ones_like(r))
    errors = np.linalg.norm(dx - x.grad.numpy(), axis=(1, 2)) / np.linalg.norm(x.grad.numpy(), axis=(1, 2))
    assert np.median(errors) < 1e-5


def span_loss_cotangent(q, k, weights):
    """Of Re⟨weights, Q₂Q₂ᴴ⟩."""
    dq = np.zeros_like(q)
    dq[:, k:] = (weights + weights.conj().T) @ q[:, k:]
    return dq


@pytest.mark.parametrize("shape", [(12, 8), (60, 30), (400, 100)])
def test_float32_tall_qr_is_as_accurate_as_its_conditioning_allows(client, rng, shape):
    """The formula divides dQ and Q Qᴴ dQ by R apart, which must lose no more than dividing their difference."""
    a = rng.standard_normal(shape)
    a[:, -1] = a[:, :-1] @ rng.standard_normal(shape[1] - 1) + 1e-4 * rng.standard_normal(shape[0])
    q, r = np.linalg.qr(a)
    arguments = [q, r, rng.standard_normal(q.shape), rng.standard_normal(r.shape)]
    right, dx = client.qr_grad(*arguments), client.qr_grad(*(each.astype(np.float32) for each in arguments))
    assert np.linalg.norm(dx - right) < 1e-5 * np.linalg.norm(right)


def test_complete_qr_with_a_loss_on_the_complement(client):
    q, r = np.linalg.qr(np.eye(3, 2), "complete")
    dx = client.qr_grad(q, r, span_loss_cotangent(q, 2, np.arange(9.0).reshape(3, 3)), None)
    np.testing.assert_allclose(dx, [[0, 0], [0, 0], [-8, -12]], atol=1e-12)


@pytest.mark.parametrize("dtype", dtypes.COMPUTE)
def test_a_loss_on_the_span_allows_any_basis_and_shares_a_batch(client, rng, dtype):
    a, weights = well_conditioned(rng, (6, 2), dtype), normal(rng, (6, 6), dtype)
    x = torch.from_numpy(a).requires_grad_()
    (torch.from_numpy(weights).conj() * -(x @ torch.linalg.pinv(x))).real.sum().backward()

    q, r = np.linalg.qr(a, "complete")
    turned = np.concatenate([q[:, :2], q[:, 2:] @ np.linalg.qr(normal(rng, (4, 4), dtype))[0]], axis=1)
    general = normal(rng, (6, 6), dtype)
    arguments = [turned, q], [r, r], [span_loss_cotangent(turned, 2, weights), general]
    dx = client.qr_grad(*(np.array(each, dtype) for each in arguments))
    tolerance = 100 * dtypes.epsilon(dtype)
    np.testing.assert_allclose(dx[0], x.grad.resolve_conj().numpy(), atol=tolerance)
    (right,) = torch.autograd.grad(householder_qr(x)[0], x, torch.from_numpy(general))
    np.testing.assert_allclose(dx[1], right.resolve_conj().numpy(), atol=tolerance)


@pytest.mark.parametrize("a", [np.eye(4, 2), np.array([[1.0, 2], [3, 4], [0, 0], [0, 0]])])
@single_and_double
def test_the_basis_of_the_complement_has_no_derivative_where_a_reflector_vanishes(client, a, dtype):
    q, r = np.linalg.qr(a.astype(dtype), "complete")
    with pytest.raises(gradwire.NotDifferentiableError, match="Householder"):
        client.qr_grad(q, r, np.arange(16, dtype=dtype).reshape(4, 4))


@pytest.mark.parametrize(("shape", "pivot"), [((3, 3), 1), ((4, 2), 1), ((2, 4), 0), ((100, 100), 57)])
def test_a_zero_pivot_names_its_matrix(client, rng, shape, pivot):
    q, r = np.linalg.qr(rng.standard_normal((2, 3, *shape)))
    r[1, 2, pivot, pivot] = 0
    with pytest.raises(gradwire.NotDifferentiableError, match=rf"qr_grad: matrix \[1, 2\] .* pivot {pivot},"):
        client.qr_grad(q, r, q, r)


def test_the_last_pivot_of_a_complex_matrix_does_not_cancel(client):
    with pytest.raises(gradwire.NotDifferentiableError, match="pivot 1"):
        client.qr_grad(np.eye(2, dtype=complex), np.diag([1 + 0j, 0]), np.ones((2, 2)))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(3, 5, 3), (4, 4), (3, 5), (120, 100)])
def test_mode_r_follows_the_callers_signs(client, rng, shape, dtype):
    a = normal(rng, shape, np.dtype(dtype))
    q, r = np.linalg.qr(a)
    signs = rng.choice([-1, 1], r.shape[:-1])
    q, r, dr = q * signs[..., None, :], r * signs[..., None], normal(rng, r.shape, np.dtype(dtype))
    np.testing.assert_allclose(client.qr_grad(None, r, None, dr, x=a), client.qr_grad(q, r, None, dr), atol=1e-10)


@pytest.mark.parametrize("sign", [1, -1])
def test_mode_r_finds_the_sign_of_a_row_whose_pivot_is_zero(client, sign):
    a = np.array([[3.0, 0, 1], [4, 0, 2]])
    q, r = np.linalg.qr(a)
    q, r, dr = q * [1, sign], r * [[1], [sign]], np.ones((2, 3))
    np.testing.assert_allclose(client.qr_grad(None, r, None, dr, x=a), client.qr_grad(q, r, None, dr), atol=1e-14)


def test_mode_r_takes_an_r_with_its_rows_of_zeros(client, rng):
    a = rng.standard_normal((5, 2))
    q, r = np.linalg.qr(a, "complete")
    dr = rng.standard_normal((5, 2))
    np.testing.assert_allclose(client.qr_grad(None, r, None, dr, x=a), client.qr_grad(q, r, None, dr), atol=1e-13)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (100, 100)])
def test_qr_reads_only_the_upper_triangles(client, rng, shape):
    q, r = np.linalg.qr(rng.standard_normal(shape))
    junk = np.tril(np.full(r.shape, nan), -1)
    np.testing.assert_allclose(client.qr_grad(q, r + junk, q, r + junk), client.qr_grad(q, r, q, r), atol=1e-12)


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("n", [4, 100, 170])
def test_nan_and_inf_stay_in_their_own_matrix(client, rng, n, value):
    a = well_conditioned(rng, (3, n + 2, n), dtypes.FLOAT64)
    (q, r), (full_q, full_r) = np.linalg.qr(a), np.linalg.qr(a, "complete")
    calls = [
        (client.inverse_grad, {"out": r, "out_grad": r}),
        (client.qr_grad, {"q": q, "r": r, "q_grad": a, "r_grad": r}),
        (client.qr_grad, {"q": None, "r": r, "r_grad": r, "x": a}),
        (client.qr_grad, {"q": full_q, "r": full_r, "q_grad": rng.standard_normal(full_q.shape)}),
    ]
    for method, arguments in calls:
        clean = method(**arguments)
        for name in [name for name, array in arguments.items() if array is not None]:
            spoilt = arguments[name].copy()
            spoilt[1, 0, -1] = value
            dx = method(**arguments | {name: spoilt})
            np.testing.assert_allclose(dx[::2], clean[::2], atol=1e-12)
            assert not np.isfinite(dx[1]).all()


REDUCTIONS = [
    ("prod", "d", [2, 0, 3], 1, [0, 6, 0]),
    ("prod", "f", [1e30, 1e30, 0, 0], 1, [0, 0, 0, 0]),
    ("prod", "f", [1e25] * 4 + [1e-25] * 4, 1, [1e-25] * 4 + [1e25] * 4),
    ("prod", "d", [1e200] * 4 + [1e-200] * 4, 1, [1e-200] * 4 + [1e200] * 4),
    ("prod", "d", [2.0**900] * 700 + [2.0**-900] * 700, 1, [2.0**-900] * 700 + [2.0**900] * 700),
    ("prod", "d", [1e300, 1e300, 0], 1e-300, [0, 0, 1e300]),
    ("prod", "d", [5e-324, 2.0**1000, 2.0**70], 1, [inf, 2.0**-1004, 2.0**-74]),
    ("prod", "d", [2.0**-1000, 2.0**-70, 3], 1, [3 * 2.0**-70, 3 * 2.0**-1000, 2.0**-1070]),
    ("prod", "f", [2, -inf, -3], 1, [inf, -6, -inf]),
    ("prod", "f", [inf, 0, 3], 1, [0, inf, nan]),
    ("prod", "f", [2, nan, 3], 1, [nan, 6, nan]),
    ("prod", "F", [1e25j] * 4 + [1e-25] * 4, 1, [1e-25j] * 4 + [1e25] * 4),
    ("prod", "D", [2j, 0, 3], 1j, [0, 6, 0]),
    ("frobenius_norm", "f", [3e20, 4e20], 1, [0.6, 0.8]),
    ("frobenius_norm", "f", [3e-30, 4e-30], 1, [0.6, 0.8]),
    ("frobenius_norm", "f", [2.4e38, 3.2e38], 1, [0.6, 0.8]),
    ("frobenius_norm", "f", [3 * 2.0**-149, 4 * 2.0**-149], 1e38, [0.6e38, 0.8e38]),
    ("frobenius_norm", "d", [1.2e308, 1.6e308], 1, [0.6, 0.8]),
    ("frobenius_norm", "d", [3 * 5e-324, 4 * 5e-324], 1, [0.6, 0.8]),
    ("frobenius_norm", "D", [3j, 4], 1, [0.6j, 0.8]),
    ("frobenius_norm", "F", [2.4e38 + 3.2e38j], 2 + 5j, [1.2 + 1.6j]),
    ("frobenius_norm", "f", [0, 0], inf, [0, 0]),
    ("frobenius_norm", "f", [1, nan], 1, [nan, nan]),
    ("frobenius_norm", "f", [1, inf], 1, [nan, nan]),
    ("logsumexp", "d", [-inf, -inf], inf, [0, 0]),
    ("logsumexp", "f", [0, -inf], inf, [inf, 0]),
    ("logsumexp", "d", [0, 0], 1, [0.5, 0.5]),
    ("logsumexp", "f", [-1e9] * 4, 1, [0.25] * 4),
    ("logsumexp", "f", [inf, 3, inf, -inf], 1, [0.5, 0, 0.5, 0]),
    ("logsumexp", "f", [inf, 3], inf, [inf, 0]),
    ("logsumexp", "f", [3e38, -3e38], 1, [1, 0]),
    ("logsumexp", "f", [0, -100], 1, [1, math.exp(-100)]),
    ("logsumexp", "d", [0, -730], 1, [1, math.exp(-730)]),
    ("logsumexp", "f", [inf, nan, 0], 1, [nan] * 3),
    ("max", "e", [1] * 70_000, 1, [1 / 70_000] * 70_000),
    ("mean", "e", [1] * 70_000, 1, [1 / 70_000] * 70_000),
    ("nanmean", "e", [1] * 70_000, 1, [1 / 70_000] * 70_000),
    ("amax", "f", [1, 3, 3, 2], 1, [0, 0.5, 0.5, 0]),
    ("amax", "f", [0.0, -0.0, -1], 1, [0.5, 0.5, 0]),
    ("amax", "f", [nan, inf, nan], 1, [0.5, 0, 0.5]),
    ("amin", "f", [nan, -inf, 0], 1, [1, 0, 0]),
    ("amax", "f", [-inf, -inf], 1, [0.5, 0.5]),
    ("amax", "f", [1, 2], inf, [0, inf]),
    ("amax", "f", [0, 1e-45, 0], 1e-44, [0, 1e-44, 0]),
    ("amin", "d", [5e-324, 0], 1, [0, 1]),
    ("nansum", "f", [1, nan, inf], inf, [inf, 0, inf]),
    ("nansum", "F", [1, complex(0, nan)], 2j, [2j, 0]),
    ("nanmean", "f", [1, nan, 2], 1, [0.5, 0, 0.5]),
    ("nanmean", "f", [nan, nan], 1, [0, 0]),
    ("nanmean", "F", [1, 2], complex(inf, 2), [complex(inf, 1)] * 2),
    ("mean", "F", [1, 2], complex(inf, 2), [complex(inf, 1)] * 2),
]


@pytest.mark.parametrize(("kind", "dtype", "x", "g", "right"), REDUCTIONS, ids=lambda value: str(value)[:24])
def test_reductions_at_the_edges(client, kind, dtype, x, g, right):
    """Along rows and along columns, beside an ordinary slice that must not be touched."""
    x, right = np.array(x, dtype), np.array(right, dtype)
    beside = client.reduce_grad(kind, np.ones_like(x), np.ones((), dtype))
    pair, grads = np.stack([x, np.ones_like(x)]), np.array([g, 1], dtype)
    for dx in (client.reduce_grad(kind, pair, grads, axis=1), client.reduce_grad(kind, pair.T, grads, axis=0).T):
        assert dx.dtype == dtype
        np.testing.assert_allclose(dx[0], right, rtol=8 * np.finfo(dtypes.compute_dtype(dx.dtype)).eps, atol=0)
        np.testing.assert_array_equal(dx[1], beside)


@functools.cache
def odd_slices(kind, dtype):
    """Long slices of which some hold an odd value, with their cotangents and their exact gradients."""
    info, rng = np.finfo(dtype), np.random.default_rng(1)
    odd = [nan, -nan, inf, -inf, 0.0, -0.0, info.max, -info.max, info.tiny, info.smallest_subnormal]
    x = np.exp(rng.standard_normal((100, 2, 77)) / 10).astype(info.dtype)
    g = rng.standard_normal((100, 2)).astype(info.dtype)
    x[:10, 0, 40] = odd
    x[10, 0], x[11, 0], x[12, 0], x[13, 0] = info.max / 8, x[11, 0] * info.tiny, -inf, [0.0] + [-0.0] * 76
    x[14, 0, [0, 76]], x[15, 0, [3, 4]], x[16, 0, :2], g[17:21, 0] = 9, 0.1, (nan, 9), (0, inf, nan, info.tiny / 8)
    x, g = x.astype(dtype), g.astype(dtype)
    # To a norm, a complex number is two real ones.
    return x, g, exact.reduce_grad(kind, x.view(info.dtype), g.real, 2).view(dtype)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*itertools.product(["amax", "amin", "prod", "frobenius_norm", "logsumexp"], "fd"), ("frobenius_norm", "F")],
)
def test_long_slices_with_one_odd_element_among_ordinary_ones(client, kind, dtype):
    """Slices this long fill whole vectors, and an odd value in one must not spoil its neighbours."""
    x, g, right = (np.concatenate([each] * 20, axis=1) for each in odd_slices(kind, dtype))
    info = np.finfo(dtype)
    along_columns = client.reduce_grad(kind, x.swapaxes(1, 2), g, axis=1).swapaxes(1, 2)
    for dx in client.reduce_grad(kind, x, g, axis=2), along_columns:
        np.testing.assert_allclose(dx, right, rtol=100 * info.eps, atol=2 * info.smallest_subnormal)


@single_and_double
def test_results_large_enough_to_be_streamed_past_the_cache(client, rng, dtype):
    x = rng.standard_normal((1451, 1447)).astype(dtype)
    for axis in 0, 1:
        peaks = x == x.max(axis, keepdims=True)
        right = (peaks / peaks.sum(axis, keepdims=True)).astype(dtype)
        np.testing.assert_array_equal(
            client.reduce_grad("amax", x, np.ones(x.shape[1 - axis], dtype), axis=axis), right
        )
    np.testing.assert_array_equal(client.lu_unpack_grad(x, -x[:1447]), np.tril(x, -1) - np.triu(x))
    np.testing.assert_array_equal(client.fill_diagonal_grad(x), np.where(np.eye(1451, 1447), 0, x))


def test_amax_over_two_axes_of_five(client, rng):
    x, g = rng.permutation(720).reshape(2, 3, 4, 5, 6).astype(float), rng.standard_normal((2, 4, 6))
    right = np.where(x == x.max((1, 3), keepdims=True), g[:, None, :, None, :], 0)
    np.testing.assert_array_equal(client.reduce_grad("amax", x, g, axis=(1, 3)), right)


@pytest.mark.parametrize(("shape", "axis"), [((1_200_000,), 0), ((400_000, 3), 0), ((1100, 1100), 0)])
@pytest.mark.parametrize("kind", ["amax", "nanmean", "prod", "frobenius_norm", "logsumexp"])
def test_slices_that_several_threads_share(client, rng, kind, shape, axis):
    x = np.exp(1e-3 * rng.integers(-9, 10, shape)).astype(np.float32)
    exact = torch.from_numpy(wide(x)).requires_grad_()
    forward = torch.linalg.vector_norm if kind == "frobenius_norm" else getattr(torch, kind)
    forward(exact, dim=axis).sum().backward()
    dx = client.reduce_grad(kind, x, np.ones(shape[1:], np.float32), axis=axis)
    np.testing.assert_allclose(dx, exact.grad.numpy(), rtol=1e-6)


@pytest.mark.parametrize("kind", ["sum", "mean", "nansum"])
@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 11), (ml_dtypes.bfloat16, 8)])
def test_a_wider_cotangent_is_rounded_once(client, kind, dtype, bits):
    # Just over and under halfway between two 16-bit numbers. By way of float32 each would be a tie.
    g = np.array([1 + 2.0**-bits + 2.0**-40, 1 + 3 * 2.0**-bits - 2.0**-40, 1e300, -1e-300, nan])
    dx = client.reduce_grad(kind, np.ones((5, 1), dtype), g, axis=1)
    assert dx.dtype == dtype
    np.testing.assert_array_equal(wide(dx)[:, 0], [1 + 2.0 ** (1 - bits)] * 2 + [inf, 0, nan])


@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.parametrize(
    ("dtype", "cotangent"), [("e", "f"), ("f", "d"), ("d", "e"), ("F", "d"), ("F", "D"), ("D", "f")]
)
def test_the_result_has_the_inputs_dtype_and_the_widest_precision(client, rng, n, dtype, cotangent):
    y, g = (
        normal(rng, (n, n), np.dtype(dtype)).astype(dtype),
        normal(rng, (n, n), np.dtype(cotangent)).astype(cotangent),
    )
    right = -wide(y).conj().T @ wide(g) @ wide(y).conj().T
    dx = client.inverse_grad(y, g)
    assert dx.dtype == dtype
    noise = 100 * dtypes.epsilon(dtypes.compute_dtype(y.dtype, g.dtype)) * np.abs(right).max()
    np.testing.assert_allclose(dx, right, rtol=np.finfo(dtype).eps, atol=noise)


@pytest.mark.parametrize("n", [2, 100])
def test_matrix_gradients_keep_subnormals(client, n):
    eye, tiny = np.eye(n, dtype=np.float32), np.full((n, n), 2.0**-140, np.float32)
    np.testing.assert_array_equal(client.inverse_grad(eye, tiny), -tiny)
    np.testing.assert_array_equal(client.qr_grad(eye, eye, np.tril(tiny), tiny), tiny + np.tril(tiny, -1))


def test_lu_unpack_selects_and_takes_mixed_dtypes(client):
    dx = client.lu_unpack_grad(np.array([[nan, inf], [2, nan]], "e"), np.array([[3, 4], [inf, 5]], ml_dtypes.bfloat16))
    assert dx.dtype == np.float32
    np.testing.assert_array_equal(dx, [[3, 4], [2, 5]])
    dx = client.lu_unpack_grad(None, np.ones((2, 2)), x=gradwire.Spec((2, 2), "complex64"))
    assert dx.dtype == np.complex64
    np.testing.assert_array_equal(dx, [[1, 1], [0, 1]])


def test_fill_diagonal_stops_at_the_last_square_row(client):
    dx = client.fill_diagonal_grad(np.full((5, 3), inf), offset=-1)
    assert np.argwhere(dx == 0).tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize("dtype", dtypes.EXACT)
def test_integers_and_bool_are_moved_exactly(client, dtype):
    g = np.full((7, 3), True if dtype.kind == "b" else np.iinfo(dtype).max, dtype)
    dx = client.fill_diagonal_grad(g, wrap=True)
    np.testing.assert_array_equal(dx, np.where(filled_cells((7, 3), 0, True), dtype.type(0), g), strict=True)
    np.testing.assert_array_equal(client.reduce_grad("sum", g, g[0], axis=0), g, strict=True)
    np.testing.assert_array_equal(client.reduce_grad("sum", g, 1), np.ones_like(g), strict=True)


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_a_sum_converts_a_cotangent_of_any_real_dtype(client, dtype):
    for cotangent in dtypes.REAL + dtypes.EXACT:
        g = np.array(3).astype(cotangent)
        dx = client.reduce_grad("sum", gradwire.Spec((2,), dtype), g)
        assert dx.tobytes() == np.full(2, float(g)).astype(dtype).tobytes()
