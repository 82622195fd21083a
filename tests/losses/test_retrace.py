"""`retrace=False`: which calls share a trace."""

import pickle

import numpy as np
import pytest

import gradwire
from gradwire._functions import signatures

X = np.array([1.0, 2, 3])


class Counted:
    """A loss that counts how often it is traced."""

    def __init__(self, loss):
        self.loss, self.traces = loss, 0

    def __call__(self, *args, **kwargs):
        self.traces += 1
        return self.loss(*args, **kwargs)


def scaled(w, x, scale=1.0, options=None):
    return np.sum(w * x) * scale


def test_new_values_of_arrays_floats_and_held_arrays_need_no_trace(client):
    step = client.grad(loss := Counted(scaled), retrace=False)
    for value in 0.0, 1.0, -2.5:
        np.testing.assert_array_equal(step(X, X + value, scale=value), (X + value) * value)
    assert loss.traces == 1
    for value in 3.0, 4.0:
        np.testing.assert_array_equal(step(X, client.hold(X + value), scale=value), (X + value) * value)
    assert loss.traces == 2


def test_a_new_shape_dtype_or_plain_argument_is_traced_once(client):
    step = client.value_and_grad(loss := Counted(scaled), retrace=False)
    single = X.astype("f")
    calls = [(X, X), (X[:2], X[:2]), (single, single), (single, single, 2.0), (single, single, np.float64(2))]
    calls += [(X, X, 2), (X, X, 3), (X, X, 1), (X, X, True)]
    calls += [(X, X, 1, options) for options in ("a", [0.0], [-0.0], (0.0,), [np.nan], {"a": 1}, {1}, np.s_[1:])]
    for arguments in calls * 2:
        value, _ = step(*arguments)
        np.testing.assert_array_equal(value, scaled(*arguments), strict=True)
    assert loss.traces == len(calls)


def test_a_change_outside_the_function_is_seen(client):
    outside = X.copy()
    step = client.grad(lambda w: np.sum(w * outside), retrace=False)
    step(X)
    outside[:] = 0
    np.testing.assert_array_equal(step(X), 0 * X)


def test_one_array_passed_twice_at_first_may_later_be_two(client):
    step = client.grad(lambda w, a, b: np.sum(w * (a - 2 * b)), retrace=False)
    for first, second in (X, X + 1), (client.hold(X), client.hold(X + 1)):
        np.testing.assert_array_equal(step(first, first, first), -X)
        np.testing.assert_array_equal(step(first, first, second), -X - 2)


def test_a_future_copies_its_arguments_and_a_pickle_starts_afresh(client):
    step, x = client.grad(scaled, retrace=False), X.copy()
    future = step.future(X, x)
    x[:] = 0
    np.testing.assert_array_equal(future.result(), X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(step))(X, X), X)


@pytest.mark.parametrize("options", [bytearray(1), {"x": [bytearray(1)]}], ids=["alone", "in a tree"])
def test_an_argument_that_cannot_be_compared_is_refused(client, options):
    with pytest.raises(gradwire.InvalidArgumentError, match=r"argument 'options'.* is or holds a .*use retrace=True"):
        client.grad(scaled, retrace=False)(X, X, options=options)


def test_the_least_recently_used_traces_make_room(client, monkeypatch):
    data = np.ones((20_000, 3))
    monkeypatch.setattr(signatures, "MAX_CACHE_BYTES", 2.5 * data.nbytes)
    step, traces = client.grad(loss := Counted(lambda w, name: np.sum(w * data)), retrace=False), []
    for name in "abacab":
        step(X, name)
        traces.append(loss.traces)
    assert traces == [1, 2, 2, 3, 3, 4]
