"""Random numbers for losses: JAX's functions, with JAX's draws for the same key and dtype.

    key, subkey = gradwire.random.split(gradwire.random.key(0))
    noise = gradwire.random.normal(subkey, x.shape)

A key is an array of two uint32, and a draw depends on nothing else. In a trace the server makes the draws, inside the
kernels that use them. Outside a trace NumPy does.
"""

from gradwire.random._continuous import exponential, normal, uniform
from gradwire.random._discrete import bernoulli, categorical, permutation, randint
from gradwire.random._generator import bits, fold_in, key, split

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "exponential",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]
