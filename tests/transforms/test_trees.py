"""Trees of arguments and results, aux, and functions with no derivative."""

import collections
import dataclasses
import functools
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import gradwire

W, B, X = np.arange(6.0).reshape(3, 2) / 5, np.array([0.5, -1.0]), np.arange(12.0).reshape(4, 3) / 7


class Pair(NamedTuple):
    w: np.ndarray
    b: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: np.ndarray
    b: np.ndarray
    activation: object = np.tanh
    bias_name: str | None = None

    def __post_init__(self):
        assert isinstance(self.w, np.ndarray)


def loss(w, b, x=X):
    return np.sum(np.tanh(x @ w + b) ** 2)


TREES = {
    "dict": ({"w": W, "b": B}, lambda p: (p["w"], p["b"])),
    "ordered dict": (collections.OrderedDict(w=W, b=B), lambda p: tuple(p.values())),
    "defaultdict": (collections.defaultdict(list, w=W, b=B), lambda p: (p["w"], p["b"])),
    "list": ([W, B], tuple),
    "named tuple": (Pair(W, B), lambda p: (p.w, p.b)),
    "dataclass": (Layer(W, B), lambda p: (p.w, p.b)),
    "nested": ({"layers": [(W, None)], 3: {"b": B}}, lambda p: (p["layers"][0][0], p[3]["b"])),
}


@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize(("tree", "parts"), TREES.values(), ids=TREES)
def test_a_gradient_is_a_tree_like_its_argument(client, tree, parts, retrace):
    step = client.grad(lambda p, data: loss(*parts(p), data["x"]), retrace=retrace)
    right = client.grad(loss, (0, 1))(W, B)
    for gradient in step(tree, {"x": X}), step.future(tree, {"x": client.hold(X)}).result():
        assert type(gradient) is type(tree)
        for got, expected in zip(parts(gradient), right, strict=True):
            assert_allclose(got, expected, rtol=1e-14, strict=True)


def test_a_list_of_plain_numbers_is_one_array_to_grad_alone(client):
    assert_equal(client.grad(lambda p: p[0] * p[1])([2.0, 3.0]), np.array([3.0, 2.0]))
    assert type(client.grad(lambda p: p[0] @ p[1])([B, 2 * B])) is list
    assert client.jacobian(lambda p: p[0] * p[1])([2.0, 3.0]) == [3.0, 2.0]
    assert client.grad(lambda p: p.w * p.b)(Pair(2.0, 3.0)) == Pair(3.0, 2.0)


def test_aux(target):
    def with_aux(w, x):
        return np.sum(x @ w), {"scores": x @ w, "positive": np.sum(x > 0), "w": w, "note": "kept"}

    (value, aux), gradient = target.client.value_and_grad(with_aux, has_aux=True)(W, X)
    assert_allclose([value, *aux["scores"].ravel()], [np.sum(X @ W), *(X @ W).ravel()])
    assert (aux["positive"], aux["note"], type(aux["positive"])) == (11, "kept", np.int64)
    assert_equal(aux["w"], W)
    assert_equal(target.client.grad(with_aux, 0, True)(W, X), (gradient, aux))


def test_a_function_takes_and_gives_any_tree(target):
    def model(layer, x, *, times):
        out = layer.activation(x @ layer.w + layer.b)
        return Pair(out, [out] * times), x, 2.5, np.ones(2, "i"), np.zeros((0, 3))

    got = target.client.function(model)(Layer(W, B), target.client.hold(X), times=2)
    assert_allclose([got[0].w, *got[0].b], [np.tanh(X @ W + B)] * 3)
    assert_equal(got[1:], model(Layer(W, B), X, times=2)[1:])
    assert not np.shares_memory(*got[0].b)
    assert target.client.function(lambda: 1.5)() == 1.5


def test_new_values_in_a_tree_are_not_traced_again(client):
    traces = []

    def scaled(options):
        traces.append(1)
        return options["x"] ** options["power"] * options["rate"]

    step = client.function(scaled, retrace=False)
    for x, rate in (B, 0.5), (2 * B, 0.25):
        assert_allclose(step({"x": x.astype("f"), "power": 3, "rate": rate}), np.float32(x**3 * rate), strict=True)
    assert len(traces) == 1
    assert_allclose(step({"x": B, "power": 2, "rate": 1.0}), B**2)


@pytest.mark.parametrize("method", ["function", "jacobian", "hessian"])
def test_a_method_survives_a_pickle(client, method):
    step = getattr(client, method)(loss, retrace=False)
    assert_equal(pickle.loads(pickle.dumps(step))(W, B), step(W, B))


def cyclic():
    tree = {"w": W}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: c.grad(loss)({"w": W, "layers": [3]}), r"argument 0\['layers'\]\[0\] has dtype int64"),
        (lambda c: c.grad(loss)({"w": object()}), r"argument 0\['w'\] is a"),
        (lambda c: c.grad(loss)(cyclic()), "contains itself"),
        (lambda c: c.grad(loss, has_aux=True)(W, B), r"expected a pair, \(value, aux\)"),
        (lambda c: c.grad(lambda w: (w.sum(), w))(W), "has_aux=True"),
        (lambda c: c.function(lambda w: None)(W), "returned None; expected an array"),
        (lambda c: c.hvp(lambda p: loss(**p))({"w": W, "b": B}, {"w": W}), r"v is a dict with the keys \['w'\]"),
        (lambda c: c.hvp(loss)(W, W.T, B), r"v is float64\[2, 3\]; expected float64\[3, 2\]"),
    ],
)
def test_misuse_names_its_cause(client, use, message):
    with pytest.raises(gradwire.InvalidArgumentError, match=message):
        use(client)


def test_a_cached_property_is_computed_again_and_any_function_is_kept(client):
    @dataclasses.dataclass
    class Model:
        w: np.ndarray
        total: object

        @functools.cached_property
        def squares(self):
            return self.w**2

    for total in np.sum, functools.partial(np.sum, axis=0):
        model = Model(np.array([1.0, 3]), total)
        assert model.squares.tolist() == [1, 9]
        assert client.grad(lambda model: model.total(model.squares))(model).w.tolist() == [2, 6]
