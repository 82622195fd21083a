"""What a CPU kernel is, and how one is compiled."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numba

from gradwire_proto.dtypes import DType

# Takes the pool and the signature; then the inputs and the results, in the compute dtype; then the faults.
Kernel = Callable[..., None]


class Recipe(NamedTuple):
    build: Callable[..., Kernel]
    arguments: tuple[Hashable, ...] = ()

    def compile(self) -> Kernel:
        return self.build(*self.arguments)


# Fusing a multiply and an add is the only liberty taken: NaN, inf and the order of sums are kept.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from kernels."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


def compiled(*argument_types: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a function now, for these argument types and no others."""
    return numba.njit(numba.void(*argument_types), **_OPTIONS)  # type: ignore[no-any-return]


def reads(dtype: DType, rank: int) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), rank, "C", readonly=True)


def writes(dtype: DType, rank: int) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), rank, "C")


INDEX: Any = numba.intp

# Numba checks a signed index for wraparound, which keeps a loop from being vectorised.
at: Callable[[int], int] = numba.uintp
