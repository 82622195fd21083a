"""A loss computes what it computes locally, or it is refused."""

import contextlib
import itertools
import logging
import math
from fractions import Fraction

import numpy as np
import pytest

import gradwire
from gradwire._trace.dispatch.table import HANDLERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
W = np.array([1.0, 2])


def _edits_its_argument(w):
    w[0] = 0
    return w


@pytest.mark.parametrize(
    ("untraceable", "words"),
    [
        (lambda w: math.exp(w[0]), "cannot become a Python number"),
        (lambda w: np.polyfit([0, 1], w, 1), "polyfit is not supported"),
        (lambda w: w.tobytes(), "tobytes is not supported"),
        (lambda w: w[0].is_integer(), "is_integer is not supported"),
        (lambda w: w.strides, "strides is not supported"),
        (lambda w: np.ones(2).__setitem__(0, w[0]), "carries a gradient"),
        (lambda w: np.maximum(w + 1j, 0).real, "has dtype complex128"),
        (lambda w: w * np.ones(2, np.longdouble), "cannot send"),
        (lambda w: w * np.ma.array([1, 2]), "rules of its own"),
        (lambda w: gradwire.vmap(lambda x: x if x > 0 else -x)(w), "differs for each item"),
        (_edits_its_argument, "argument"),
    ],
)
def test_an_error_of_tracing_stands_though_the_loss_catches_it(local, untraceable, words):
    def loss(w):
        try:
            return np.sum(untraceable(w))
        except Exception:
            return 1e10

    for call in local.grad(loss), local.hessian(loss):
        with pytest.raises(gradwire.GradwireError, match=words):
            call(W)


def test_a_later_error_tells_of_the_one_that_was_caught(local):
    def loss(w):
        value = None
        with contextlib.suppress(TypeError):
            value = math.exp(w[0])
        return value + 1

    with pytest.raises(TypeError, match=r"(?s)NoneType.*caught this error.*cannot become a Python number"):
        local.grad(loss)(W)


def test_a_loss_may_catch_what_numpy_raises_too(client):
    def loss(w):
        for fails in (
            lambda: w[2],
            lambda: w + np.ones(3),
            lambda: w @ np.ones(3),
            lambda: float(w),
            lambda: w.nothing,
            lambda: w.reshape(3),
        ):
            with contextlib.suppress(IndexError, ValueError, TypeError, AttributeError):
                return fails()
        with contextlib.suppress(np.linalg.LinAlgError):
            if np.linalg.cholesky(-np.diag(w))[0, 0] > 0:
                return 0.0
        assert not hasattr(w, "toarray")
        getattr(w, "tobytes", None)
        logging.StreamHandler().emit(logging.makeLogRecord({"msg": "%f", "args": (w[0],)}))
        return w @ w + np.bincount(np.argsort(w), minlength=2).sum()

    np.testing.assert_array_equal(client.grad(loss)(W), 2 * W)


@pytest.mark.parametrize("dtype", "fd")
def test_what_is_exact_in_numpy_is_exact(target, dtype):
    info, whole = np.finfo(dtype), np.arange(1, 40, dtype=dtype)
    tens, twos = np.arange(-37, 39), np.arange(info.minexp - info.nmant, info.maxexp)
    small = np.arange(11, dtype=dtype)
    long_root = 2 ** ((info.nmant + 1) // 2) - np.arange(1, 400, 2, dtype=dtype)
    for function, x, right in [
        (np.log10, np.array([f"1e{k}" for k in tens], dtype), tens),
        (np.log2, np.ldexp(np.ones(1, dtype), twos), twos),
        (np.exp2, twos.astype(dtype), np.ldexp(np.ones(1, dtype), twos)),
        (np.cbrt, whole**3, whole),
        (lambda x: 10**x, small, [10**k for k in range(11)]),
        (lambda x: x ** np.full(1, 3, dtype), whole, whole**3),
        (lambda x: x**1.5, whole**2, whole**3),
        (lambda x: x ** np.full(1, 0.5, dtype), np.square(long_root), long_root),
        (lambda x: np.hypot(3 * x, 4 * x), whole, 5 * whole),
    ]:
        np.testing.assert_array_equal(target.client.function(function)(x), right)
    assert target.client.grad(lambda w, d: np.where(np.log10(d) >= 3, w, 0).sum())(1.0, np.array([10, 1000, 1e6])) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_power_that_is_a_float_is_exact(target, dtype):
    """Each is (r·2ᵉ)ⁿ, asked for as a power of (r·2ᵉ)ᵈ."""
    info, rows = np.finfo(dtype), []
    roots, scales = [-3, -1, 1, 3, 5, 7, 19, 255], [-31, -2, 0, 1, 9]
    for root, scale, d, n in itertools.product(roots, scales, [1, 2, 4, 32], range(-9, 36)):
        x, power = ((root * Fraction(2) ** scale) ** each for each in (d, n))
        in_range = all(float(info.smallest_subnormal) <= abs(each) <= float(info.max) for each in (x, power))
        if in_range and (root > 0 or d == 1) and float(dtype(x)) == x and float(dtype(power)) == power:
            rows.append([x, n / d, power])
    x, y, right = np.array(rows, dtype).T
    assert len(right) > 1000
    np.testing.assert_array_equal(target.client.function(np.power)(x, y), right)


def test_powers_of_integers(target):
    x, y = np.array([[3], [-7], [2], [0]]), np.array([0, 1, 39, 63, 1000])
    np.testing.assert_array_equal(target.client.function(np.power)(x, y), x**y, strict=True)
    with pytest.raises(ValueError, match=r"negative integer powers.*\n.*2\*\*d"):
        target.client.grad(lambda w, d: np.sum(w * 2**d))(np.ones(3), np.array([1, -1, 3]))


def edges(dtype):
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([info.min, info.max, info.max // 1024 + 1, info.max // 1024 + 2, 0, 1, 3], dtype)
    return np.array([0, 1, 1, -0.5, 2, 0.25, 3]).astype(dtype)


def assert_same(got, right):
    for ours, theirs in zip(*[x if isinstance(x, tuple) else [x] for x in (got, right)], strict=True):
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            tolerance = 16 * np.finfo(theirs.dtype).eps
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


DTYPES = [*map(np.dtype, ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32"])]
UFUNCS = [ufunc for name in HANDLERS if isinstance(ufunc := getattr(np, name, None), np.ufunc) and not ufunc.signature]


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@pytest.mark.slow
def test_a_ufunc_of_integers_has_numpys_values_and_dtype(local, ufunc):
    operands = [*map(edges, DTYPES), 2, -1, 300, 2**70, True, 0.5]
    for first, *rest in itertools.product(operands, repeat=ufunc.nin):
        first = first[:, None] if isinstance(first, np.ndarray) else first
        try:
            right = ufunc(first, *rest)
        except (TypeError, ValueError, OverflowError):
            continue
        if np.ndim(right[0] if ufunc.nout > 1 else right) and not (
            ufunc is np.nextafter and right.dtype == np.float16
        ):  # which is refused
            assert_same(local.function(ufunc)(first, *rest), right)


BYTES = np.array([0, 7, 255], np.uint8)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda d: np.clip(d, 0, 300), BYTES),
        (lambda d: d.clip(-5, 8), BYTES),
        (lambda d: np.where(d > 0, d, -1), BYTES),
        (lambda d: d == np.int64(2**53 + 1), np.array([2**53, 2**53 + 1], np.uint64)),
        (lambda d: np.logaddexp(d, d), np.int8([1, 2])),
        (lambda d: d**2, BYTES > 0),
        (lambda d: d**3, BYTES > 0),
        (lambda d: d**-1, BYTES),
        (lambda d: d.sum(), BYTES),
        (lambda d: d.mean(), BYTES),
        (lambda d: np.diff(d), BYTES[::-1]),
        (lambda d: d @ d, BYTES),
        (lambda d: divmod(d, d[0] - 3), np.arange(4100, dtype=np.int32).reshape(100, 41)),
        (lambda d: d @ d, np.int32([100_000, 3])),
        *[(lambda d, p=p: np.linalg.norm(d, p, axis=1), np.ones((2, 0))) for p in (np.inf, -np.inf, 0, 1, 2, 3, -1)],
        *[(lambda d, p=p: np.linalg.norm(d, p), np.ones((2, 0))) for p in (np.inf, 1, -1, "fro")],
    ],
)
def test_corners_of_dtypes_and_shapes(target, function, x):
    try:
        right = function(x)
    except (ValueError, OverflowError) as error:
        with pytest.raises(type(error)):
            target.client.function(function)(x)
    else:
        assert_same(target.client.function(function)(x), right)
