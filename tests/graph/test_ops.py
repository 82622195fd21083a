"""Every op's value and derivative, by the reference evaluator."""

import numpy as np
import pytest

from gradwire_graph import reference
from gradwire_graph.graph import OPS, as_step, expand, transformed
from gradwire_graph.ops.elementwise import Round
from gradwire_graph.transforms import value_and_grad
from gradwire_proto.dtypes import FLOAT16, INEXACT
from tests.support.graph_ops import ROWS, GradientRow, each_row
from tests.support.graphs import traced, weighted_sum
from tests.support.oracle import Problem, assert_close
from tests.support.samples import normal

STEP = 1e-6


def evaluated(build, arrays):
    return reference.evaluate(traced(build, arrays), arrays)


def by_differences(function, arrays, index):
    """The gradient of a real scalar by one input, an element at a time."""
    evaluate, x = reference.Evaluator(function), arrays[index]
    gradient = np.zeros_like(x)
    for element in np.ndindex(x.shape):
        for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
            step = np.zeros_like(x)
            step[element] = unit * STEP
            ahead, behind = (
                evaluate([*arrays[:index], np.asarray(moved), *arrays[index + 1 :]])[0]
                for moved in (x + step, x - step)
            )
            gradient[element] += unit * (ahead - behind) / (2 * STEP)
    return gradient


def loss_of(build, arrays, weights):
    """Its inputs are the arrays and then the weights."""
    count = len(arrays)
    return traced(lambda *nodes: weighted_sum(as_step(build(*nodes[:count])), nodes[count:]), arrays + weights)


def assert_is_gradient(got, function, arrays, index):
    assert (got.shape, got.dtype) == (arrays[index].shape, arrays[index].dtype)
    right = by_differences(function, arrays, index)
    np.testing.assert_allclose(got, right, rtol=0, atol=1e-7 * np.abs(right).max(initial=1), equal_nan=False)


def test_every_op_has_a_row():
    stand_ins = {"input", "unknown", "no_derivative", "gradient_routine"}
    # These mean something only together, so the tests of ties run them in whole programs.
    of_ties = {name for name, op in OPS.items() if op.__module__.startswith("gradwire_graph.ties.")}
    assert {row.op for row in ROWS} == set(OPS) - stand_ins - of_ties


@each_row()
def test_a_row_applies_its_op_and_the_results_are_as_inferred(row, dtype):
    arrays = row.arrays(dtype)
    function = traced(row.build, arrays)
    assert row.op in {step[0].op.name for step in function.steps}
    results = reference.evaluate(function, arrays)
    assert [result.shape for result in results] == [node.shape for node in function.outputs]


@each_row(lambda row: row.numpy)
def test_values_match_numpy(row, dtype):
    arrays = row.arrays(dtype)
    right = row.numpy(*arrays)
    for got, expected in zip(evaluated(row.build, arrays), right if isinstance(right, tuple) else [right], strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13, equal_nan=False)


def has_two_definitions(row):
    return hasattr(OPS[row.op], "body") and hasattr(OPS[row.op], "evaluate")


@each_row(has_two_definitions)
def test_a_body_agrees_with_its_ops_own_evaluation(row, dtype):
    arrays = row.arrays(dtype)
    function = traced(row.build, arrays)
    expanded = transformed(function, {row.op: [expand]})
    assert row.op not in {step[0].op.name for step in expanded.steps}
    for got, right in zip(reference.evaluate(expanded, arrays), reference.evaluate(function, arrays), strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=1e-14, equal_nan=False, strict=True)


@each_row(lambda row: row.differentiable)
def test_derivative_rules_match_finite_differences(row, dtype):
    arrays, rng = row.arrays(dtype), np.random.default_rng(0)

    def inexact_results(*nodes):
        return [node if node.dtype in INEXACT else node.astype(dtype) for node in as_step(row.build(*nodes))]

    weights = [normal(rng, result.shape, result.dtype) for result in evaluated(inexact_results, arrays)]
    wrt = [index for index, array in enumerate(arrays) if array.dtype in INEXACT]
    function = loss_of(inexact_results, arrays, weights)
    loss, *gradients = reference.evaluate(value_and_grad(function, wrt), arrays + weights)
    assert loss == pytest.approx(reference.evaluate(function, arrays + weights)[0], rel=1e-13)
    for index, gradient in zip(wrt, gradients, strict=True):
        assert_is_gradient(gradient, function, arrays + weights, index)


@each_row(lambda row: isinstance(row, GradientRow))
def test_gradient_ops_match_pytorch(row, dtype):
    gradients, right = evaluated(row.build, row.arrays(dtype)), Problem(row.sample, dtype).by_torch()
    assert_close(gradients[0] if len(gradients) == 1 else tuple(gradients), right, dtype)


def test_rounding_does_not_round_the_cotangent():
    arrays = [np.array([0.1, 70_000], np.float32)]
    weights = [np.array([1 + 2.0**-20, 1e-10], np.float32)]
    _, gradient = reference.evaluate(value_and_grad(loss_of(Round(FLOAT16), arrays, weights), [0]), arrays + weights)
    np.testing.assert_array_equal(gradient, weights[0], strict=True)
