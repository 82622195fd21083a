"""A loop with a small body is one kernel, on both back ends."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire_graph.control.scan import Loop
from gradwire_server.compiler import compile_function, loop_kernels
from gradwire_server.compiler.executable import Repeat
from gradwire_server.compiler.kernel import Form
from tests.support.graphs import traced


@pytest.fixture
def launches(target, monkeypatch):
    """Those of every program that the back end loads."""
    found, load = [], target.backend.load
    monkeypatch.setattr(target.backend, "load", lambda each: (found.extend(each.launches()), load(each))[1])
    return found


def loop_kernels_among(launches):
    assert not any(isinstance(launch, Repeat) for launch in launches)
    return [launch for launch in launches if hasattr(launch, "kernel") and launch.kernel.form is Form.TURNS]


def pendulum(friction, state, forces):
    def step(state, force):
        speed = state[1] + 0.1 * (force - np.sin(state[0]) - friction * state[1])
        return np.stack([state[0] + 0.1 * speed, speed]), speed

    last, speeds = gradwire.scan(step, state, forces)
    return last[0] ** 2 + (speeds**2).sum()


@pytest.mark.parametrize("series", [None, 3, 21])
def test_both_passes_of_a_small_loop_are_one_kernel_each(target, launches, series):
    rng, batch = np.random.default_rng(0), (series,) if series else ()
    friction, state, forces = rng.random(batch), rng.random((*batch, 2)), rng.standard_normal((*batch, 40))
    slope = gradwire.grad(pendulum)
    found = target.client.function(gradwire.vmap(slope) if series else slope)(friction, state, forces)
    for item in np.ndindex(batch):
        ahead, behind = (pendulum(friction[item] + step, state[item], forces[item]) for step in (1e-6, -1e-6))
        assert_allclose(found[item], (ahead - behind) / 2e-6, rtol=1e-6)
    if series != 21 or target.backend.target.gpu:  # a CPU does better to give each step of so many a loop of its own
        assert len(loop_kernels_among(launches)) == 2


@pytest.mark.parametrize("scaled", [False, True])
def test_the_items_of_a_batch_may_share_parameters(target, launches, monkeypatch, scaled):
    """Their gradient is a sum over the items on every turn. One that the body goes on to scale stays in the loop."""

    def likelihood(theta, series):
        def step(state, seen):
            level, total = state
            level = (theta[0] ** 2 if scaled else theta[0]) * level + theta[1:] * seen
            return (level, total + level.sum(axis=0)), (level**2).sum()

        (_, total), terms = gradwire.scan(step, (series[0] * theta[1:], np.array([1.0, 2.0])), series)
        return total @ total + (terms * np.arange(len(series))).sum()

    monkeypatch.setattr(loop_kernels, "_CPU_LAUNCH_COST", 1000)
    monkeypatch.setattr(loop_kernels, "_MAX_ITEM_WORK", 200)
    theta, series = np.array([0.5, 0.2, -0.3]), np.random.default_rng(0).standard_normal((11, 19, 1))
    value, gradient = target.client.value_and_grad(likelihood)(theta, series)
    differences = [likelihood(theta + step, series) - likelihood(theta - step, series) for step in 1e-6 * np.eye(3)]
    assert_allclose(value, likelihood(theta, series))
    assert_allclose(gradient, np.array(differences) / 2e-6, rtol=1e-6)
    assert any(isinstance(launch, Repeat) for launch in launches) == scaled


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, total: ((a + total, b), a),
        lambda a, b, total: ((total, b), a - b),
        lambda a, b, total: ((b - total, a), total),
        lambda a, b, total: ((total - a, a + b), b),
    ],
    ids=["running", "replaced", "swapped", "negated"],
)
def test_a_sum_over_the_items_may_move_among_the_carries(target, launches, monkeypatch, step):
    def run(a, b, xs):
        def turn(state, x):
            items = 0.5 * state[0] + x
            sums, row = step(*state[1], items.sum())
            return (items, sums), row

        (_, sums), rows = gradwire.scan(turn, (xs[0], (a, b)), xs)
        return *sums, rows

    monkeypatch.setattr(loop_kernels, "_CPU_LAUNCH_COST", 1000)
    arguments = np.array(3.0), np.array(-70.0), np.random.default_rng(0).standard_normal((6, 19))
    for found, expected in zip(target.client.function(run)(*arguments), run(*arguments), strict=True):
        assert_allclose(found, expected, rtol=1e-12)
    assert loop_kernels_among(launches)


def test_a_sum_on_every_turn_is_not_stored_for_each_item_if_that_would_be_large(target):
    def means(x):
        loop = Loop(x.graph, 100_000)
        state = loop.carry(x) * 0.5
        return loop.finish([state], [state.reduce("sum", 0)])[1]

    x = np.ones(100_000)
    assert compile_function(traced(means, [x]), target.backend.target).peak_bytes < 10 * x.nbytes


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_loop_is_cut_into_launches_so_that_it_can_be_stopped(target, launches, monkeypatch, reverse):
    def fibonacci(pair, xs):
        """The carries swap, so each must be read before either is written."""
        return gradwire.scan(lambda c, x: ((c[1], c[0] + c[1] + x), c[0]), (pair[0], pair[1]), xs, reverse=reverse)

    monkeypatch.setattr(loop_kernels, "_MAX_ITEM_WORK", 100)
    arguments = np.array([0, 1]), np.arange(53)
    (found, rows), (expected, right_rows) = target.client.function(fibonacci)(*arguments), fibonacci(*arguments)
    assert_array_equal(found, expected)
    assert_array_equal(rows, right_rows)
    kernels = [launch.kernel for launch in loop_kernels_among(launches)]
    assert len(kernels) > 2
    assert len(set(kernels)) == 1


@pytest.mark.parametrize("dtype", [np.complex64, np.float16, ml_dtypes.bfloat16, np.int8, np.bool_])
def test_a_carry_keeps_its_dtype_on_every_turn(target, launches, dtype):
    def total(xs):
        return gradwire.scan(lambda carry, x: (carry + x, carry), xs[0], xs)[1]

    xs = (np.random.default_rng(0).random((30, 2)) * (1.1 if dtype is np.bool_ else 100)).astype(np.int8).astype(dtype)
    assert_array_equal(target.client.function(total)(xs), total(xs), strict=True)
    assert loop_kernels_among(launches)


def test_a_loop_looks_up_a_table_and_reports_a_singular_matrix(target, launches):
    def walk(table, picks):
        return gradwire.scan(lambda a, at: (a + np.linalg.inv(table[at]), None), table[0], picks)[0]

    table = np.array([2 * np.eye(2), [[1.0, 2], [0, 4]], np.ones((2, 2))])
    assert_allclose(target.client.function(walk)(table, np.array([1, 0, 1])), walk(table, np.array([1, 0, 1])))
    assert loop_kernels_among(launches)
    with pytest.raises(np.linalg.LinAlgError):
        target.client.function(walk)(table, np.array([1, 2, 1]))
