"""Forward mode, second derivatives and vmap of every op, against finite differences and loops."""

import numpy as np

from gradwire_graph import derived, reference
from gradwire_graph.graph import OPS, as_step
from gradwire_proto.dtypes import INEXACT
from tests.support.graph_ops import ROWS, GradientRow, each_row
from tests.support.graphs import traced, weighted_sum
from tests.support.samples import normal, positive_definite

STEP = 1e-6


def is_transformed(row):
    """The others are what the compiler makes of a graph once its transforms are gone."""
    return row.differentiable or (isinstance(row, GradientRow) and OPS[row.op].public)


def test_no_op_that_a_client_can_send_is_left_out():
    public = {name for name, op in OPS.items() if op.public}
    # Differences cannot show the derivative of stop_gradient.
    assert public - {row.op for row in ROWS if is_transformed(row)} == {"stop_gradient"}


def directions(row, arrays, wrt, rng):
    """A positive definite matrix must stay Hermitian."""
    found = [normal(rng, arrays[index].shape, arrays[index].dtype) for index in wrt]
    definite = {index for index, (make, _) in enumerate(row.inputs) if make is positive_definite}
    return [v + v.conj().mT if index in definite else v for index, v in zip(wrt, found, strict=True)]


def differences(function, arrays, wrt, changes):
    evaluate, moves = reference.Evaluator(function), dict(zip(wrt, changes, strict=True))
    ahead, behind = (
        evaluate([np.asarray(x + step * moves[index]) if index in moves else x for index, x in enumerate(arrays)])
        for step in (STEP, -STEP)
    )
    return [(a - b) / (2 * STEP) for a, b in zip(ahead, behind, strict=True)]


def assert_all_close(got, right, tolerance):
    for ours, theirs in zip(got, right, strict=True):
        atol = tolerance * np.abs(np.nan_to_num(theirs)).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, strict=True)


@each_row(is_transformed)
def test_forward_mode_second_derivatives_and_vmap(row, dtype):
    arrays, rng = row.arrays(dtype), np.random.default_rng(0)

    def build(*nodes):
        return [node if node.dtype in INEXACT else node.astype(dtype) for node in as_step(row.build(*nodes))]

    function, wrt = traced(build, arrays), [index for index, x in enumerate(arrays) if x.dtype in INEXACT]
    changes, outputs = directions(row, arrays, wrt, rng), range(len(function.outputs))
    tangents = reference.evaluate(derived.pushed_forward(function, wrt, outputs), arrays + changes)
    assert_all_close(tangents, differences(function, arrays, wrt, changes), 1e-7)

    # The weights vary too, as a cotangent does in any loss that is not linear in the op's results.
    weights = [normal(rng, node.shape, node.dtype) for node in function.outputs]
    count, values = len(arrays), arrays + weights
    loss = traced(lambda *nodes: weighted_sum(build(*nodes[:count]), nodes[count:]), values)
    wrt += range(count, len(values))
    changes += [normal(rng, each.shape, each.dtype) for each in weights]
    gradient, outputs = derived.with_gradients(loss, wrt), range(1, 1 + len(wrt))
    right = differences(gradient, values, wrt, changes)[1:]
    # A Hessian is symmetric, so both modes give the same product.
    for second in derived.pushed_forward, derived.pulled_back:
        assert_all_close(reference.evaluate(second(gradient, wrt, outputs), values + changes), right, 1e-6)

    # Halving keeps a matrix definite or singular.
    others = [np.asarray(x * (0.5 if row.op != "cond" else -0.5)) if x.dtype in INEXACT else x for x in values]
    for each, inputs in (function, count), (gradient, len(values)):
        for mapped in {tuple(range(inputs)), (0,), (inputs - 1,)}:
            items = [values[:inputs], [others[i] if i in mapped else values[i] for i in range(inputs)]] * 2
            stacks = [np.stack([item[i] for item in items[:3]]) if i in mapped else values[i] for i in range(inputs)]
            by_loop = zip(*[reference.evaluate(each, item) for item in items[:3]], strict=True)
            got = reference.evaluate(derived.batched(each, mapped, 3), stacks)
            assert_all_close(got, [np.stack(results) for results in by_loop], 1e-13)
