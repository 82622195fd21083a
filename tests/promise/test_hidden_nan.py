"""Guards start for any derivative that is not finite, wherever it is taken and whatever then becomes of it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import NonFiniteGradientWarning, cond, grad, scan, vmap
from tests.support.runs import recorded_runs

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")

X, GRADIENT, FINE = np.array([0.5, 5]), np.array([3, 0.25]), np.array([2.0, 5])


def pieces(x):
    return np.where(x > 1, np.sqrt(x - 1), 3 * x)


def f(x):
    return np.sum(pieces(x))


def masked_root(x):
    """In forward mode, `pieces` needs no guards."""
    return np.sqrt((x - 1) * (x > 1)) + 3 * x * (x <= 1)


def cleaned(x):
    return np.nan_to_num(grad(f)(x))


def skipping_step(x):
    gradient = grad(f)(x)
    return x - np.where(np.isfinite(gradient).all(), x - gradient, x)


@gradwire.custom_vjp
def cleaning(x):
    return x


cleaning.defvjp(lambda x: (x, None), lambda _, g: (np.nan_to_num(g),))


@gradwire.custom_vjp
def with_a_gradient_inside(x):
    return f(x)


with_a_gradient_inside.defvjp(lambda x: (f(x), x), lambda x, g: (g * cleaned(x),))


def in_a_loop(function, x):
    return scan(lambda total, _: (total + function(x + 0 * total) / 3, None), 0 * x, None, length=3)[0]


def without_sides(runs):
    """A second derivative of a function with kinks first looks for ties."""
    return [each for each in runs if each != "SIDES"]


HIDING = {
    "nan_to_num": cleaned,
    "a step that is skipped": skipping_step,
    "fmax": lambda x: np.fmax(grad(f)(x), 0),
    "forward mode": lambda x: np.nan_to_num(gradwire.jvp(masked_root, (x,), (np.ones_like(x),))[1]),
    "a Jacobian": lambda x: np.nan_to_num(gradwire.jacobian(f)(x)),
    "a loop": lambda x: in_a_loop(cleaned, x),
    "two loops": lambda x: in_a_loop(lambda x: in_a_loop(cleaned, x), x),
    "a carry that is then cleaned": lambda x: np.nan_to_num(in_a_loop(grad(f), x)),
    "a carry of two loops": lambda x: np.nan_to_num(in_a_loop(lambda x: in_a_loop(grad(f), x), x)),
    "a carry that forgets": lambda x: scan(lambda g, _: (grad(f)(x), np.nan_to_num(g)), x, None, length=2)[1][1],
    "a norm that is tested": lambda x: (np.linalg.norm(grad(f)(x)) < 9) * np.where(x > 1, 0.5 / np.sqrt(x - 1), 3),
    "a branch": lambda x: cond(x[1] > 0, cleaned, lambda x: x, x),
    "a checkpoint": gradwire.checkpoint(cleaned),
    "vmap": vmap(cleaned),
    "vmap of a loop of a branch": vmap(lambda x: in_a_loop(lambda x: cond(x > 0, cleaned, lambda x: x, x), x)),
    "a backward function": grad(lambda x: f(cleaning(x))),
    "a backward function in a loop": grad(lambda x: scan(lambda total, x: (total + f(cleaning(x)), None), 0.0, x)[0]),
    "a gradient in a backward function": grad(with_a_gradient_inside),
    "a loss with a gradient in it": grad(lambda x: x @ gradwire.stop_gradient(cleaned(x))),
    "float32": lambda x: cleaned(x.astype(np.float32)),
    "complex": lambda x: np.nan_to_num(grad(lambda z: f(z.real))(x + 0j)).real,
}


@pytest.mark.parametrize("name", HIDING)
def test_op_by_op(local, name):
    assert_allclose(local.function(HIDING[name])(X), GRADIENT, rtol=1e-6)


@pytest.mark.parametrize(
    "name", [name if at < 2 else pytest.param(name, marks=pytest.mark.slow) for at, name in enumerate(HIDING)]
)
def test_only_a_call_that_needs_guards_runs_twice(client, name):
    step = client.function(HIDING[name], retrace=False)
    with recorded_runs() as runs:
        assert_allclose(step(X), GRADIENT, rtol=1e-6)
        assert_allclose(step(FINE), [0.5, 0.25], rtol=1e-6)
    assert without_sides(runs) == ["OFF", "ON", "OFF"]


def test_on_each_back_end(target):
    """Each part has an argument of its own, so each must set the flag by itself."""
    parts = [HIDING[name] for name in ("a step that is skipped", "vmap of a loop of a branch", "a backward function")]
    step = target.client.function(lambda *xs: [part(x) for part, x in zip(parts, xs, strict=True)], retrace=False)
    for at in range(len(parts)):
        assert_allclose(step(*[X if each == at else FINE for each in range(len(parts))])[at], GRADIENT)


def test_a_loss_whose_backward_function_cleans_its_cotangent(client):
    assert_allclose(client.grad(lambda x: f(cleaning(x)))(X), GRADIENT)
    with recorded_runs() as runs:
        assert np.isnan(client.value_and_grad(lambda x: np.sqrt(cleaning(x)).sum())(-X)[0])
    assert runs == ["OFF"]


def test_a_branch_that_an_item_does_not_take_sets_no_flag(client):
    slopes = vmap(lambda x: cond(x > 0, grad(np.sqrt), lambda x: x, x))
    with recorded_runs() as runs:
        assert_allclose(client.function(slopes)(np.array([0.0, 4])), [0, 0.25])
    assert runs == ["OFF"]


def test_a_result_that_is_no_derivative_sets_no_flag(client):
    with recorded_runs() as runs:
        assert np.isnan(client.function(lambda x: (grad(f)(x), np.log(-x)))(FINE)[1]).all()
    assert runs == ["OFF"]


def test_slopes_at_missing_data_that_the_program_skips_are_not_warned_of(local):
    t = np.array([1, np.nan, 3])
    assert local.grad(lambda k: np.nansum(gradwire.jvp(lambda t: k * t * t, (t,), (t**0,))[1]))(0.5) == 8


def test_a_hidden_derivative_that_guards_cannot_mend_is_warned_of(client):
    with pytest.warns(NonFiniteGradientWarning, match=r"\(sqrt\).* at element \[1\]"):
        assert (
            client.function(lambda x: np.isfinite(grad(lambda x: np.sqrt(x).sum())(x)).sum())(np.array([1.0, 0])) == 1
        )


def test_a_warning_names_no_item_whose_own_value_is_not_finite(client):
    roots = client.function(vmap(gradwire.value_and_grad(np.sqrt)))
    with recorded_runs() as runs:
        roots(np.array([-1.0, 4, 9]))
    assert runs == ["OFF"]
    with pytest.warns(NonFiniteGradientWarning, match=r"at element \[2\]"):
        roots(np.array([-1.0, 4, 0]))


def potential(t):
    """It fails from t = 1 on, and needs guards below 0."""
    factor = np.linalg.cholesky(np.eye(2) + t * np.array([[0, 1], [1, 0]]))
    return 2 * np.log(factor[1, 1]) + np.where(t > 0, np.sqrt(t), t)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("derivative", "at_a_quarter", "at_minus_a_half"),
    [
        (lambda f: lambda t: gradwire.value_and_grad(f)(t)[1], 7 / 15, 7 / 3),
        (grad, 7 / 15, 7 / 3),
        (gradwire.hessian, -2 - 544 / 225, -40 / 9),
        (
            lambda f: lambda t: gradwire.hessian(lambda x: f(x[0]) + x[1] ** 2)(np.stack([t, t]))[0, 0],
            -2 - 544 / 225,
            -40 / 9,
        ),
    ],
    ids=["value_and_grad", "grad", "hessian", "a larger hessian"],
)
def test_an_item_that_has_failed_sets_no_flag(client, derivative, at_a_quarter, at_minus_a_half):
    step = client.function(vmap(derivative(potential)), invalid="nan", retrace=False)
    with recorded_runs() as runs:
        assert_allclose(step(np.array([0.25, 2])), [at_a_quarter, np.nan])
        assert runs == ["OFF"]
        assert_allclose(step(np.array([-0.5, 2])), [at_minus_a_half, np.nan])
        assert without_sides(runs) == ["OFF", "OFF", "ON"]


def test_a_warning_names_no_item_that_has_failed(client):
    step = client.function(vmap(grad(lambda t: potential(t) + np.sqrt(t - 0.25))), invalid="nan")
    with pytest.warns(NonFiniteGradientWarning, match=r"\(sqrt\).* at element \[2\]"):
        assert_allclose(step(np.array([2, 0.5, 0.25])), [np.nan, 0.5**0.5 - 1 / 3, np.inf])


@pytest.mark.parametrize(
    ("function", "x", "element"),
    [
        (lambda x: np.sqrt(x[[1, 1, 0]]), [0.0, 1], [2, 0]),
        (lambda x: np.sqrt(x)[[2, 0]], [1.0, 1, 0], [0, 2]),
        (lambda x: np.sqrt(x.ravel()[[0, 1, 3, 2, 0]]), [[1.0, 1], [0, 1]], [3, 1, 0]),
    ],
    ids=["by columns", "by rows", "by the elements of a matrix"],
)
def test_a_jacobians_warning_has_the_order_of_its_axes(local, function, x, element):
    x = np.array(x)
    with pytest.warns(NonFiniteGradientWarning) as one:
        assert np.argwhere(~np.isfinite(local.jacobian(function)(x))).tolist() == [element]
    with pytest.warns(NonFiniteGradientWarning) as many:
        local.function(vmap(gradwire.jacobian(function)))(np.stack([x + 1, x]))
    assert f"at element {element}\n" in str(one[0].message)
    assert f"at element {[1, *element]}\n" in str(many[0].message)
