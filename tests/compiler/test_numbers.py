"""Every elementwise op and cast in a kernel, against NumPy, on the values where they could differ."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from gradwire_graph import reference
from gradwire_graph.graph import OPS, apply
from gradwire_graph.ops.elementwise import Cast, Elementwise, Exponent, Ldexp, Mantissa
from gradwire_proto.dtypes import ALL, COMPLEX, FLOAT32, FLOAT64, HALF, epsilon
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.special import FORMULAS

# Casts have their own test below, and tests/promise holds the special functions to mpmath and the draws to JAX's.
_ELSEWHERE = "cast", "bitcast", "where", "threefry", *FORMULAS
NAMES = [name for name, op in OPS.items() if issubclass(op, Elementwise) and op.public and name not in _ELSEWHERE]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
        return np.concatenate([np.array([0, 1, 2, 7, 100, -3]).astype(dtype), limits])
    if dtype in COMPLEX:
        # What becomes of an infinite part differs between C libraries, so these are finite.
        parts = [1e-9, 0.3, -0.4, -2.5, 3]
        return np.array([0, 2, -4, 1j, *itertools.starmap(complex, itertools.product(parts, parts))], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-3, 0.5, 1, 1.7, 3, 20, info.max, np.inf, np.nan]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)], dtype)


def assert_same(result, expected, name, ulps=4):
    assert result.dtype == expected.dtype, name
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected, name)
        return
    least = float(ml_dtypes.finfo(result.real.dtype).smallest_subnormal)
    wide = [each.astype(complex if each.dtype in COMPLEX else float) for each in (result, expected)]
    np.testing.assert_allclose(*wide, rtol=ulps * epsilon(result.dtype), atol=least * (ulps > 0), err_msg=name)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_functions(loader, traced, run, dtype):
    names = [name for name in NAMES if dtype in OPS[name].takes]
    a, b = awkward(dtype)[:, None], awkward(dtype)
    function = traced(lambda a, b: [apply(name, *(a, b)[: OPS[name].arity]) for name in names], a, b)
    results = run(compile_function(function, loader.target), a, b)
    for name, result, expected in zip(names, results, reference.evaluate(function, [a, b]), strict=True):
        if dtype in COMPLEX and name == "log1p":  # NumPy's adds the 1 first, and loses the digits of a small number
            expected = np.where(abs(a) < 1e-6, a - a * a / 2, expected)
        assert_same(result, expected, name, 32 if dtype in COMPLEX else 4)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_numbers_near_the_ends_of_the_range(loader, traced, run, dtype):
    info = np.finfo(dtype)
    z = (np.array([0.6 + 0.8j, -0.8 + 0.6j]) * np.array([[info.max / 2], [info.tiny / 16]], float)).astype(dtype)
    function = traced(lambda z: [apply("sqrt", z), abs(z), z / z, apply("log", z)], z)
    results = run(compile_function(function, loader.target), z)
    for result, expected in zip(results, [np.sqrt(z), abs(z), np.ones_like(z), np.log(z)], strict=True):
        assert_same(result, expected, "", 32)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_casts(loader, traced, run, dtype):
    x = awkward(dtype)
    targets = COMPLEX if dtype in COMPLEX else ALL
    function = traced(lambda x: [Cast(target)(x) for target in targets], x)
    results = run(compile_function(function, loader.target), x)
    for target, result, expected in zip(targets, results, reference.evaluate(function, [x]), strict=True):
        # No integer stands for a float that is out of range.
        defined = (x >= 0) & (x < 100) if target.kind in "iu" and dtype.kind not in "biu" else slice(None)
        assert_same(result[defined], expected[defined], str(target), ulps=0)


@pytest.mark.parametrize("half", HALF, ids=str)
@pytest.mark.parametrize("wide", [FLOAT32, FLOAT64], ids=str)
def test_every_16_bit_number_and_every_tie_between_two(loader, traced, run, half, wide):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    ties = every[:-1].astype(wide) / 2 + every[1:].astype(wide) / 2
    x = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    function = traced(lambda every, x: [every.astype(wide), x.astype(half)], every, x)
    results = run(compile_function(function, loader.target), every, x)
    for result, expected in zip(results, reference.evaluate(function, [every, x]), strict=True):
        assert_same(result, expected, "", ulps=0)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_powers_of_two(loader, traced, run, dtype):
    x, power = awkward(dtype)[:, None], np.arange(-4100, 4100, dtype=np.int32)
    function = traced(lambda x, power: [Exponent()(x), Mantissa()(x), Ldexp()(x, power)], x, power)
    results = run(compile_function(function, loader.target), x, power)
    for result, expected in zip(results, reference.evaluate(function, [x, power]), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("exponent", [0, 1, 3, -1, -6, 16, 0.5, -0.5, 2.5, -7.5])
def test_constant_powers(loader, traced, run, exponent):
    x = awkward(FLOAT64)
    (result,) = run(compile_function(traced(lambda x: apply("power", x, exponent), x), loader.target), x)
    assert_same(result, np.power(x, np.full_like(x, exponent)), "", 16)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_a_16_bit_input_is_compared_with_a_computed_value(client, dtype):
    def compared(x):
        y = x * x
        return [
            compare(a, b)
            for compare in (np.less, np.less_equal, np.greater, np.greater_equal)
            for a, b in [(x, y), (y, x), (x, 0)]
        ]

    x = np.array([-1, 0, 0.5, 1, 2], dtype)
    assert np.array_equal(client.function(compared)(x), compared(x))
