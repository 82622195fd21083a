"""The vector exponentials and logarithms, against a wider type."""

import numpy as np
import pytest

from tests.support.kernels import PROCESSORS, Sketch, elementwise

NAMES = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]


def samples(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(40_000 * info.bits // 8), dtype)
    edges = np.log([info.max, info.tiny, info.smallest_subnormal]).astype(float)
    special = [0, 1, 2, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, info.eps, 1 - info.epsneg]
    parts = [
        any_bits[np.isfinite(any_bits)],
        *[rng.uniform(-width, width, 30_000) for width in (0.01, 0.5, 1, 3, 40, 2e6, -1.05 * edges[2])],
        np.arange(0, 2**20, 37) * (np.pi / 2),
        *[edge + rng.uniform(-1, 1, 2000) for edge in edges],
        rng.uniform(0, 2, 2000) * info.tiny,
        1 + rng.uniform(-1e-3, 1e-3, 2000),
        -1 + rng.uniform(0, 1e-3, 2000),
        special,
        np.negative(special),
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


def worst_error(name, x, found, *others):
    """In units of the last place. Infinities, NaNs and signs must be exactly right."""
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble if x.dtype == np.float64 else np.float64), *others)
        rounded = exact.astype(x.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
        return np.max(abs(found - exact)[finite] / np.spacing(abs(rounded[finite])))


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NAMES)
def test_the_error_is_about_two_units_in_the_last_place(name, dtype, processor):
    x = samples(dtype)
    assert worst_error(name, x, elementwise(name, x, processor=processor)) <= (2.5 if name == "tanh" else 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NAMES)
def test_a_scalar_is_as_accurate_as_a_vector(name, dtype):
    x = samples(dtype)[:, None]
    sketch, out = Sketch(*x.shape), np.empty_like(x)
    sketch.store(out, sketch.op(name, sketch.load(x)))
    sketch.run()
    assert worst_error(name, x, out) <= (2.5 if name == "tanh" else 2)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_are_as_accurate(dtype, processor):
    x = samples(dtype)
    y = np.random.default_rng(1).uniform(-1, 1, len(x)) * np.resize([1, 3, 16, 20, 1e-3], len(x))
    y[::7], y[1::7] = np.round(y[::7]), x[::-1][1::7]
    y = y.astype(dtype)
    assert worst_error("power", x, elementwise("power", x, y, processor=processor), y) <= 2


def test_a_kernel_with_very_many_calls_them_as_functions():
    x = np.linspace(0, 3, 37)
    sketch, out = Sketch(37), np.empty(37)
    value, expected = sketch.load(x), x
    for name in ["tanh", "exp", "log1p", "expm1", "log"] * 20:
        value, expected = sketch.op(name, value), getattr(np, name)(expected)
    sketch.store(out, value)
    sketch.run()
    np.testing.assert_allclose(out, expected, rtol=1e-13, atol=1e-14)
