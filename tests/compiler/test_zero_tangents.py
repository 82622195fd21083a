"""A column of a long Jacobian computes only the terms that its parameter enters, however the parameter is used."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.transforms import Expansion, expanded
from gradwire_server.compiler import simplify
from tests.support.local import LocalClient

T = np.linspace(0, 3, 5000)
P = np.array([2.0, 0.5, 3, 1.5, 0.7, 0.2])
SCALE, SIGNS = np.arange(2.0, 8), np.array([1, 1, 1, 1, -1, -1])


def model(a, b, c, d, e, f):
    return a * np.exp(-b * T) + c * np.exp(-(((T - d) / e) ** 2)) + f


def edited(p):
    p = p.copy()
    p[1] = np.exp(p[1])
    return model(*p)


# A function, its argument, and the slope of each of the model's parameters by its own element of that.
SPELLINGS = {
    "scaled": (lambda p: model(*(p * SCALE)), P / SCALE, SCALE),
    "exponentiated": (lambda p: model(*np.exp(p)), np.log(P), P),
    "sliced": (lambda p: model(*p[:2], *np.concatenate([p[2:4], -p[4:]])), P * SIGNS, SIGNS),
    "edited": (edited, np.where(P == 0.5, np.log(P), P), np.where(P == 0.5, P, 1)),
    "a tree": (lambda p: model(*p[0], *(-p[2].T).ravel("F")), [P[:2], P[:0], -P[2:].reshape(2, 2)], [1, 1] + [-1] * 4),
}


def long_arithmetic(function, argument):
    """The Jacobian, and how many operations it takes for each row."""
    blocks = (client := LocalClient()).jacobian(function)(argument)
    results = [step[0] for step in expanded(client.graphs[0], Expansion(simplify.RULES)).steps]
    count = sum(x.spec.size // len(T) for x in results if isinstance(x.op, Elementwise))
    return np.hstack([x.reshape(len(T), -1) for x in blocks]) if isinstance(blocks, list) else blocks, count


def test_a_column_takes_about_two_operations():
    a, b, c, d, e, _ = P
    z = (T - d) / e
    decay, peak = np.exp(-b * T), np.exp(-(z**2))
    right = [decay, -a * T * decay, peak, 2 * c * z / e * peak, 2 * c * z**2 / e * peak, T**0]
    jacobian, count = long_arithmetic(lambda p: model(*p), P)
    assert_allclose(jacobian, np.stack(right, 1), atol=1e-14)
    assert count <= 24


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_other_use_of_the_parameters_adds_at_most_one_product_to_a_column(name):
    function, argument, slopes = SPELLINGS[name]
    plain, least = long_arithmetic(lambda p: model(*p), P)
    jacobian, count = long_arithmetic(function, argument)
    assert_allclose(jacobian, plain * slopes, atol=1e-13)
    assert count <= least + len(P)


def test_columns_that_share_a_product_take_it_together():
    features = np.stack([T, T**2, T**3, T**4], 1)
    (client := LocalClient()).jacobian(lambda p: features @ p[1:5] + p[0] * np.exp(p[5] * T))(P)
    assert [step[0].op.name for step in expanded(client.graphs[0]).steps].count("matmul") == 1
