"""Functions that mpmath lacks, or cannot compute at the ends of the range of floats."""

import mpmath as mp


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e8 else (1 - 1 / (2 * x * x) + 3 / (4 * x**4)) / (x * mp.sqrt(mp.pi))


def erfcinv(y):
    if y > 1e-3:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))
