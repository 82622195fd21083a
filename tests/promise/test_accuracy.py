"""Every rule, and every elementary function, against mpmath, from the subnormal numbers to the largest.

Wherever the value is finite and the derivative is a normal number, the derivative is within ULPS units in its last
place, times its condition number if that is above 1.
"""

import functools
import warnings
import zlib

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import gradwire
from gradwire.scipy import special
from tests.support.precise import erfcinv, erfcx

ULPS = 16
VALUE_ULPS = 8
# Some rules of special functions are differences of values that nearly cancel.
SPECIAL_ULPS = 256
pytestmark = pytest.mark.filterwarnings("ignore::gradwire.NonFiniteGradientWarning")


def _shares(*xs):
    weights = [mp.exp(x - max(xs)) for x in xs]
    return [weight / mp.fsum(weights) for weight in weights]


def _directions(*xs):
    return [mp.conj(x) / mp.sqrt(mp.fsum(abs(y) ** 2 for y in xs)) for x in xs]


def _deviations(*xs):
    return [x - mp.fsum(xs) / len(xs) for x in xs]


def _of_norm(order):
    def slopes(*xs):
        norm = mp.fsum(abs(x) ** order for x in xs) ** (mp.mpf(1) / order)
        return [mp.conj(mp.sign(x)) * (abs(x) / norm) ** (order - 1) for x in xs]

    return slopes


def _bessel_k(order, x):
    return mp.besselk(order, x) * mp.exp(x)


def _bessel_i(order, x):
    return mp.besseli(order, x) * mp.exp(-abs(x))


def _rgamma_slope(x):
    if x > 0:
        return -mp.rgamma(x) * mp.digamma(x)
    return mp.gamma(1 - x) * (mp.cospi(x) - mp.sinpi(x) * mp.digamma(1 - x) / mp.pi)


# The partial derivatives of each function. The gradient of the real part is their conjugate.
ANALYTIC = {
    np.sqrt: lambda x: 1 / (2 * mp.sqrt(x)),
    np.square: lambda x: 2 * x,
    np.reciprocal: lambda x: -1 / x**2,
    np.exp: mp.exp,
    np.exp2: lambda x: 2**x * mp.ln2,
    np.expm1: mp.exp,
    np.log: lambda x: 1 / x,
    np.log2: lambda x: 1 / (x * mp.ln2),
    np.log10: lambda x: 1 / (x * mp.ln10),
    np.log1p: lambda x: 1 / (1 + x),
    np.sin: mp.cos,
    np.cos: lambda x: -mp.sin(x),
    np.tan: lambda x: mp.sec(x) ** 2,
    np.sinh: mp.cosh,
    np.cosh: mp.sinh,
    np.tanh: lambda x: mp.sech(x) ** 2,
    np.arcsin: lambda x: 1 / (mp.sqrt(1 - x) * mp.sqrt(1 + x)),
    np.arccos: lambda x: -1 / (mp.sqrt(1 - x) * mp.sqrt(1 + x)),
    np.arctan: lambda x: 1 / (1 + x * x),
    np.arcsinh: lambda x: 1 / (mp.sqrt(1 - 1j * x) * mp.sqrt(1 + 1j * x)),
    np.arccosh: lambda x: 1 / (mp.sqrt(x - 1) * mp.sqrt(x + 1)),
    np.arctanh: lambda x: 1 / (1 - x * x),
    np.absolute: lambda x: mp.conj(x) / abs(x),
    np.multiply: lambda a, b: (b, a),
    np.divide: lambda a, b: (1 / b, -a / b**2),
    np.power: lambda x, y: (y * x**y / x, x**y * mp.log(x)),
}
OF_COMPLEX = {np.angle: lambda z: -1j / z, np.sign: lambda z: (z.imag**2 + 1j * z.real * z.imag) / abs(z) ** 3}
OF_REAL = {
    np.cbrt: lambda x: 1 / (3 * mp.cbrt(x * x)),
    np.sinc: lambda x: -(mp.pi**2) * x / 3 * mp.hyp0f1(2.5, -((mp.pi * x / 2) ** 2)),
    np.hypot: _directions,
    np.arctan2: lambda y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
    np.logaddexp: _shares,
    np.logaddexp2: lambda a, b: _shares(a * mp.ln2, b * mp.ln2),
    scipy.special.expit: lambda x: mp.sech(x / 2) ** 2 / 4,
    scipy.special.log_expit: lambda x: 1 / (1 + mp.exp(x)),
    scipy.special.logit: lambda x: 1 / (x * (1 - x)),
    scipy.special.entr: lambda x: -mp.log(x) - 1,
    scipy.special.xlogy: lambda x, y: (mp.log(y), x / y),
    scipy.special.xlog1py: lambda x, y: (mp.log1p(y), x / (1 + y)),
    scipy.special.rel_entr: lambda x, y: (mp.log(x / y) + 1, -x / y),
    scipy.special.kl_div: lambda x, y: (mp.log(x / y), 1 - x / y),
    scipy.special.exprel: lambda x: mp.hyp1f1(2, 3, x) / 2,
}
SPECIAL = {
    scipy.special.erf: lambda x: 2 * mp.exp(-x * x) / mp.sqrt(mp.pi),
    scipy.special.erfc: lambda x: -2 * mp.exp(-x * x) / mp.sqrt(mp.pi),
    scipy.special.erfcx: lambda x: 2 * x * erfcx(x) - 2 / mp.sqrt(mp.pi) if x < 1e10 else -erfcx(x) / x,
    scipy.special.erfinv: lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(mp.erfinv(x) ** 2),
    scipy.special.erfcinv: lambda y: -mp.sqrt(mp.pi) / 2 * mp.exp(erfcinv(y) ** 2),
    scipy.special.ndtri: lambda p: mp.sqrt(2 * mp.pi) * mp.exp(erfcinv(2 * p) ** 2),
    scipy.special.ndtr: mp.npdf,
    scipy.special.log_ndtr: lambda x: mp.npdf(x) / mp.ncdf(x) if x > -1e20 else -x,
    scipy.special.gamma: lambda x: mp.gamma(x) * mp.digamma(x),
    scipy.special.gammaln: mp.digamma,
    scipy.special.rgamma: _rgamma_slope,
    scipy.special.digamma: lambda x: mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x),
    scipy.special.betaln: lambda a, b: [mp.digamma(x) - mp.digamma(a + b) for x in (a, b)],
    scipy.special.j0: lambda x: -mp.j1(x),
    scipy.special.j1: lambda x: mp.j0(x) - mp.j1(x) / x,
    scipy.special.y0: lambda x: -mp.bessely(1, x),
    scipy.special.y1: lambda x: mp.bessely(0, x) - mp.bessely(1, x) / x,
    scipy.special.i0: lambda x: mp.besseli(1, x),
    scipy.special.i1: lambda x: mp.besseli(0, x) - mp.besseli(1, x) / x,
    scipy.special.i0e: lambda x: _bessel_i(1, x) - mp.sign(x) * _bessel_i(0, x),
    scipy.special.i1e: lambda x: _bessel_i(0, x) - _bessel_i(1, x) * (1 / x + mp.sign(x)),
    scipy.special.k0: lambda x: -mp.besselk(1, x),
    scipy.special.k1: lambda x: -mp.besselk(0, x) - mp.besselk(1, x) / x,
    scipy.special.k0e: lambda x: _bessel_k(0, x) - _bessel_k(1, x),
    scipy.special.k1e: lambda x: _bessel_k(1, x) * (1 - 1 / x) - _bessel_k(0, x),
}
# Each is of three numbers, and has the dtypes that it takes.
REDUCTIONS = {
    "mean": (np.mean, lambda *xs: [mp.mpf(1) / 3] * 3, "fdFD"),
    "prod": (np.prod, lambda a, b, c: (b * c, a * c, a * b), "fdFD"),
    "var": (np.var, lambda *xs: [2 * mp.conj(x) / 3 for x in _deviations(*xs)], "fdFD"),
    "std": (np.std, lambda *xs: [x / mp.sqrt(3) for x in _directions(*_deviations(*xs))], "fdFD"),
    "nanstd": (np.nanstd, lambda *xs: [x / mp.sqrt(3) for x in _directions(*_deviations(*xs))], "fd"),
    "logsumexp": (special.logsumexp, _shares, "fd"),
    **{
        f"norm {order}": (functools.partial(np.linalg.norm, ord=order), _of_norm(order), "fdFD")
        for order in (2, 1.5, 3, 20, -2)
    },
}

CANCELLING = "betaln", "i0e", "i1e", "k0e", "k1e"
# Further out, rounding x moves sinc by whole periods, and by chance that may look well conditioned.
DOMAINS = {"betaln": lambda x: x > 0, "sinc": lambda x: abs(x) * np.finfo(x.dtype).eps < 0.1}


def sweep(name, dtype, arity, count, spread=None):
    """A third of the exponents are near zero, and a third are near the ends of the range."""
    rng, info = np.random.default_rng(zlib.crc32(name.encode())), np.finfo(dtype)
    least, shape = info.minexp - info.nmant, (arity, 2, count)
    ends = rng.choice([least, info.minexp - 8, info.maxexp // 2 - 8, info.maxexp - 16], shape)
    choices = rng.integers(least, info.maxexp, shape), rng.integers(-8, 11, shape), ends + rng.integers(0, 16, shape)
    exponents = np.choose(rng.integers(0, 3, shape), choices)
    near_first = np.clip(exponents[0, 0] + rng.integers(-3, 4, shape), least, info.maxexp - 1)
    exponents = np.where(rng.random(count) < 0.5, exponents, near_first)
    parts = np.ldexp(rng.uniform(1, 1.999, shape) * rng.choice([-1, 1, 1], shape), exponents)
    return (parts[:, 0] + 1j * parts[:, 1] if info.dtype != dtype else parts[:, 0]).astype(dtype)


def gradients_and_tolerances(slopes, point, info):
    """With the change that rounding each part of each argument would make, in units of the last place."""

    def at(xs):
        found = slopes(*xs)
        return [mp.conj(each) for each in (found if isinstance(found, list | tuple) else [found])]

    xs = [mp.mpmathify(x.item()) for x in point]
    right, changes = at(xs), []
    for index, x in enumerate(xs):
        for part in (x.real, 1j * x.imag) if isinstance(x, mp.mpc) else (x,):
            rounding = max(abs(part) * float(info.eps), float(info.smallest_subnormal))
            changes.append(at([*xs[:index], x + mp.sign(part) * rounding / mp.sqrt(2), *xs[index + 1 :]]))
    spreads = [mp.fsum(abs(each[index] - exact) for each in changes) * mp.sqrt(2) for index, exact in enumerate(right)]
    return [(exact, max(abs(exact) * float(info.eps), spread)) for exact, spread in zip(right, spreads, strict=True)]


@functools.cache
def references(name, function, slopes, dtype, arity, count):
    """The points, the right gradients there, and the size of a unit of error. That is inf where nothing is promised."""
    points, info = sweep(name, dtype, arity, count), np.finfo(dtype)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        usable = np.isfinite(function(points)) & (points != 0).all(0)
        usable &= DOMAINS[name](points).all(0) if name in DOMAINS else True
    points = points[:, usable]
    right, unit = np.zeros(points.shape, complex), np.full(points.shape, np.inf)
    for column, point in enumerate(points.T):
        # Some of the formulas cancel as many digits as their arguments differ from 1 by.
        digits = np.ptp([0, *np.log2(np.abs(point.astype(np.clongdouble)))]) if name in CANCELLING else 0
        with mp.workprec(160 + int(digits)):
            for row, (exact, size) in enumerate(gradients_and_tolerances(slopes, point, info)):
                is_real = dtype.kind == "c" or abs(exact.imag) <= abs(exact) * 1e-30
                if is_real and float(info.tiny) <= abs(exact) < float(info.max) / 2 and size < abs(exact) * 1e-3:
                    right[row, column], unit[row, column] = complex(exact), float(size)
    return points, right, unit


def check(client, name, function, slopes, dtype, arity, count, ulps):
    points, right, unit = references(name, function, slopes, np.dtype(dtype), arity, count)
    assert np.isfinite(unit).sum() >= count / 10

    def both_modes(x):
        real_part, back = gradwire.vjp(lambda x: np.real(function(x)), x)
        units = np.eye(arity, dtype=x.dtype)[:, :, None] * np.ones(x.shape, x.dtype)
        forward = [gradwire.jvp(lambda x: np.real(function(x)), (x,), (each,))[1] for each in units]
        return back(np.ones_like(real_part))[0], np.stack(forward)

    reverse, forward = client.function(both_modes)(points)
    with np.errstate(all="ignore"):
        # A zero in a given tangent hides nothing, so forward mode needs every partial derivative to be in range.
        in_forward = np.where(np.isfinite(unit).all(0), unit, np.inf)
        for mode, errors, sizes in ("reverse", reverse - right, unit), ("forward", forward - right.real, in_forward):
            errors = np.where(np.isfinite(sizes), np.nan_to_num(np.abs(errors) / sizes, nan=np.inf), 0)
            row, column = np.unravel_index(errors.argmax(), errors.shape)
            found = f"{mode} {row} at {points[:, column]}: {reverse[row, column]} for {right[row, column]}"
            assert errors.max() <= ulps, f"{(errors > ulps).sum()} of {errors.size}, {errors.max():.3g} ulps, {found}"


def _elementwise(table, dtypes, ulps):
    for function, slopes in table.items():
        yield (
            function.__name__,
            lambda x, function=function: function(*x),
            slopes,
            dtypes,
            getattr(function, "nin", 1),
            ulps,
        )


def _rules():
    groups = (ANALYTIC, "fdFD", ULPS), (OF_COMPLEX, "FD", ULPS), (OF_REAL, "fd", ULPS), (SPECIAL, "fd", SPECIAL_ULPS)
    rules = [rule for group in groups for rule in _elementwise(*group)]
    rules += [
        (name, functools.partial(f, axis=0), slopes, dtypes, 3, ULPS)
        for name, (f, slopes, dtypes) in REDUCTIONS.items()
    ]
    for name, function, slopes, dtypes, arity, ulps in rules:
        for dtype in dtypes:
            marks = [] if dtype == "f" and ulps == ULPS else pytest.mark.slow
            yield pytest.param(name, function, slopes, dtype, arity, ulps, id=f"{name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("name", "function", "slopes", "dtype", "arity", "ulps"), list(_rules()))
def test_a_rule_holds_across_its_range(target, name, function, slopes, dtype, arity, ulps):
    check(target.client, name, function, slopes, dtype, arity, 400 if ulps == ULPS else 100, ulps)


# The functions themselves, which come from the back end's own maths library or from formulas over it.
VALUES = {
    **{getattr(np, name): getattr(mp, name) for name in ("sqrt", "exp", "expm1", "log", "log10", "log1p", "power")},
    **{getattr(np, name): getattr(mp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{getattr(np, f"arc{name}"): getattr(mp, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    np.exp2: lambda x: 2**x,
    np.log2: lambda x: mp.log(x, 2),
    np.absolute: abs,
    np.divide: lambda a, b: a / b,
}
REAL_VALUES = {
    np.cbrt: lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    np.hypot: mp.hypot,
    np.arctan2: mp.atan2,
    np.logaddexp: lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))),
    scipy.special.expit: mp.sigmoid,
}


@functools.cache
def value_references(function, dtype, count):
    """The points at which the value is in range, and for each the exact value and the size of a unit of error."""
    points, info = sweep(function.__name__, dtype, function.nin, count), np.finfo(dtype)
    with np.errstate(all="ignore"):
        points = points[:, np.isfinite(function(*points)) & (points != 0).all(0)]
        if function in (np.exp2, np.power):  # as for sinc, rounding a huge angle moves it by whole turns
            points = points[:, (abs(points[-1].imag) * info.eps < 0.1) | (function(*points) == 0)]
    references = []
    for point in points.T:
        # mpmath's complex inverses cancel as many digits as the parts of their argument differ from 1 by.
        digits = np.ptp([0, *np.log2(np.abs([*point.real, *point.imag], dtype=float))]) if dtype in "FD" else 0
        with mp.workprec(100 + 2 * int(digits)):
            ((conjugate, unit),) = gradients_and_tolerances((VALUES | REAL_VALUES)[function], point, info)
            references.append((mp.conj(conjugate), max(unit, float(info.smallest_subnormal))))
    return points, references


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.slow
def test_each_value_holds_across_its_range(target, dtype):
    """In one call, since each call is a C++ build on the test device."""
    functions = [*VALUES, *REAL_VALUES] if dtype in "fd" else list(VALUES)
    points, references = zip(*[value_references(function, dtype, 100) for function in functions], strict=True)
    results = target.client.function(lambda points: [f(*x) for f, x in zip(functions, points, strict=True)])(points)
    for function, x, values, rights in zip(functions, points, results, references, strict=True):
        assert len(rights) >= 10
        for point, found, (right, unit) in zip(x.T, values, rights, strict=True):
            assert abs(right - found.item()) <= VALUE_ULPS * unit, f"{function.__name__} at {point}: {found}"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_each_part_of_a_complex_value_holds_where_a_step_towards_it_would_overflow(target, dtype):
    info = np.finfo(dtype)
    most, limit = float(info.max), float(np.log(info.max))
    cases = {
        **dict.fromkeys([np.exp, np.expm1], limit + 0.2 + 0.8j),
        **dict.fromkeys([np.sinh, np.cosh], -limit - 0.9 + 0.8j),
        **dict.fromkeys([np.sin, np.cos], 0.8 + (limit + 0.9) * 1j),
        **dict.fromkeys([np.arcsin, np.arccos, np.arcsinh, np.arccosh], most * (-0.9 + 0.9j)),
        **dict.fromkeys([np.arctan, np.arctanh], 1e15 - 2e15j),
    }
    points = np.array(list(cases.values()), dtype)
    results = target.client.function(lambda points: [f(z) for f, z in zip(cases, points, strict=True)])(points)
    for function, z, found in zip(cases, points, results, strict=True):
        with mp.workprec(2500):
            right = complex(VALUES[function](mp.mpc(z.item())))
        parts = [found.real, found.imag], [right.real, right.imag]
        np.testing.assert_allclose(*parts, rtol=VALUE_ULPS * info.eps, err_msg=function.__name__)
