"""A custom_vjp takes its value from `fwd` where it is differentiated, and from the function elsewhere, as in JAX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import cond, grad, jvp, scan, stop_gradient, value_and_grad, vmap

X = np.array([1.0, 2, 3])


@gradwire.custom_vjp
def marked(x):
    return x


marked.defvjp(lambda x: (10 * marked(x), None), lambda _, g: (7 * g,))


def delayed(w):
    """The first carry depends on w only from the second turn on."""
    return scan(lambda carry, x: ((marked(carry[1]), x), None), (0.0, 1.0), w)[0][0]


# At X: each function's value, its value under a derivative, and the sum of its gradient.
CASES = [
    (lambda w: np.sum(marked(w)), 6, 60, 21),
    (lambda w: np.sum(w * marked(X)), 14, 14, 6),
    (lambda w: np.sum(w * marked(stop_gradient(w))), 14, 14, 6),
    (lambda w: np.sum(vmap(lambda a, b: marked(a) + marked(b))(w, X)), 12, 66, 21),
    (lambda w: scan(lambda total, x: (total + marked(x[0]) + marked(x[1]), None), 0.0, (w, X))[0], 12, 66, 21),
    (lambda w: cond(w[0] > 0, marked, np.negative, w[1]), 2, 20, 7),
    (lambda w: np.sum(gradwire.checkpoint(marked)(w)), 6, 60, 21),
    (delayed, 2, 20, 7),
]


def test_the_value_comes_from_fwd_only_where_it_is_differentiated(target):
    def every_way(w):
        return [(f(w), value_and_grad(f)(w), jvp(f, (w,), (np.ones(3),))) for f, *_ in CASES]

    for (plain, (value, gradient), forward), (_, *right) in zip(
        target.client.function(every_way)(X), CASES, strict=True
    ):
        assert [plain, value, gradient.sum()] == right
        assert list(forward) == right[1:]


@pytest.mark.parametrize("retrace", [True, False])
def test_a_loss_of_the_clients_gets_the_same_values(client, retrace):
    value, gradient = client.value_and_grad(lambda w, x: np.sum(marked(w) + marked(x)), retrace=retrace)(X, X)
    assert (value, *gradient) == (66, 7, 7, 7)


def test_the_value_and_the_gradient_have_one_mask(local):
    rng = np.random.default_rng(0)

    def fwd(x):
        mask = rng.random(x.shape) < 0.5
        return x * mask, mask

    dropout = gradwire.custom_vjp(lambda x: fwd(x)[0])
    dropout.defvjp(fwd, lambda mask, g: (g * mask,))
    x = np.arange(100.0)
    value, gradient = local.value_and_grad(lambda x: np.sum(dropout(x)))(x)
    assert_allclose(gradient, np.random.default_rng(0).random(100) < 0.5)
    assert value == gradient @ x


def test_python_branches_on_the_value_from_fwd(local):
    assert local.grad(lambda x: x if marked(x) > 5 else -x)(1.0) == 1


@pytest.mark.parametrize("result", [lambda x: None, lambda x: x[:1], lambda x: {"x": x}])
def test_the_result_of_fwd_must_be_like_the_functions(local, result):
    f = gradwire.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (result(x), None), lambda _, g: (g,))
    with pytest.raises(gradwire.InvalidArgumentError, match="custom_vjp: fwd's result"):
        local.function(grad(lambda x: np.sum(f(x))))(X)
