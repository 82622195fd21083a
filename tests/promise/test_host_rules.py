"""The rules of the special functions that SciPy computes, and of `betaln` of negative numbers, across their range."""

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import gradwire
from gradwire.scipy import special
from tests.promise.test_accuracy import SPECIAL_ULPS, gradients_and_tolerances
from tests.support.distributions import log_beta_density, log_gamma_density

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
COUNT = 60
RNG = np.random.default_rng(0)


def shapes():
    return 10 ** np.where(RNG.random(COUNT) < 0.5, RNG.uniform(-2, 3, COUNT), RNG.uniform(-12, 14, COUNT))


def chances():
    return 10 ** -(10 ** RNG.uniform(-6, 2, COUNT))


def negatives():
    return RNG.uniform(-1, 0.3, COUNT) * 10 ** RNG.uniform(-3, 6, COUNT)


def _gamma(a, x):
    return mp.exp(log_gamma_density(a, x))


def _beta(a, b, x):
    return mp.exp(log_beta_density(a, b, x))


def _of_betaln(a, b):
    return mp.digamma(a) - mp.digamma(a + b)


A, B, P = shapes(), shapes(), chances()
# The function, its arguments, and its slope by the last of them. The points of a tail are quantiles, so that it is
# in range. An inverse's slope is taken at its own result.
RULES = {
    "gammainc": (scipy.special.gammainc, [A, scipy.special.gammaincinv(A, P)], _gamma),
    "gammaincc": (scipy.special.gammaincc, [A, scipy.special.gammainccinv(A, P)], lambda a, x: -_gamma(a, x)),
    "betainc": (scipy.special.betainc, [A, B, scipy.special.betaincinv(A, B, P)], _beta),
    "betaincc": (scipy.special.betaincc, [B, A, scipy.special.betaincinv(B, A, P)], lambda *x: -_beta(*x)),
    "gammaincinv": (scipy.special.gammaincinv, [A, P], lambda a, x: 1 / _gamma(a, x)),
    "gammainccinv": (scipy.special.gammainccinv, [A, P], lambda a, x: -1 / _gamma(a, x)),
    "betaincinv": (scipy.special.betaincinv, [A, B, P], lambda *x: 1 / _beta(*x)),
    "beta": (scipy.special.beta, [A, B / 1e6], lambda b, a: _of_betaln(a, b)),
    "betaln": (scipy.special.betaln, [negatives(), negatives()], lambda b, a: _of_betaln(a, b)),
    "zeta": (special.zeta, [1 + 10 ** RNG.uniform(-6, 1.3, COUNT), A], lambda s, x: -s * mp.zeta(s + 1, x)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_holds_across_its_range(client, name, dtype):
    function, arguments, slope = RULES[name]
    *fixed, x = arguments = np.array(arguments, dtype)

    def both_modes(fixed, x):
        value, back = gradwire.vjp(lambda x: function(*fixed, x), x)
        return value, back(np.ones_like(x))[0], gradwire.jvp(lambda x: function(*fixed, x), (x,), (np.ones_like(x),))[1]

    values, *modes = client.function(both_modes)(np.array(fixed), x)
    points, info, checked = np.array([*fixed, values]) if name.endswith("inv") else arguments, np.finfo(dtype), 0
    if name == "beta":  # its slope is a multiple of SciPy's value, and has that value's error
        modes = [each / values for each in modes]
    for point, value, *found in zip(points.T, values, *modes, strict=True):
        if not all(info.tiny <= abs(each) < np.inf for each in (value, *point)) or point[-1] == 1:
            continue
        with mp.workdps(60):
            ((right, unit),) = gradients_and_tolerances(slope, point, info)
            if info.tiny <= abs(right) < info.max / 2 and unit < abs(right) * 1e-3:
                checked += 1
                assert all(abs(right - float(each)) <= SPECIAL_ULPS * unit for each in found), (point, found, right)
    assert checked >= COUNT / 4
