"""Python's own branches, loops and sizes, when they depend on traced values."""

import numpy as np
import pytest

import gradwire
from tests.support.clients import Recording


@pytest.fixture
def counting(address):
    with Recording(address) as client:
        yield client


def test_what_depends_only_on_data_costs_no_round_trip(counting):
    def loss(w, x, steps):
        kept = x[x > 0]
        for _ in range(steps.sum()):
            w = w * 2 if kept.mean() > 1 else -w
        return w * len(kept) * float(x[0]) + w * np.nonzero(x)[0][-1]

    data = np.array([3.0, -1, 2, 0]), np.array([1, 2])
    assert counting.grad(loss)(1.0, *data) == counting.grad(loss)(1.0, *map(counting.hold, data)) == 64
    assert len(counting.sent) == 2


def test_a_branch_on_a_parameter_costs_one_and_is_taken_afresh(counting):
    step = counting.value_and_grad(lambda x: x**2 if x > 0 else -3 * x)
    assert [step(2.0), step(-2.0)] == [(4, 4), (6, -3)]
    assert len(counting.sent) == 4


def test_a_loop_until_convergence_does_each_turn_once_on_the_way(counting):
    def root(a):
        x = a
        while abs(x * x - a) > 1e-13:
            x = (x + a / x) / 2
        return x

    assert counting.value_and_grad(root)(100.0) == pytest.approx((10, 0.05))
    sizes = [len(plan.graph) for plan in counting.sent]
    assert len(sizes) == 10
    assert max(sizes[2:-1]) <= sizes[1]


def test_sizes_and_integers_that_depend_on_parameters(target):
    def loss(x):
        return x[x > 0].mean() + x[int(x[0])] ** 2 + max(x[1], x[2]) + x[: np.argmin(x)].sum() + sorted(x)[0]

    value, gradient = target.client.value_and_grad(loss)(x := np.array([2.5, 1, 3, -4]))
    assert value == pytest.approx(loss(x))
    np.testing.assert_allclose(gradient, [4 / 3, 4 / 3, 25 / 3, 1])


def test_derivatives_of_any_order_follow_the_branch(client):
    def piecewise(x):
        return np.sum(x**3) if x[0] > 0 else np.sum(x**2)

    assert client.hessian(piecewise)(np.array([1.0, 2])).tolist() == [[6, 0], [0, 12]]
    assert client.function(gradwire.jacobian(gradwire.grad(piecewise)))(np.array([-1.0, 2])).tolist() == [
        [2, 0],
        [0, 2],
    ]


def branch(x):
    return x if x > 0 else -x


@pytest.mark.parametrize(
    ("loss", "retrace"),
    [
        (lambda x: gradwire.vmap(branch)(x).sum(), True),
        (lambda x: gradwire.scan(lambda total, y: (total + branch(y), None), 0.0, x)[0], True),
        (lambda x: gradwire.vmap(lambda row: row[row > 0].sum())(x[None]).sum(), True),
        (lambda x: branch(x[0]), False),
        (lambda x: x[x > 0].sum(), False),
    ],
)
def test_where_one_trace_must_serve_many_values_the_error_names_cond_and_where(client, loss, retrace):
    with pytest.raises(gradwire.UntraceableError, match=r"gradwire.cond or np.where.*\n  at .*test_control_flow"):
        client.grad(loss, retrace=retrace)(np.ones(2))


def test_a_value_that_all_items_share_may_steer_inside_a_transform(client):
    def loss(x, mode):
        return gradwire.vmap(lambda y: y * 2 if mode[0] and x.sum() > 0 else y)(x).sum()

    assert client.grad(loss)(np.ones(2), np.array([True])).tolist() == [2, 2]


def test_an_error_while_a_value_is_fetched_is_the_calls_own(client):
    def loss(a):
        return 1.0 if np.linalg.inv(a)[0, 0] > 0 else 0.0

    with pytest.raises(np.linalg.LinAlgError, match=r"singular.*\n  at .*np.linalg.inv"):
        client.grad(loss)(np.zeros((2, 2)))
    assert isinstance(client.grad(loss).future(np.zeros((2, 2))).exception(), gradwire.NotDifferentiableError)


def test_a_label_may_be_the_key_of_a_dict(client):
    def loss(w, labels):
        return sum(w * {1: 10, 3: 100}[label] for label in np.unique(labels)) * len(set(labels))

    assert client.grad(loss)(1.0, np.array([3, 1, 3])) == 220


def test_a_value_with_its_gradient_stopped_may_become_a_number(client):
    assert client.grad(lambda x: x * float(gradwire.stop_gradient(x * x)))(3.0) == 9
