"""Special functions as formulas over a kernel's instructions, so that they fuse, and one formula serves each back end.

No formula branches. It computes each range's expression and chooses among them, so an expression may give anything
outside its own range. Poles, infinities and arguments outside the domain give what SciPy's functions do.
"""

from collections.abc import Callable
from functools import partial

from gradwire_server.compiler.scalars import Scalar
from gradwire_server.compiler.special import bessel, error_functions, gamma_functions

FORMULAS: dict[str, Callable[..., Scalar]] = {
    "erf": error_functions.erf,
    "erfc": error_functions.erfc,
    "erfcx": error_functions.erfcx,
    "erfinv": error_functions.erfinv,
    "erfcinv": error_functions.erfcinv,
    "ndtr": error_functions.ndtr,
    "log_ndtr": error_functions.log_ndtr,
    "ndtri": error_functions.ndtri,
    "gamma": gamma_functions.gamma,
    "rgamma": gamma_functions.rgamma,
    "gammaln": gamma_functions.gammaln,
    "gammasgn": gamma_functions.gammasgn,
    "digamma": gamma_functions.digamma,
    "trigamma": gamma_functions.trigamma,
    "betaln": gamma_functions.betaln,
    **{f"i{order}": partial(bessel.i, order) for order in (0, 1)},
    **{f"i{order}e": partial(bessel.scaled_i, order) for order in (0, 1)},
    **{f"k{order}": partial(bessel.k, order) for order in (0, 1)},
    **{f"k{order}e": partial(bessel.scaled_k, order) for order in (0, 1)},
    **{f"j{order}": partial(bessel.j, order) for order in (0, 1)},
    **{f"y{order}": partial(bessel.y, order) for order in (0, 1)},
}
