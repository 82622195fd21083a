"""Each rewrite changes the graph as it should, and leaves values and gradients as they were."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradwire_graph import reference
from gradwire_graph.graph import apply, transformed, where
from gradwire_graph.ops.linalg import Cholesky, Inverse, Slogdet, Solve, SolveTriangular
from gradwire_graph.ops.shape_ops import Concatenate, Diagonal, Slice
from gradwire_graph.transforms import value_and_grad
from gradwire_proto.dtypes import BOOL
from gradwire_server.compiler import compile_loss, simplify
from gradwire_server.compiler.executable import LibraryCall

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 4))

# By the name of the rule: a function of X, and the ops that are left of it.
SIMPLIFICATIONS = {
    "fold_constants": (lambda x: x + x.graph.constant(2, x.dtype) * 3, "constant add"),
    "broadcast_last": (lambda x: apply("exp", x.broadcast_to((5, 3, 4))), "exp broadcast"),
    "times_one": (lambda x: apply("exp", x * 1), "exp"),
    "double_negative": (lambda x: apply("exp", apply("negative", -x)), "exp"),
    "known_condition": (lambda x: where(x.graph.constant(True, BOOL), -x, x), "negative"),
    "whole_power": (lambda x: apply("power", x, -3), "constant divide square multiply"),
    "squared_norm": (lambda x: apply("power", x.reduce("frobenius_norm", 1), 2), "square sum"),
    "norm_times_itself": (lambda x: abs(x) * abs(x), "square"),
    "size_of_negative": (lambda x: abs(-x), "absolute"),
    "merge_broadcasts": (lambda x: x.broadcast_to((2, 3, 4)).broadcast_to((5, 2, 3, 4)), "broadcast"),
    "merge_reshapes": (lambda x: x.reshape((12,)).reshape((2, 6)), "reshape"),
    "merge_transposes": (lambda x: -x.mT.mT, "negative"),
    "whole_slice": (lambda x: -Slice((0, 0), (1, 1), x.shape)(x), "negative"),
    "move_of_scalar": (lambda x: x + x.graph.full((4, 3), 7, x.dtype).mT, "constant add"),
    "sum_of_columns": (
        lambda x: Concatenate(0)(x.reshape((1, 12)), -x.reshape((1, 12)) * 3).reduce("sum", 0, 1),
        "reshape negative constant multiply add sum",
    ),
    "keep_batch": (
        lambda x: ((x.reshape((3, 2, 2)) * 3).reshape((6, 2)) @ x.reshape((2, 6))).reshape((3, 2, 6)),
        "reshape constant multiply reshape broadcast matmul",
    ),
}


def test_every_simplification_has_a_case():
    assert {rule.__name__ for rules in simplify.RULES.values() for rule in rules} == set(SIMPLIFICATIONS)


@pytest.mark.parametrize("name", SIMPLIFICATIONS)
def test_a_simplification(traced, name):
    function, left = SIMPLIFICATIONS[name]
    before = traced(function, X)
    after = transformed(before, simplify.RULES)
    assert [step[0].op.name for step in after.steps] == left.split()
    assert_allclose(*[reference.evaluate(each, [X])[0] for each in (after, before)], rtol=1e-14)


@pytest.mark.parametrize("function", [lambda x: x * 0, lambda x: x - x, lambda x: x / x])
def test_no_simplification_hides_an_infinity(traced, function):
    x = np.array([np.inf])
    assert np.isnan(reference.evaluate(transformed(traced(function, x), simplify.RULES), [x])[0])


def total(x):
    return x.reduce("sum", *range(len(x.shape)))


def log_of_pivots(factor):
    return total(apply("log", Diagonal()(factor)))


def whitened(a, b):
    return SolveTriangular(lower=True)(Cholesky()(a), b)


# A loss of a matrix and two columns, and the library calls that it and its gradient take, but for products.
LINEAR_ALGEBRA = {
    "solve, inverse and determinant share a factorisation": (
        lambda a, b: total(Solve()(a, b)) + total(Inverse()(a)) + Slogdet().results(a)[1],
        {"lu": 1, "lu_solve": 2, "lu_inverse": 1},
    ),
    "one_factorisation": (
        lambda a, b: total(Solve()(a.broadcast_to((2, *a.shape)), b.mT.reshape((2, a.shape[0], 1)))),
        {"lu": 1, "lu_solve": 2},
    ),
    "solve_by_substitution": (
        lambda a, b: total(apply("square", Solve()(Cholesky()(a), b))),
        {"cholesky_factor": 1, "substitute": 3},
    ),
    "both_triangles": (
        lambda a, b: total(apply("sin", Solve()(Cholesky()(a).mT, whitened(a, b)))),
        {"cholesky_factor": 1, "substitute": 4},
    ),
    "a Gaussian likelihood": (
        lambda a, b: total(whitened(a, b) * whitened(a, b)) / 2 + log_of_pivots(Cholesky()(a)) * 3,
        {"cholesky_factor": 1, "cholesky_inverse": 1, "substitute": 3},
    ),
}


def matrix_and_columns(n=40):
    root = RNG.standard_normal((n, n))
    return root @ root.T / n + np.eye(n), RNG.standard_normal((n, 2))


def library_calls(executable):
    return [call for stage in executable.stages for call in stage.launches if isinstance(call, LibraryCall)]


def check_against_plain_differentiation(run, executable, function, arrays):
    expected = reference.evaluate(value_and_grad(function, [0, 1]), arrays)
    for found, right in zip(run(executable, *arrays), expected, strict=True):
        assert_allclose(found, right, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_linear_algebra_takes_few_library_calls(loader, traced, run, name):
    (loss, expected), arrays = LINEAR_ALGEBRA[name], matrix_and_columns()
    function = traced(loss, *arrays)
    executable = compile_loss(function, [0, 1], loader.target)
    names = Counter(call.op.name for call in library_calls(executable))
    assert {name: names[name] for name in names if name != "matmul"} == expected
    check_against_plain_differentiation(run, executable, function, arrays)


def test_a_thin_cotangent_of_an_inverse_takes_no_square_product(loader, traced, run):
    arrays = matrix_and_columns()
    function = traced(lambda a, b: total(apply("sin", Inverse()(a) @ b)), *arrays)
    executable = compile_loss(function, [0, 1], loader.target)
    products = [call for call in library_calls(executable) if call.op.name not in ("lu", "lu_inverse")]
    assert products
    assert all(call.op.name == "matmul" and any(2 in each.shape for each in call.inputs) for call in products)
    check_against_plain_differentiation(run, executable, function, arrays)
