"""What a stand-in cannot imitate, and what the client has no room for, is told or left to the server."""

import warnings

import numpy as np
import pytest

import gradwire
from gradwire._trace.recorder import sizes
from gradwire.scipy.spatial.distance import pdist

V = np.array([1.0, 2, 4])


def test_a_test_of_the_exact_type_is_told(local):
    def loss(w, weights):
        return np.sum(w * weights if type(weights) is np.ndarray else w)

    def other(w, weights):
        return np.sum(w * (weights["w"] if type(weights) in (dict, list) else weights))

    with pytest.warns(RuntimeWarning, match=r"type gives .* traced weights .* use isinstance\n  at .*return np.sum"):
        local.grad(loss)(V, V)
    with pytest.warns(RuntimeWarning, match="hasattr gives another answer for the traced w"):
        local.grad(lambda w: w * (2 if hasattr(w, "shape") else 3))(1.0)
    with warnings.catch_warnings(action="error"):
        assert local.grad(lambda w: w * (2 if hasattr(w, "__len__") else 3))(1.0) == 3
        assert local.grad(loss)(V, 2.0).tolist() == [1, 1, 1]
        assert local.grad(other)(V, V).tolist() == V.tolist()


def test_the_pairs_of_too_many_points_are_refused(local):
    with pytest.raises(gradwire.TooLargeError, match="all pairs"):
        local.grad(lambda w: pdist(np.broadcast_to(w, (10**6, 3))).sum())(V)


def test_a_value_whose_steps_the_client_has_no_room_for_is_fetched(local, monkeypatch):
    monkeypatch.setattr(sizes, "_max_bytes", lambda: 1000)
    assert local.grad(lambda w, x: w * float((x[:, None] * x).sum()))(1.0, np.ones(20)) == 400
    assert len(local.graphs) == 2
