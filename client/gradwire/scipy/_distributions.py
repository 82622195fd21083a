"""What the distributions of `gradwire.scipy.stats` share: arguments, location and scale, supports, and freezing."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from gradwire._trace.arrays.tracer import lift
from gradwire._trace.dispatch.table import HANDLERS, Handler, new_arrays, on_values
from gradwire._trace.transforms.control import stop_gradient
from gradwire.scipy._mirror import is_traced, original
from gradwire.scipy._ufuncs import in_double, special
from gradwire_proto.dtypes import FLOAT64

_LARGEST = sys.float_info.max


class Distribution:
    """Given no traced array, each method is SciPy's own. With one, it is the method here with `_` in front."""

    methods: ClassVar[tuple[str, ...]]

    def __init__(self, name: str) -> None:
        self._name = name
        for method in self.methods:
            HANDLERS[f"scipy.stats.{name}.{method}"] = Handler(getattr(self, f"_{method}"), gives_views=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Frozen(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self.methods and not callable(theirs := getattr(original("stats", self._name), name)):
            return theirs
        return functools.partial(self._call, name)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if is_traced(args, kwargs) and method in self.methods:
            return new_arrays(getattr(self, f"_{method}")(*args, **kwargs))
        theirs = getattr(original("stats", self._name), method)
        if not is_traced(args, kwargs):
            return theirs(*args, **kwargs)
        what = f"scipy.stats.{self._name}.{method} is not supported"
        return on_values(theirs, args, kwargs, what, f"it has {', '.join(self.methods)}")


class _Frozen:
    def __init__(self, distribution: Distribution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        distribution = self._distribution

        def plain(*args: Any, **kwargs: Any) -> Any:
            return original("stats", distribution._name)(*args, **kwargs)

        def method(*x: Any, **options: Any) -> Any:
            if is_traced(x, options, self._args, self._kwargs):
                points = [*x, *options.values()]
                settings = {key: value for key, value in self._kwargs.items() if key != "seed"}
                return distribution._call(name, *points, *self._args, **settings)
            return getattr(plain(*self._args, **self._kwargs), name)(*x, **options)

        if name in distribution.methods:
            return method
        what = f"{name} of a frozen scipy.stats.{distribution._name} is not supported"
        return getattr(
            on_values(plain, self._args, self._kwargs, what, f"it has {', '.join(distribution.methods)}"), name
        )


class Univariate(Distribution):
    """A subclass gives the standard distribution. Its functions take x, which lies in the support, and the shapes.

    As in SciPy, results are float64, and NaN where a parameter is not valid. A finite end of the support is part of
    it, so the derivatives there are those from inside. The tests for an end look at constants, or a higher derivative
    would take the mean of its two sides.
    """

    lowest: ClassVar[float] = -_LARGEST
    highest: ClassVar[float] = _LARGEST
    typical: ClassVar[float] = 0.5  # a point of the support at which nothing is singular
    placement: ClassVar[dict[str, int]]  # the parameters that follow the shapes, with their defaults

    log_density: Callable[..., Any]
    # Needed only if it can be zero in the support, where the exponential of its logarithm would have no derivative.
    density: Callable[..., Any]
    below: Callable[..., Any]  # the distribution function
    above: Callable[..., Any]  # one minus that, without the cancellation

    def valid(self, *shapes: Any) -> Any:
        return functools.reduce(np.logical_and, [shape > 0 for shape in shapes], True)

    def log_below(self, *arguments: Any) -> Any:
        return _log_of_share(self.below(*arguments), self.above(*arguments))

    def log_above(self, *arguments: Any) -> Any:
        return _log_of_share(self.above(*arguments), self.below(*arguments))

    def _standardised(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Any], Any, Any]:
        """The standard variable, the shapes, the scale, and whether the parameters are valid."""
        names = [*inspect.signature(self.log_density).parameters]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in names]
        parameters += [inspect.Parameter(name, kind, default=value) for name, value in self.placement.items()]
        (bound := inspect.Signature(parameters).bind(*args, **kwargs)).apply_defaults()
        x, *shapes, loc, scale = [lift(each, FLOAT64) for each in (*bound.args, 1)][: len(names) + 2]
        return (x - loc) / scale, shapes, scale, (scale > 0) & self.valid(*stop_gradient(shapes))

    def _tail(self, function: Callable[..., Any], ends: tuple[float, float], *args: Any, **kwargs: Any) -> Any:
        """`ends` has its values before the support and after it."""
        x, shapes, _, valid = self._standardised(*args, **kwargs)
        before, after = self._outside(stop_gradient(x), *shapes)
        inside = function(np.where(before | after, self.typical, x), *shapes)
        return np.where(valid & ~np.isnan(x), np.select([before, after], ends, inside), math.nan)

    def _outside(self, x: Any, *shapes: Any) -> tuple[Any, Any]:
        return x < self.lowest, x > self.highest

    def _cdf(self, *args: Any, **kwargs: Any) -> Any:
        return self._tail(self.below, (0.0, 1.0), *args, **kwargs)

    def _sf(self, *args: Any, **kwargs: Any) -> Any:
        return self._tail(self.above, (1.0, 0.0), *args, **kwargs)

    def _logcdf(self, *args: Any, **kwargs: Any) -> Any:
        return self._tail(self.log_below, (-math.inf, 0.0), *args, **kwargs)

    def _logsf(self, *args: Any, **kwargs: Any) -> Any:
        return self._tail(self.log_above, (0.0, -math.inf), *args, **kwargs)


def _log_of_share(share: Any, rest: Any) -> Any:
    """The two add up to 1, and the smaller has the digits."""
    is_most = share > 0.5
    return np.where(is_most, np.log1p(-np.where(is_most, rest, 0)), np.log(share))


class Incomplete(Univariate):
    """Its tails are incomplete gamma or beta functions."""

    tails: ClassVar[tuple[str, str]]  # the names of those below and above
    operands: Callable[..., tuple[Any, ...]]  # theirs, from x and the shapes

    def below(self, *arguments: Any) -> Any:
        return special(self.tails[0], *self.operands(*arguments))

    def above(self, *arguments: Any) -> Any:
        return special(self.tails[1], *self.operands(*arguments))

    def log_below(self, *arguments: Any) -> Any:
        return in_double(f"log_{self.tails[0]}", *self.operands(*arguments))

    def log_above(self, *arguments: Any) -> Any:
        return in_double(f"log_{self.tails[1]}", *self.operands(*arguments))


class Continuous(Univariate):
    methods = "logpdf", "pdf", "cdf", "sf", "logcdf", "logsf"
    placement: ClassVar[dict[str, int]] = {"loc": 0, "scale": 1}

    def _height(self, is_log: bool, *args: Any, **kwargs: Any) -> Any:
        x, shapes, scale, valid = self._standardised(*args, **kwargs)
        outside = np.logical_or(*self._outside(stop_gradient(x)))
        x = np.where(outside, self.typical, x)
        inside = self.log_density(x, *shapes) - np.log(scale) if is_log else self.density(x, *shapes) / scale
        return np.where(valid, np.where(outside, -math.inf if is_log else 0, inside), math.nan)

    def _logpdf(self, *args: Any, **kwargs: Any) -> Any:
        return self._height(True, *args, **kwargs)

    def _pdf(self, *args: Any, **kwargs: Any) -> Any:
        if hasattr(type(self), "density"):
            return self._height(False, *args, **kwargs)
        return np.exp(self._logpdf(*args, **kwargs))


class Discrete(Univariate):
    """A subclass has a `density`. Its functions take a whole number."""

    methods = "logpmf", "pmf", "cdf", "sf", "logcdf", "logsf"
    placement: ClassVar[dict[str, int]] = {"loc": 0}
    typical = 0

    def largest(self, *shapes: Any) -> Any:
        return _LARGEST

    def _outside(self, x: Any, *shapes: Any) -> tuple[Any, Any]:
        return x < 0, x >= self.largest(*shapes)

    def _tail(self, function: Callable[..., Any], ends: tuple[float, float], *args: Any, **kwargs: Any) -> Any:
        return super()._tail(lambda x, *shapes: function(np.floor(x), *shapes), ends, *args, **kwargs)

    def _mass(self, function: Callable[..., Any], elsewhere: float, *args: Any, **kwargs: Any) -> Any:
        k, shapes, _, valid = self._standardised(*args, **kwargs)
        outside = (k < 0) | (k > self.largest(*shapes)) | (k > np.floor(k))
        inside = function(np.where(outside, self.typical, np.floor(k)), *shapes)
        return np.where(valid, np.where(outside, elsewhere, inside), math.nan)

    def _logpmf(self, *args: Any, **kwargs: Any) -> Any:
        return self._mass(self.log_density, -math.inf, *args, **kwargs)

    def _pmf(self, *args: Any, **kwargs: Any) -> Any:
        return self._mass(self.density, 0, *args, **kwargs)
