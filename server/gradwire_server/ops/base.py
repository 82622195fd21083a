"""What an op is, and the primitives that its formula may use."""

from typing import Any, Protocol, TypeAlias

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType

# An array on the back end's device, whose first axis counts the items of a batch.
Stack: TypeAlias = Any


class Primitives(Protocol):
    """What a back end gives to formulas. Matrix arguments are stacks with three axes.

    CuPy flushes float32 subnormals to zero. So a formula may select and copy with `xp` in any dtype, but
    does its float32 arithmetic with these methods, or goes through `widen` first.
    """

    @property
    def xp(self) -> Any:
        """The array namespace: what NumPy and CuPy have in common. Nothing in it may read a value back."""

    def cast(self, a: Stack, dtype: DType) -> Stack:
        """`a` in another dtype, which is not one of 16-bit floats. It may be `a` itself."""

    def matmul(
        self,
        a: Stack,
        b: Stack,
        *,
        adjoint_a: bool = False,
        adjoint_b: bool = False,
        alpha: float = 1.0,
        add_to: Stack | None = None,
        upper: bool = False,
    ) -> Stack:
        """alpha·a·b, either as a new array or added in place to `add_to`, which is then returned.

        `upper` promises that the arrays a and b are upper triangular, so that products of zeros may be skipped.
        """

    def add(self, target: Stack, values: Stack, alpha: float = 1.0) -> None:
        """target += alpha·values."""

    def divide_by_adjoint(self, b: Stack, r: Stack, *, lower: bool = False) -> None:
        """b ← b·r⁻ᴴ for upper triangular r. A zero pivot gives inf or NaN in its own matrix.

        `lower` promises that b is lower triangular, as the result then is.
        """

    def triu(self, a: Stack) -> Stack:
        """The upper triangle, as a new array."""

    def skew_lower(self, p: Stack) -> Stack:
        """tril(p − pᴴ, −1) + i·Im diag(p), as a new array."""

    def qr(self, a: Stack, *, complete: bool = False) -> tuple[Stack, Stack]:
        """The factors, with LAPACK's signs."""

    def lu(self, a: Stack) -> tuple[Stack, Stack, Stack]:
        """L and U packed together, the order of rows with a[order] = L U, and whether that order is odd."""

    def cholesky(self, a: Stack) -> tuple[Stack, Stack]:
        """The lower factor, from the lower triangle, and the order of the first minor that is not positive, or 0."""

    def solve_triangular(self, t: Stack, b: Stack, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Stack:
        """t⁻¹ b or t⁻ᴴ b, as a new array. It reads one triangle of t, and with `unit` not the diagonal."""

    def copy(self, a: Stack) -> Stack:
        """A contiguous copy of an array of any rank."""

    def elementwise(self, function: str, *arrays: Stack) -> Stack:
        """NumPy's function of that name, for arrays of any rank. `where` may count as one."""

    def reduce(self, function: str, a: Stack, axes: tuple[int, ...]) -> Stack:
        """NumPy's sum, prod, max or min, in a's dtype and with the axes kept."""


def widen(be: Primitives, a: Stack) -> Stack:
    return be.cast(a, dtypes.compute_dtype(a.dtype, dtypes.FLOAT64))
