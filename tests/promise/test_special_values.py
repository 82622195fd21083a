"""The values of the special functions, against mpmath across their ranges and against SciPy at their edges."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
import scipy.special

from gradwire.scipy import special
from gradwire_graph.ops import OPS
from gradwire_graph.ops.special import GeneratedSpecial, HostSpecial
from gradwire_server.compiler.special import FORMULAS
from tests.support.precise import erfcinv, erfcx

ULPS = 8
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::gradwire.NonFiniteGradientWarning")
both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class Function(NamedTuple):
    exact: Callable
    low: float = -math.inf
    high: float = math.inf
    # Where a value is a difference that passes through zero, the size of its terms. Errors are relative to that.
    terms: Callable = lambda *xs: 0


def _erfc(x):
    return 2 - _erfc(-x) if x < 0 else erfcx(x) * mp.exp(-x * x)


def _log_ndtr(x):
    tail = _erfc(abs(x) / mp.sqrt(2)) / 2
    return mp.log(tail) if x < 0 else mp.log1p(-tail)


def _gammaln(x):
    return mp.loggamma(x) if x > 0 else mp.log(mp.pi / abs(mp.sinpi(x))) - mp.loggamma(1 - x)


def _digamma(x):
    return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)


def _trigamma(x):
    return mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)


def _betaln(a, b):
    with mp.extraprec(abs(mp.mag(a)) + abs(mp.mag(b))):
        return _gammaln(a) + _gammaln(b) - _gammaln(a + b)


def _terms_of_betaln(a, b):
    """With a negative argument, a + b may be rounded beside a pole."""
    of_sum = abs(_gammaln(a + b)) + abs((a + b) * _digamma(a + b)) if min(a, b) < 0 and a + b < 100 else 0
    return 1 + abs(_gammaln(min(a, b, 4))) + of_sum


def _amplitude(x):
    return 1 / mp.sqrt(abs(x)) if abs(x) > 0.5 else 0


FUNCTIONS = {
    "erf": Function(lambda x: mp.erf(x) if abs(x) < 100 else mp.sign(x)),
    "erfc": Function(_erfc),
    "erfcx": Function(erfcx, low=-100),
    "erfinv": Function(mp.erfinv, -1, 1),
    "erfcinv": Function(erfcinv, 0, 2),
    "ndtr": Function(lambda x: _erfc(-x / mp.sqrt(2)) / 2),
    "log_ndtr": Function(_log_ndtr),
    "ndtri": Function(lambda p: -mp.sqrt(2) * erfcinv(2 * p), 0, 1),
    "gamma": Function(mp.gamma, -1e4, 1e4),
    "rgamma": Function(mp.rgamma, -1e4, 1e4),
    "gammaln": Function(_gammaln, terms=lambda x: 1 + _gammaln(1 - x) if x < 0 else 0),
    "gammasgn": Function(lambda x: mp.sign(mp.sinpi(x)) if x < 0 else 1),
    "digamma": Function(_digamma, terms=lambda x: 1 + mp.log(1 - x) if x < 0 else 0),
    "trigamma": Function(_trigamma),
    "betaln": Function(_betaln, -100, terms=_terms_of_betaln),
    **{f"i{n}": Function(functools.partial(mp.besseli, n)) for n in (0, 1)},
    **{f"i{n}e": Function(lambda x, n=n: mp.besseli(n, x) * mp.exp(-abs(x))) for n in (0, 1)},
    **{f"k{n}": Function(functools.partial(mp.besselk, n), 0) for n in (0, 1)},
    **{f"k{n}e": Function(lambda x, n=n: mp.besselk(n, x) * mp.exp(x), 0) for n in (0, 1)},
    **{f"j{n}": Function(functools.partial(mp.besselj, n), terms=_amplitude) for n in (0, 1)},
    **{f"y{n}": Function(functools.partial(mp.bessely, n), 0, terms=_amplitude) for n in (0, 1)},
}
# Where a formula changes its expression, has a root or a pole, or leaves the range of a dtype.
LANDMARKS = [0.5, 1, 1.4616321449683623, 2, 3, 4, 6, 9.3, 10, 13.5, 15, 24, 26.6, 35, 38, 91, 101, 171.6, 177, 713, 740]


def computed(client, name, *arrays):
    if name == "trigamma":
        return client.grad(lambda x: scipy.special.digamma(x).sum())(*arrays)
    return client.function(getattr(scipy.special, name))(*arrays)


def sweep(rng, dtype, count):
    """Numbers of any size, ordinary ones, and some at every distance from each landmark, with both signs."""
    info = np.finfo(dtype)
    any_size = np.ldexp(rng.uniform(1, 1.999, count), rng.integers(info.minexp - info.nmant, info.maxexp, count))
    offsets = rng.uniform(-1, 1, count) * 2.0 ** -rng.integers(2, info.nmant, count)
    near_landmarks = np.resize(LANDMARKS, count) * (1 + offsets)
    parts = any_size, 2 ** rng.uniform(-4, 6, count), rng.uniform(0, 4, count), near_landmarks, 1 - abs(offsets[::4])
    sizes = np.concatenate(parts)
    fixed = [*LANDMARKS, info.smallest_subnormal, 1.1 / float(info.max), info.max]
    return rng.permutation([*sizes * rng.choice([-1, 1, 1], len(sizes)), *fixed]).astype(dtype)


@functools.cache
def references(name, dtype, count):
    """The points, each exact value as a float and the rest of it, and the size of a unit of error there."""
    function, info, rng = FUNCTIONS[name], np.finfo(dtype), np.random.default_rng(zlib.crc32(name.encode()))
    points = np.stack([sweep(rng, dtype, count) for _ in range(OPS[name].arity)])
    may_be_pole = (points <= 0) & (points == np.rint(points)) & ("gamma" in name or name == "betaln")
    points = points[:, ((points > function.low) & (points < function.high) & ~may_be_pole).all(0)]
    rows = []
    with mp.workprec(100):
        for point in points.T:
            xs = [mp.mpf(float(x)) for x in point]
            exact = function.exact(*xs)
            unit = max(max(abs(exact), function.terms(*xs)) * float(info.eps), float(info.smallest_subnormal))
            rows.append([dtype(exact), float(exact - float(dtype(exact))), float(unit)])
    return points, *np.array(rows).T


def errors_of(client, name, dtype, count):
    points, rounded, rest, unit = references(name, dtype, count)
    found = computed(client, name, *points)
    assert found.dtype == dtype
    errors = np.where(np.isinf(rounded) & (found == rounded), 0, abs(found - rounded - rest) / unit)
    return points, np.nan_to_num(errors, nan=np.inf)


def test_every_generated_function_has_a_formula_and_a_reference():
    assert {name for name, op in OPS.items() if issubclass(op, GeneratedSpecial)} == set(FORMULAS) == set(FUNCTIONS)


@both_precisions
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_a_function_holds_across_its_range(target, name, dtype):
    points, errors = errors_of(target.client, name, dtype, 42)
    assert len(errors) > 30
    assert errors.max() <= ULPS, f"{errors.max():.3g} ulps at {points[:, errors.argmax()]}"


def edges(dtype):
    sizes = [0, np.finfo(dtype).tiny, 0.5, 1, 2, 2.5, 3, 800, 1e30, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


@both_precisions
def test_poles_infinities_and_what_is_outside_a_domain_are_as_in_scipy(target, dtype):
    names = [name for name in FUNCTIONS if OPS[name].public and OPS[name].arity == 1]
    x = edges(dtype)
    results = target.client.function(lambda x: [getattr(scipy.special, name)(x) for name in names])(x)
    for name, found in zip(names, results, strict=True):
        # SciPy loses the phase of a Bessel function of a huge number, which the test above holds to mpmath.
        np.testing.assert_allclose(
            found, getattr(scipy.special, name)(x), 1e-5, 1e-14 * (name[0] in "jy"), err_msg=name
        )


@both_precisions
def test_betaln_at_its_poles_is_as_in_scipy(target, dtype):
    a = np.array([-np.inf, -3, -2.5, -1, -0.5, 0, 0.5, 1, 2, 3, 5, 1e10], dtype)[:, None]
    b = np.append(a, dtype(np.inf))
    found = computed(target.client, "betaln", a, b)
    # SciPy subtracts logarithms, and so loses digits at the larger of these.
    np.testing.assert_allclose(found, scipy.special.betaln(a, b), 1e-5, 1e-6)
    assert np.isnan(computed(target.client, "betaln", np.array([np.nan, 5], dtype), np.array([5, np.nan], dtype))).all()


@both_precisions
def test_factorials_and_other_exact_values_are_exact(target, dtype):
    def values(n, zero):
        at_zero = [getattr(scipy.special, name)(zero) for name in ("erfc", "erfcx", "i0", "i0e", "j0")]
        ones = [*at_zero, scipy.special.ndtr(zero) * 2, scipy.special.rgamma(zero + 2)]
        zeros = [scipy.special.gammaln(zero + 1), scipy.special.gammaln(zero + 2), scipy.special.ndtri(zero + 0.5)]
        return scipy.special.gamma(n + 1), np.stack(ones), np.stack([*zeros, scipy.special.betaln(zero + 1, zero + 1)])

    count = 14 if dtype == np.float32 else 23
    factorials, ones, zeros = target.client.function(values)(np.arange(count, dtype=dtype), np.zeros(2, dtype))
    assert factorials.tolist() == [math.factorial(n) for n in range(count)]
    assert (ones == 1).all()
    assert (zeros == 0).all()


@pytest.mark.parametrize(("dtype", "k"), [(np.float32, 100), (np.float64, 800)])
def test_a_von_mises_loss_at_a_concentration_whose_exponential_overflows(target, dtype, k):
    def loss(k, x):
        return np.sum(np.log(scipy.special.i0e(k)) + k - k * np.cos(x))

    value, slope = target.client.value_and_grad(loss)(np.array([k], dtype), np.array([0.25], dtype))
    i0, i1 = mp.besseli(0, k), mp.besseli(1, k)
    right = [float(mp.log(i0) - k * mp.cos(0.25)), float(i1 / i0 - mp.cos(0.25))]
    np.testing.assert_allclose([value, *slope], right, rtol=2 * k * np.finfo(dtype).eps)


def test_the_quantile_of_a_subnormal_probability(target):
    found = computed(target.client, "ndtri", np.array([1e-40], np.float32))
    np.testing.assert_allclose(found, -13.310922, rtol=4 * np.finfo(np.float32).eps)


@both_precisions
def test_a_function_with_no_formula_gives_scipys_double_precision_value(target, dtype):
    def values(a, x):
        gammas = [getattr(scipy.special, f"gamma{name}")(a, x) for name in ("inc", "incc", "incinv", "inccinv")]
        betas = [scipy.special.beta(a, x), scipy.special.betainc(a, a, x), scipy.special.betaincinv(a, a, x)]
        return *gammas, *betas, special.zeta(a, x)

    a, x = np.array([[0.5], [3], [200]], dtype), np.array([0, 1e-40, 0.3, 0.999, 1], dtype)
    found = target.client.function(values)(a, x)
    np.testing.assert_array_equal(found, np.array(values(a.astype(float), x.astype(float)), dtype), strict=True)
    np.testing.assert_allclose(found[5][2, 2], float(mp.betainc(200, 200, 0, float(x[2]), True)), rtol=1e-6)


def test_the_first_polygamma_functions_need_no_library(target, monkeypatch):
    monkeypatch.setattr(HostSpecial, "evaluate", lambda op, *arrays: np.full_like(arrays[0], np.nan))
    x = np.array([0.5, 1, -2.5])
    found = target.client.function(lambda x: [special.polygamma(order, x) for order in (0, 1)])(x)
    np.testing.assert_allclose(found, scipy.special.polygamma([[0], [1]], x), rtol=1e-14)
