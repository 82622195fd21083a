"""Seeded random graphs, with awkward shapes, strides and special values, to hold compiled code to the reference.

Every function here is well conditioned, so that a disagreement is a fault and never rounding.
"""

import contextlib
import math
import random
from typing import NamedTuple

import numpy as np

from gradwire_graph import reference
from gradwire_graph.graph import Function, Graph, apply, where
from gradwire_graph.ops import linalg
from gradwire_graph.ops.shape_ops import Concatenate, Diagonal, Slice, tril
from gradwire_graph.ops.sources import diagonals, indices
from gradwire_graph.transforms import value_and_grad
from gradwire_proto.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.compiler import compile_function, compile_loss

_LENGTHS = [1, 2, 3, 4, 5, 9, 16, 17, 33, 70, 131]
_MAX_SIZE = 40_000


class Program(NamedTuple):
    function: Function
    arrays: list
    wrt: list | None  # None for a function that is not differentiated

    def compiled(self, target):
        if self.wrt is None:
            return compile_function(self.function, target)
        return compile_loss(self.function, self.wrt, target)

    def contents(self):
        return [contents_of(array) for array in self.arrays]

    def expected(self):
        function = self.function if self.wrt is None else value_and_grad(self.function, self.wrt)
        return reference.evaluate(function, self.arrays)

    def check(self, results):
        """Holds the contents of a run's outputs to the reference evaluator's."""
        single = any(array.dtype in (FLOAT32, COMPLEX64) for array in self.arrays)
        tolerance = 2e-4 if single else 1e-10
        for contents, expected in zip(results, self.expected(), strict=True):
            result = np.frombuffer(contents, expected.dtype).reshape(expected.shape)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance * scale)


def random_program(seed, family=None):
    """Odd seeds give losses, to be differentiated. Even ones give functions, half of which meet NaN and inf.

    `family` is a subclass of `Builder`, for programs of one kind.
    """
    builder = (family or Builder)(seed, special=seed % 4 == 0)
    for _ in range(builder.random.randint(4, 24)):
        builder.step()
    outputs = builder.unread or builder.nodes[-1:]
    if seed % 2 == 0:
        return Program(builder.graph.finish(outputs), builder.arrays, None)
    terms = [apply("tanh", node.real * 0.3).reduce("sum", *range(len(node.shape))) for node in outputs]
    loss = sum(terms[1:], terms[0])
    # With a root outside the sum, the backward pass must wait for the whole forward pass.
    loss = apply("sqrt", loss * loss + 1) if builder.random.random() < 0.3 else loss
    wrt = [number for number in range(len(builder.arrays)) if number == 0 or builder.random.random() < 0.6]
    return Program(builder.graph.finish([loss]), builder.arrays, wrt)


class Builder:
    def __init__(self, seed, special):
        self.random, self.numbers, self.special = random.Random(seed), np.random.default_rng(seed), special
        self.dtype = self.random.choice([FLOAT32, FLOAT64, FLOAT64] + ([] if special else [COMPLEX128]))
        # Few lengths, so that shapes often meet.
        self.lengths = [*self.random.sample(_LENGTHS, 3), self.random.choice(_LENGTHS[-4:])]
        if self.random.random() < 0.05:
            self.lengths.append(0)
        self.graph, self.arrays, self.nodes, self.unread = Graph(), [], [], []
        self.nodes.append(self.input(self.first_shape()))

    def step(self):
        x = self.random.choice(self.nodes[-4:] if self.random.random() < 0.8 else self.nodes)
        with contextlib.suppress(_Unsuitable):
            node = self.random.choice(self.steps())(x)
            self.unread = [each for each in self.unread if each is not x] + [node]
            self.nodes.append(node)

    def steps(self):
        return [self.unary, self.binary, self.binary, self.reduce, self.move, self.move, self.product, self.matrices]

    def first_shape(self):
        return self.shape()

    def shape(self):
        shape = tuple(self.random.choice(self.lengths) for _ in range(self.random.randint(1, 3)))
        return shape if math.prod(shape) <= _MAX_SIZE else shape[1:]

    def input(self, shape):
        array = self.numbers.standard_normal(shape)
        if self.dtype == COMPLEX128:
            array = array + 1j * self.numbers.standard_normal(shape)
        array = np.array(array, self.dtype)
        if self.special and array.size > 30:
            array.flat[self.numbers.integers(array.size, size=2)] = self.numbers.choice(
                [np.nan, np.inf, -np.inf, -0.0, np.finfo(self.dtype).smallest_subnormal], 2
            )
        self.arrays.append(array)
        return self.graph.input(Spec(shape, self.dtype))

    def partner(self, x):
        """A node that broadcasts with x."""
        fitting = [node for node in self.nodes if node is not x and _broadcast_size(node, x) <= _MAX_SIZE]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        shape = [self.random.choice(self.lengths) if dim == 1 else self.random.choice([1, dim, dim]) for dim in x.shape]
        require(math.prod(np.broadcast_shapes(shape, x.shape)) <= _MAX_SIZE)
        return self.input(tuple(shape[self.random.randint(0, len(shape)) // 2 :]))

    def unary(self, x):
        size = (x * x.conj()).real + 1
        functions = [
            lambda: -x,
            lambda: x * self.random.choice([1, 0.5, 0.7]) + 1,
            lambda: x / size,
            lambda: apply("log", size).astype(x.dtype),
            lambda: apply("exp", -size).astype(x.dtype),
            lambda: apply("power", size, self.random.choice([-3, -1.5, 0.5, 0.3])).astype(x.dtype),
            lambda: apply("sin", apply("tanh", x.real)).astype(x.dtype) * x.conj(),
            lambda: x + (indices(self.graph, (1, *x.shape))[-1].astype(x.dtype) / 99).reshape(x.shape[-1:]),
        ]
        return self.random.choice(functions)()

    def binary(self, x):
        y = self.partner(x)
        functions = [lambda: x + y, lambda: x - y, lambda: x * apply("tanh", y.real)]
        if not x.is_complex:
            functions += [lambda: apply("logaddexp", x, y), lambda: where(x < 0.123, y, x)]
        return self.random.choice(functions)()

    def reduce(self, x):
        axes = [axis for axis in range(len(x.shape)) if self.random.random() < 0.5]
        kinds = ["mean", "sum", "frobenius_norm", "prod", "nansum"]
        kinds += ["max", "min", "logsumexp"] if x.spec.size and not x.is_complex else []
        kind, count = self.random.choice(kinds), max(1, math.prod(x.shape[axis] for axis in axes))
        require(kind != "mean" or x.spec.size)
        if kind == "prod":
            x = x / ((x * x.conj()).real + count) + 1
        if kind in ("max", "min"):
            # Elements that nearly tie could round either way.
            x = x + self.input(x.shape)
        reduced = x.reduce(kind, *axes, keepdims=self.random.random() < 0.5).astype(self.dtype)
        return reduced * count**-0.5 if kind in ("sum", "nansum", "frobenius_norm") else reduced

    def move(self, x):
        rank = len(x.shape)
        axis = self.random.randint(0, rank)
        match self.random.choice(["transpose", "slice", "slice", "reshape", "unit", "broadcast", "join", "square"]):
            case "transpose":
                return x.transpose(tuple(self.random.sample(range(rank), rank)))
            case "slice":
                ranges = [self.range_of(dim) for dim in x.shape]
                starts = tuple(each.start if each else 0 for each in ranges)
                return Slice(starts, tuple(each.step for each in ranges), tuple(map(len, ranges)))(x)
            case "reshape":
                require(x.spec.size)
                rest = math.prod(x.shape[axis:])
                first = self.random.choice([n for n in range(1, 18) if rest % n == 0])
                return x.reshape((*x.shape[:axis], first, rest // first)[-5:] if axis < 4 else (x.spec.size,))
            case "unit":
                return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))
            case "broadcast":
                require(x.spec.size * (length := self.random.choice(self.lengths)) <= _MAX_SIZE)
                return x.broadcast_to((length, *x.shape))
            case "join":
                require(axis < rank and x.spec.size * 7 <= _MAX_SIZE)
                parts = [x.part(axis, self.random.randint(0, x.shape[axis]), x.shape[axis]) for _ in range(5)]
                return Concatenate(axis)(x, self.unary(x), *parts[: self.random.choice([0, 1, 5])])
        require(rank >= 2)
        if x.shape[-1] != x.shape[-2]:
            return tril(x, self.random.randint(-2, 2))
        return self.random.choice([lambda: Diagonal()(x), lambda: x + x.mT])()

    def range_of(self, length):
        cuts = [slice(None), slice(None), slice(1, None), slice(-1), slice(1, -1), slice(None, None, -1)]
        cuts += [slice(None, None, 2), slice(-2, None, -3), slice(length // 2, length // 2 + 1)]
        return range(length)[self.random.choice(cuts)] or range(length)

    def product(self, x):
        require(len(x.shape) >= 2)
        *batch, m, k = x.shape
        n = self.random.choice([m, *self.lengths])
        require(math.prod(batch) * max(m, k) * n <= _MAX_SIZE)
        fitting = [node for node in (*self.nodes, x.mT) if node.shape == (*batch, k, n)]
        y = self.random.choice(fitting) if fitting else self.input((k, n)).broadcast_to((*batch, k, n))
        return (x @ y) / max(k, 1)

    def matrices(self, x):
        require(len(x.shape) >= 2 and x.shape[-2] <= 33 and not self.special)
        *batch, n, k = x.shape
        require(math.prod(batch) * n * n <= _MAX_SIZE)
        x = x / ((x * x.conj()).real + 1)
        gram = x @ x.mH / max(k, 1)
        a = where(diagonals(gram, 0, 0), gram + 1, gram)
        # Upside down, it cannot be factorised without swapping rows.
        flipped = Slice((0,) * len(batch) + (max(n - 1, 0), 0), (1,) * len(batch) + (-1, 1), a.shape)(a)
        functions = [
            lambda: linalg.Inverse()(flipped),
            lambda: linalg.Solve()(flipped, x),
            lambda: linalg.Slogdet().results(flipped)[1].astype(x.dtype),
            lambda: linalg.Det()(flipped),
            lambda: linalg.Cholesky()(a),
            lambda: linalg.SolveTriangular(lower=True)(linalg.Cholesky()(a), x),
            lambda: linalg.SolveTriangular(lower=False)(a, x),
            lambda: linalg.Qr(complete=False).results(a)[self.random.randint(0, 1)],
        ]
        return self.random.choice(functions)()


class _Unsuitable(Exception):
    """The step that was drawn does not fit the node that was."""


def require(condition):
    if not condition:
        raise _Unsuitable


def _broadcast_size(a, b):
    try:
        return math.prod(np.broadcast_shapes(a.shape, b.shape))
    except ValueError:
        return math.inf
