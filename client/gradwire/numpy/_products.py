"""Products of vectors, matrices and tensors."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.arrays.tracer import common_dtype, lift, step
from gradwire._trace.arrays.views import as_base
from gradwire._trace.dispatch.table import supports
from gradwire._trace.user_code.places import invalid_in_numpy
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._shapes import axis_of, blank, flat, last, reshaped, rows_of, with_common_batch
from gradwire_graph.ops.linalg import IntegerMatmul, Matmul
from gradwire_proto.dtypes import EXACT

_MATMUL = Matmul()
# Up to this many operands, every order of contraction is tried.
_MAX_OPTIMAL = 5
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


@supports("matmul", "linalg.matmul")
def _matmul(x1: Any, x2: Any) -> Any:
    a, b = lift(x1), lift(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise invalid_in_numpy(f"matmul: shapes {a.shape} and {b.shape} do not match")
    dtype, columns = common_dtype(a, b), b.shape[-1:] if b.ndim > 1 else ()
    op = _MATMUL if dtype not in EXACT or _fits_a_double(a, b) else IntegerMatmul()
    if not a.dtype == b.dtype == dtype:
        a, b = lift(a, dtype), lift(b, dtype)
    if op is _MATMUL and dtype in EXACT:
        a, b = inexact(a), inexact(b)
    if b.ndim <= 2:  # one product, however many matrices a has
        out, shape = step(op, rows_of(a), b if columns else reshaped(b, (*b.shape, 1))), a.shape[:-1] + columns
    else:
        out = step(op, *with_common_batch(a if a.ndim > 1 else a[None], b))
        shape = out.shape if a.ndim > 1 else out.shape[:-2] + columns
    if op is _MATMUL and dtype.kind in "iu":
        out = lift(out, np.dtype(np.int64))  # from which a narrower integer wraps around, as in NumPy
    return lift(reshaped(out, shape), dtype if dtype in EXACT else None)


def _fits_a_double(a: Any, b: Any) -> bool:
    """Whether BLAS, which has no integers, would give their product exactly whatever their values."""
    largest = [1 if x.dtype == bool else 2 ** (8 * x.itemsize) for x in (a, b)]
    return bool(math.prod(largest) * a.shape[-1] <= 2**53)


@supports("dot")
def _dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if not a.ndim or not b.ndim:
        return a * b
    return _matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@supports("tensordot", "linalg.tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = lift(a), lift(b)
    pairs = axes if isinstance(axes, Sequence | np.ndarray) else (range(-axes, 0), range(axes))
    left, right = ([axis_of(x, axis) for axis in np.atleast_1d(each)] for x, each in zip((a, b), pairs, strict=True))
    if (lengths := [a.shape[axis] for axis in left]) != [b.shape[axis] for axis in right]:
        raise invalid_in_numpy(
            f"tensordot: shapes {a.shape} and {b.shape} do not match along the axes {left} and {right}"
        )
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    before, after, size = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(lengths)
    return reshaped(
        _matmul(reshaped(a, (math.prod(before), size)), reshaped(b, (size, math.prod(after)))), before + after
    )


supports("vdot")(lambda a, b: _matmul(np.conjugate(flat(a)), flat(b)))
supports("inner")(lambda a, b: _tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else lift(a) * lift(b))
supports("outer", "linalg.outer")(lambda a, b: flat(a)[:, None] * flat(b))
supports("matvec")(lambda x1, x2: _matmul(x1, lift(x2)[..., None])[..., 0])
supports("vecmat")(lambda x1, x2: _matmul(np.conjugate(lift(x1))[..., None, :], x2)[..., 0, :])


@supports("vecdot", "linalg.vecdot")
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = last(x1, axis), last(x2, axis)
    if a.shape[-1] != b.shape[-1]:
        raise invalid_in_numpy(f"vecdot: the vectors have lengths {a.shape[-1]} and {b.shape[-1]}")
    return np.sum(np.conjugate(a) * b, -1, common_dtype(a, b))


@supports("kron")
def _kron(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = reshaped(a, tuple([each for dim in left for each in (dim, 1)]))
    b = reshaped(b, tuple([each for dim in right for each in (1, dim)]))
    return reshaped(a * b, tuple(map(operator.mul, left, right)))


@supports("cross")
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = (list(np.moveaxis(lift(x), each, 0)) for x, each in ((a, axisa), (b, axisb)))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = [*u, 0], [*v, 0]
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


supports("linalg.cross")(lambda x1, x2, *, axis=-1: _cross(x1, x2, axis=axis))


@supports("linalg.multi_dot")
def _multi_dot(arrays: Sequence[Any]) -> Any:
    factors = [*map(lift, arrays)]
    terms = [_Term(x, [n, n + 1] if x.ndim == 2 else [n + 1 if n == 0 else n]) for n, x in enumerate(factors)]
    return _contracted(terms, [end for end, x in ((0, factors[0]), (len(factors), factors[-1])) if x.ndim == 2])


class _Term(NamedTuple):
    """An operand of `einsum`, with a label for each axis. Those of an ellipsis are negative."""

    array: Any
    labels: list[int]

    def arranged(self, labels: Sequence[int]) -> Any:
        """With its axes in this order, and one of length 1 for each label that it lacks."""
        x = np.transpose(self.array, [self.labels.index(label) for label in labels if label in self.labels])
        return x[(*[slice(None) if label in self.labels else None for label in labels], ...)]

    def keeping(self, needed: Collection[int]) -> "_Term":
        """With the diagonal for a label that it repeats, and summed over those that are not needed."""
        x, labels = self
        for label, count in Counter(labels).items():
            for _ in range(count - 1):
                first, second = [axis for axis, each in enumerate(labels) if each == label][:2]
                x = np.diagonal(x, 0, first, second)
                labels = [each for axis, each in enumerate(labels) if axis not in (first, second)] + [label]
        if summed := tuple([axis for axis, label in enumerate(labels) if label not in needed]):
            x = np.sum(x, summed, x.dtype)
        return _Term(x, [label for label in labels if label in needed])


@supports("einsum", views=True)
def _einsum(*operands: Any, optimize: Any = None, dtype: Any = None, order: Any = None, casting: Any = None) -> Any:
    """The order of contraction is always chosen here, whatever `optimize` says."""
    arrays, subscripts, output = _parsed(operands)
    dtype = np.dtype(dtype or common_dtype(*arrays))
    terms = [
        _Term(x if x.dtype == dtype else lift(x, dtype), _labels(each, x.ndim))
        for x, each in zip(arrays, subscripts, strict=True)
    ]
    counts = Counter(label for term in terms for label in term.labels)
    dots = sorted(label for label in counts if label < 0)
    if output is None:
        labels = dots + sorted(label for label, count in counts.items() if count == 1 and label >= 0)
    else:
        labels = _labels(output, len(output) + (len(dots) - 1 if ... in output else 0))
    if len(set(labels)) < len(labels) or not set(dots) <= set(labels) <= set(counts):
        raise invalid_in_numpy(
            "einsum: the output must have each ellipsis, no label twice, and none that the inputs lack"
        )
    result = _contracted(terms, labels)
    return result if result.shape else lift(result)


def _parsed(operands: Sequence[Any]) -> tuple[list[Any], list[list[Any]], list[Any] | None]:
    """The arrays, the subscripts of each, and those of the output. A subscript is a number or an ellipsis."""
    if not isinstance(operands[0], str):
        output = list(operands[-1]) if len(operands) % 2 else None
        return [*map(as_base, operands[:-1:2])], [*map(list, operands[1::2])], output
    inputs, arrow, result = operands[0].replace(" ", "").replace("...", "*").partition("->")
    if not set(inputs + result) <= {*_LETTERS, "*", ","} or inputs.count(",") != len(operands) - 2:
        raise invalid_in_numpy(f"einsum: the subscripts {operands[0]!r} are not those of {len(operands) - 1} operands")
    *subscripts, output = (
        [... if c == "*" else _LETTERS.index(c) for c in each] for each in (*inputs.split(","), result)
    )
    return [*map(as_base, operands[1:])], subscripts, output if arrow else None


def _labels(subscripts: list[Any], rank: int) -> list[int]:
    dots = rank - len(subscripts) + 1
    labels = [label for each in subscripts for label in (range(-dots, 0) if each is ... else [each])]
    if len(labels) != rank or subscripts.count(...) > 1:
        raise invalid_in_numpy(f"einsum: an operand has {rank} dimensions, which its subscripts do not match")
    return labels


def _contracted(terms: list[_Term], output: list[int]) -> Any:
    lengths: dict[int, int] = {}
    for x, labels in terms:
        for label, length in zip(labels, x.shape, strict=True):
            if length != 1 and lengths.setdefault(label, length) != length:
                raise invalid_in_numpy(f"einsum: one label stands for axes of lengths {lengths[label]} and {length}")
    terms = [_without_broadcast_axes(term, lengths) for term in terms]
    terms = [term.keeping(_needed(terms[:n] + terms[n + 1 :], output)) for n, term in enumerate(terms)]
    for chosen in _path(terms, output):
        first, *others = (terms[number] for number in sorted(chosen))
        terms = [term for number, term in enumerate(terms) if number not in chosen]
        while others:
            first = _product(first, others.pop(0), _needed(terms + others, output))
        terms.append(first)
    return terms[0].arranged(output)


def _without_broadcast_axes(term: _Term, lengths: dict[int, int]) -> _Term:
    kept = [length == lengths.get(label, 1) for label, length in zip(term.labels, term.array.shape, strict=True)]
    x = term.array if all(kept) else term.array[(*[slice(None) if each else 0 for each in kept], ...)]
    return _Term(x, [label for label, each in zip(term.labels, kept, strict=True) if each])


def _needed(terms: list[_Term], output: list[int]) -> set[int]:
    return set(output).union(*[term.labels for term in terms])


def _path(terms: list[_Term], output: list[int]) -> list[tuple[int, ...]]:
    """Which operands to multiply at each step. Their product joins the end of the list."""
    numbers = {label: number for number, label in enumerate(_needed(terms, output))}
    if len(terms) < 3 or len(numbers) > len(_LETTERS):
        return [tuple(range(len(terms)))]
    probes = [each for x, labels in terms for each in (blank(x), [numbers[label] for label in labels])]
    search = "optimal" if len(terms) <= _MAX_OPTIMAL else "greedy"
    return np.einsum_path(*probes, [numbers[label] for label in output], optimize=(search, 2**62))[0][1:]


def _product(a: _Term, b: _Term, needed: set[int]) -> _Term:
    larger, smaller = (a, b) if a.array.size >= b.array.size else (b, a)
    shared = [label for label in larger.labels if label in smaller.labels]  # in this order, the larger needs no copy
    batch, summed = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    if not summed or not rows + columns:
        labels = list(dict.fromkeys(larger.labels + smaller.labels))
        return _Term(a.arranged(labels) * b.arranged(labels), labels).keeping(needed)
    lengths = dict(zip(a.labels + b.labels, a.array.shape + b.array.shape, strict=True))

    def shape(*groups: list[int]) -> tuple[int, ...]:
        return *[lengths[label] for label in batch], *[math.prod(lengths[label] for label in each) for each in groups]

    left = reshaped(a.arranged(batch + rows + summed), shape(rows, summed))
    right = reshaped(b.arranged(batch + summed + columns), shape(summed, columns))
    labels = batch + rows + columns
    return _Term(reshaped(_matmul(left, right), tuple([lengths[label] for label in labels])), labels)


@supports("linalg.matrix_power")
def _matrix_power(a: Any, n: int) -> Any:
    x, n = lift(a), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n == 0:
        return np.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype, like=x), x.shape)
    squares = [np.linalg.inv(x) if n < 0 else x]
    while 1 << len(squares) <= abs(n):
        squares.append(squares[-1] @ squares[-1])
    return functools.reduce(_matmul, [square for bit, square in enumerate(squares) if abs(n) >> bit & 1])
