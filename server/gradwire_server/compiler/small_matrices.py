"""Factorisations and solves of small matrices, unrolled, so that each lane of a vector takes a matrix of its own.

Nothing branches: a row swap is a choice of each element. The ops' meanings are in `ops/factorisations.py`.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.factorisations import CholeskyFactor, Lu, LuInverse, LuSolve, Substitute
from gradwire_proto.dtypes import INT32, DType
from gradwire_server.compiler import numbers
from gradwire_server.compiler.complex_numbers import Pair
from gradwire_server.compiler.executable import Target
from gradwire_server.compiler.kernel import Element, Output
from gradwire_server.compiler.numbers import Number
from gradwire_server.compiler.scalars import Builder, Scalar, all_of, where
from gradwire_server.compiler.tasks import Body

Matrix = list[list[Number]]


def fits(op: Op, matrices: Node, target: Target) -> bool:
    """The code grows as the cube of the order, so beyond the target's limit it takes too long to compile."""
    order = target.unrolled_lu_order if isinstance(op, Lu | LuSolve | LuInverse) else target.unrolled_order
    return matrices.shape[-1] <= order // (2 if matrices.is_complex else 1)


def has_routine(op: Op, matrices: Node, target: Target) -> bool:
    return type(op) in _ROUTINES and fits(op, matrices, target)


@functools.lru_cache(maxsize=32)  # the largest takes two megabytes
def routine(op: Op, n: int, dtype: DType) -> Body:
    code = _Code(n, dtype)
    _ROUTINES[type(op)](op, code)
    return Body(code.builder.instructions(), tuple(code.outputs))


class _Code:
    """Every operand has two unrolled axes, whether or not it moves along them."""

    def __init__(self, n: int, dtype: DType) -> None:
        self.n, self.dtype = n, dtype
        self.builder = Builder()
        self.outputs: list[Output] = []

    def load(self, read: int, row: int, column: int = 0, dtype: DType | None = None) -> Number:
        return numbers.load(self.builder, Element(read, (row, column)), dtype or self.dtype)

    def store(self, write: int, x: Number, row: int = 0, column: int = 0, dtype: DType | None = None) -> None:
        self.outputs += numbers.store(x, Element(write, (row, column)), dtype or self.dtype)

    def store_factor(self, matrix: Matrix, finite: Scalar) -> None:
        for row, elements in enumerate(matrix):
            for column, x in enumerate(elements):
                self.store(0, x.chosen(finite, math.nan), row, column)

    def store_code(self, write: int, failed: list[Scalar], finite: Scalar) -> None:
        """One more than the number of the first pivot that failed."""
        code = self.builder.constant(0, INT32)
        for k in reversed(range(self.n)):
            code = where(failed[k], k + 1, code)
        self.store(write, where(finite, code, 0), dtype=INT32)


def _lu(op: Lu, code: _Code) -> None:
    n = code.n
    a = [[code.load(0, row, column) for column in range(n)] for row in range(n)]
    finite = all_of([x.isfinite() for row in a for x in row])
    order, sign = [code.builder.constant(row, INT32) for row in range(n)], a[0][0].like(1)
    for k in range(n):
        # The first of the largest, as in LAPACK.
        largest, best = _size(a[k][k]), order[0].like(k)
        for row in range(k + 1, n):
            larger = _size(a[row][k]) > largest
            largest, best = where(larger, _size(a[row][k]), largest), where(larger, row, best)
        for row in range(k + 1, n):
            swap = best.equals(row)
            for column in range(n):
                a[k][column], a[row][column] = _swapped(swap, a[k][column], a[row][column])
            order[k], order[row] = _swapped(swap, order[k], order[row])
        sign = sign.chosen(best.equals(k), -sign)
        divisor = a[k][k].chosen(~a[k][k].equals(0), 1)
        for row in range(k + 1, n):
            a[row][k] = _divided(a[row][k], divisor)
            for column in range(k + 1, n):
                a[row][column] -= a[row][k] * a[k][column]
    code.store_factor(a, finite)
    for row in range(n):
        code.store(1, order[row], row, dtype=INT32)
    code.store(2, sign)
    code.store_code(3, [a[k][k].equals(0) for k in range(n)], finite)


def _cholesky(op: CholeskyFactor, code: _Code) -> None:
    n = code.n
    a = [[code.load(0, row, column) for column in range(row + 1)] for row in range(n)]
    finite, failed = all_of([x.isfinite() for row in a for x in row]), []
    for k in range(n):
        failed.append(~(a[k][k].real > 0))
        pivot = a[k][k].real.apply("sqrt")
        a[k][k] = a[k][k].like(pivot)
        for row in range(k + 1, n):
            a[row][k] /= pivot
            for column in range(k + 1, row + 1):
                a[row][column] -= a[row][k] * a[column][k].conj()
    code.store_factor([row + [row[0].like(0)] * (n - len(row)) for row in a], finite)
    code.store_code(1, failed, finite)


def _substitute(op: Substitute, code: _Code) -> None:
    for row, x in enumerate(_substituted(op, code, [code.load(1, row) for row in range(code.n)])):
        code.store(0, x, row)


def _lu_solve(op: LuSolve, code: _Code) -> None:
    rows = range(code.n)
    order, b = [code.load(1, row, dtype=INT32) for row in rows], [code.load(2, row) for row in rows]
    by_l, by_u = (Substitute(lower, op.adjoint, unit=lower) for lower in (True, False))
    if op.adjoint:
        y = _substituted(by_l, code, _substituted(by_u, code, b))
        x = [_picked(y, [source.equals(row) for source in order]) for row in rows]
    else:
        y = [_picked(b, [source.equals(row) for row in rows]) for source in order]
        x = _substituted(by_u, code, _substituted(by_l, code, y))
    for row in rows:
        code.store(0, x[row], row)


def _substituted(op: Substitute, code: _Code, b: list[Number]) -> list[Number]:
    """The triangle is in the first read."""

    def t(row: int, column: int) -> Number:
        return code.load(0, column, row).conj() if op.adjoint else code.load(0, row, column)

    x, rows = list(b), range(code.n) if op.lower != op.adjoint else range(code.n)[::-1]
    for done, row in enumerate(rows):
        for column in rows[:done]:
            x[row] -= t(row, column) * x[column]
        if not op.unit:
            x[row] = _divided(x[row], t(row, row))
    return x


def _divided(x: Number, pivot: Number) -> Number:
    """Smith's method, scaled by the pivot alone, so that all the divisions by one pivot share most of their work."""
    if not isinstance(pivot, Pair):
        return x / pivot
    upright, eps = abs(pivot.imag) <= abs(pivot.real), float(np.finfo(pivot.real.dtype).eps)
    large, small = where(upright, pivot.real, pivot.imag), where(upright, pivot.imag, pivot.real)
    ratio, scale = small / large, where(abs(large) > 2, 0.5, where(abs(large) < eps, 1 / eps, large.like(1)))
    turn = Pair(where(upright, 1, ratio), -where(upright, ratio, 1)).times(scale)
    return x * turn / (large * scale + small * scale * ratio)


def _size(x: Number) -> Scalar:
    size: Scalar = abs(x.real) + abs(x.imag) if isinstance(x, Pair) else abs(x)
    return size


def _swapped(condition: Scalar, a: Number, b: Number) -> tuple[Number, Number]:
    return b.chosen(condition, a), a.chosen(condition, b)


def _picked(choices: list[Number], conditions: list[Scalar]) -> Number:
    """The choice whose condition holds. Exactly one does."""
    picked = choices[0]
    for choice, condition in zip(choices[1:], conditions[1:], strict=True):
        picked = choice.chosen(condition, picked)
    return picked


_ROUTINES: dict[type[Op], Callable[..., None]] = {
    Lu: _lu,
    LuSolve: _lu_solve,
    CholeskyFactor: _cholesky,
    Substitute: _substitute,
}
