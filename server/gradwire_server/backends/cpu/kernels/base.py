"""What a CPU kernel is, and how one is compiled."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numba
from numba.extending import intrinsic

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


def _helper(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # Without Numba's runtime there is no counting of references, an atomic operation for each array passed.
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False} | options
    helper: Callable[..., Any] = numba.njit(**options)(function)
    return helper


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` callable from kernels. It may not allocate."""
    return _helper(function, forceinline=True)


def shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `inlined`, for a function too long to copy to each place that calls it."""
    return _helper(function)


def allocating(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `shared`, for a function that makes arrays."""
    return _helper(function, _nrt=True)


def reordered(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `inlined`, but its sums and products may be taken in any order, which lets them vectorise."""
    return _helper(function, forceinline=True, fastmath={"contract", "reassoc", "nsz"})


def _select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    kind = typing.unify_types(a, b)
    return kind(numba.boolean, kind, kind), lambda context, builder, signature, arguments: builder.select(*arguments)


# `a if condition else b` with no branch, so that a loop over it vectorises without masks.
select: Callable[[Any, Any, Any], Any] = intrinsic(_select)


def compiled(*argument_types: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a function now, for these argument types and no others."""
    return numba.njit(numba.void(*argument_types), **_OPTIONS)


def reads(dtype: DType, rank: int) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), rank, "C", readonly=True)


def writes(dtype: DType, rank: int) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), rank, "C")


INDEX: Any = numba.intp

# Numba checks a signed index for wraparound, which keeps a loop from being vectorised.
at: Callable[[int], int] = numba.uintp
