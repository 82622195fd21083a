"""However a Gaussian likelihood is spelled, its gradient takes n³ flops, and its derivatives are true."""

import functools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire.scipy import linalg, stats
from gradwire_graph import reference
from gradwire_graph.guards import Guards
from gradwire_graph.programs import expanded_program
from gradwire_graph.subgraph import every_op
from gradwire_graph.transforms import Expansion
from gradwire_server.compiler import linear_algebra, simplify
from gradwire_server.compiler.lower import lower
from tests.support.local import LocalClient

RULES = simplify.joined(simplify.RULES, linear_algebra.RULES)
N = 20
RNG = np.random.default_rng(0)
POINTS, Y, SIDES = RNG.standard_normal((N, 2)), RNG.standard_normal(N), RNG.standard_normal((N, 3))
THETA, DIRECTION = np.array([0.3, -0.2, 0.4]), np.array([1.0, 2, -0.5])
cholesky = np.linalg.cholesky
whiten = functools.partial(linalg.solve_triangular, lower=True)


def kernel(theta):
    squares = np.sum((POINTS[:, None] - POINTS) ** 2, -1)
    return np.exp(theta[0] - squares * np.exp(theta[1])) + np.exp(theta[2]) * np.eye(N)


def pivots(factor):
    return np.diagonal(factor, axis1=-2, axis2=-1)


def logs(factor):
    return np.sum(np.log(pivots(factor)))


def by_cho_factor(k, y, lower):
    factor = linalg.cho_factor(k, lower=lower)
    return y @ linalg.cho_solve(factor, y) + 2 * logs(factor[0])


def by_two_solves(solve, factor, y):
    return np.sum(y * solve(factor.T, solve(factor, y))) + logs(factor)


def with_factor(loss, **options):
    return lambda k, y: loss(cholesky(k, **options), y)


def pair(k):
    return np.stack([k, k + np.eye(N)])


def squares(factor, y):
    return np.sum(whiten(factor, y) ** 2)


# Each is a function of a matrix and a vector.
SPELLINGS = {
    "cho_factor": functools.partial(by_cho_factor, lower=False),
    "cho_factor, lower": functools.partial(by_cho_factor, lower=True),
    "assume_a": lambda k, y: y @ linalg.solve(k, y, assume_a="pos") + logs(linalg.cholesky(k)),
    "logpdf": lambda k, y: np.sum(stats.multivariate_normal.logpdf(SIDES.T, y, k)),
    "one solve": with_factor(lambda c, y: -0.5 * whiten(c, y) @ whiten(c, y) - logs(c)),
    "upper, one solve": with_factor(lambda u, y: np.sum(linalg.solve_triangular(u, y, "T") ** 2) + logs(u), upper=True),
    "upper, np.triu": with_factor(lambda u, y: squares(np.triu(u).T, y) + logs(np.triu(u)), upper=True),
    "two general solves": with_factor(lambda c, y: by_two_solves(np.linalg.solve, c, y)),
    "two triangular solves": with_factor(lambda c, y: y @ linalg.solve_triangular(c.T, whiten(c, y)) + logs(c)),
    "norm": with_factor(lambda c, y: np.linalg.norm(np.linalg.solve(c, y)) ** 3 + np.linalg.slogdet(c)[1]),
    "prod": with_factor(lambda c, y: np.vdot(whiten(c, y), whiten(c, y)) + np.log(np.prod(np.diag(c)) ** 2)),
    "scaled": with_factor(lambda c, y: np.mean(np.log(2 * np.diag(c) ** 2) / y[0] + (whiten(c, y) / y[1]) ** 2 + y)),
    "Student": with_factor(lambda c, y: np.sum(np.log1p(np.sum(whiten(c, SIDES + y[:, None]) ** 2, 0))) + logs(c)),
    "Gram matrix": with_factor(lambda c, y: np.sum(np.sin(whiten(c, SIDES).T @ whiten(c, y))) + logs(c)),
    "einsum": with_factor(lambda c, y: np.einsum("ij,ij", whiten(c, SIDES), whiten(c, SIDES)) + logs(c)),
    "difference": with_factor(lambda c, y: np.sum((whiten(c, y) - whiten(c, Y**2)) ** 2) + logs(c)),
    "shared factor": with_factor(lambda c, y: np.sum(gradwire.vmap(lambda b: squares(c, b + y))(SIDES.T)) + logs(c)),
    "stack": lambda k, y: (np.sum(whiten(c := cholesky(pair(k)), y) ** 2, -1) + np.log(pivots(c)).sum(-1)) @ y[:2],
    "vmap": lambda k, y: np.sum(gradwire.vmap(lambda k: by_cho_factor(k, y, lower=False))(pair(k)) ** 2),
}

# These depend on the factor's being triangular, and each is one step from a spelling above.
NEAR_MISSES = {
    "weighted squares": with_factor(lambda c, y: np.sum(Y * whiten(c, y) ** 2)),
    "weighted logs": with_factor(lambda c, y: Y @ np.log(np.diag(c))),
    "shifted": with_factor(lambda c, y: np.sum((whiten(c, y) + 1) ** 2) + np.sum(np.log(np.diag(c) + 1))),
    "sum of pivots": with_factor(lambda c, y: np.sum(np.diag(c)) + np.prod(np.log(np.diag(c)) + 1)),
    "reciprocals": with_factor(lambda c, y: np.sum(1 / (whiten(c, y) ** 2 + 1)) + np.sum(whiten(c, y) ** 4)),
    "some rows": with_factor(lambda c, y: np.sum(whiten(c, y)[1:] ** 2) + np.sum(np.log(np.diag(c)[::2]))),
    "reversed": with_factor(lambda c, y: whiten(c, y) @ whiten(c, y)[::-1]),
    "other axis": with_factor(lambda c, y: np.sum(np.sin(np.sum(whiten(c, SIDES) ** 2, 1)))),
    "reshaped": with_factor(lambda c, y: np.sum(np.sin(np.sum(whiten(c, SIDES).reshape(30, 2) ** 2, 0)))),
    "transposed": with_factor(lambda c, y: np.sum(whiten(c, np.outer(y, Y)) * whiten(c, np.outer(y, Y)).T)),
    "outer product": with_factor(lambda c, y: np.sum(whiten(c, SIDES) @ whiten(c, SIDES).T)),
    "adjoint solve": with_factor(lambda c, y: np.sum(whiten(c, y, "T") ** 2)),
    "the empty triangle": with_factor(lambda c, y: np.sum(linalg.solve_triangular(c, y) ** 2) + squares(np.triu(c), y)),
    "two factors": lambda k, y: whiten(cholesky(k), y) @ whiten(cholesky(k + np.eye(N)), y),
    "two items": lambda k, y: np.sum((w := whiten(cholesky(pair(k)), y)) @ w.T) + np.sum(w * w[::-1]),
    "a draw too": with_factor(lambda c, y: squares(c, y) + logs(c) + np.sum(np.sin(c @ Y))),
}


def loss_of(spelling):
    return lambda theta: spelling(kernel(theta), Y + theta[0])


class Tracing(LocalClient):
    def _call(self, request):
        self.request = request
        return super()._call(request)


def rewritten(function, *arguments, guards=Guards.OFF):
    """A function as the server expands it, and its results."""
    (client := Tracing()).function(function)(*arguments)
    program = expanded_program(client.graphs[0], (), Expansion(RULES, guards=guards))
    return program, reference.evaluate(program, [client.request.arrays[name] for name in client.request.plan.specs])


def cubic_work(program, target):
    """The routines of a program that take about n³ flops."""
    steps = [step[0] for step in lower(program, target).steps]
    factorisations = [x for x in steps if x.op.name in ("cholesky_factor", "cholesky_inverse", "lu", "lu_inverse")]
    products = [x for x in steps if x.op.name in ("matmul", "substitute")]
    wide = [x for x in products if min(*x.inputs[1].shape[-2:], *x.shape[-2:]) >= N]
    return Counter(x.op.name for x in factorisations + wide)


def slopes(function, directions, step=1e-5):
    return np.array([(function(THETA + step * v) - function(THETA - step * v)) / (2 * step) for v in directions])


def check_gradient(loss):
    program, (gradient,) = rewritten(gradwire.grad(loss), THETA)
    value = LocalClient().function(loss, retrace=False)
    assert_allclose(gradient, slopes(value, np.eye(3)), rtol=1e-6, atol=1e-7)
    return program


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_gradient_takes_one_factor_and_one_inverse(loader, name):
    program = check_gradient(loss_of(SPELLINGS[name]))
    assert cubic_work(program, loader.target) == {"cholesky_factor": 1, "cholesky_inverse": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_use_of_a_factor_is_differentiated_through_it(loader, name):
    assert "cholesky_inverse" not in cubic_work(check_gradient(loss_of(NEAR_MISSES[name])), loader.target)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cho_factor", "prod", "Student", "Gram matrix", "stack"])
@pytest.mark.parametrize("guards", [Guards.OFF, Guards.ON])
def test_second_derivatives(name, guards):
    loss = loss_of(SPELLINGS[name])
    _, (hessian,) = rewritten(gradwire.hessian(loss), THETA, guards=guards)
    _, (by_reverse,) = rewritten(gradwire.grad(lambda x: gradwire.grad(loss)(x) @ DIRECTION), THETA, guards=guards)
    (right,) = slopes(LocalClient().grad(loss, retrace=False), [DIRECTION])
    assert_allclose([hessian @ DIRECTION, by_reverse], [right, right], rtol=1e-6)


def test_a_vector_that_is_also_returned_keeps_its_own_derivative(loader):
    def likelihood(theta):
        white = whiten(factor := cholesky(kernel(theta)), Y)
        return white @ white + logs(factor), (white, np.diag(factor))

    def outer(theta):
        gradient, (white, diagonal) = gradwire.grad(likelihood, has_aux=True)(theta)
        return gradient @ DIRECTION + (white + diagonal) @ Y

    check_gradient(outer)
    program, _ = rewritten(gradwire.grad(likelihood, has_aux=True), THETA)
    assert cubic_work(program, loader.target) == {"cholesky_factor": 1, "cholesky_inverse": 1}


def test_a_gradient_that_is_known_to_be_symmetric_is_not_transposed():
    program = check_gradient(loss_of(SPELLINGS["one solve"]))
    assert not any(x.op.name == "transpose" and x.shape == (N, N) for x, *_ in program.steps)


def test_a_likelihood_in_a_loop_bypasses_its_factor():
    def loss(theta):
        def turn(total, shift):
            return total + SPELLINGS["one solve"](kernel(theta + shift + total / 100), Y), None

        return gradwire.scan(turn, 0.0, np.array([0.0, 0.1]))[0]

    assert "cholesky_grad" not in {op.name for op in every_op(check_gradient(loss))}


@pytest.mark.parametrize("lower", [False, True])
def test_only_the_triangle_that_is_read_gets_a_gradient(lower):
    k, kept = kernel(THETA), np.tri(N, dtype=bool) if lower else np.tri(N, dtype=bool).T
    _, (gradient,) = rewritten(gradwire.grad(lambda k: by_cho_factor(k, Y, lower)), np.where(kept, k, np.nan))
    inverse = np.linalg.inv(k)
    symmetric = inverse - np.outer(inverse @ Y, inverse @ Y)
    assert_allclose(gradient, kept * symmetric * (2 - np.eye(N)), atol=1e-13)


@pytest.mark.parametrize(
    "triangle",
    [np.tril, lambda k: np.triu(k * (1 + 1j)).conj().T, lambda k: np.linalg.qr(k).R, lambda k: linalg.lu(k)[1].T],
    ids=["tril", "adjoint of triu", "qr", "lu"],
)
def test_a_general_solver_does_not_factorise_a_triangle(triangle):
    program = check_gradient(lambda theta: np.sum(np.sin(np.linalg.solve(triangle(kernel(theta)), Y))).real)
    assert "solve" not in {op.name for op in every_op(program)}


def test_a_matrix_that_is_not_definite_fails_or_gives_nan_for_its_own_item(target):
    def loss(k):
        return squares(cholesky(k), Y) + logs(cholesky(k))

    matrices = np.stack([k := kernel(THETA), -k])
    with pytest.raises(gradwire.NotDifferentiableError, match=r"matrix \[1\] is not positive definite"):
        target.client.grad(loss)(matrices)
    good, bad = target.client.grad(loss, invalid="nan")(matrices)
    inverse = np.linalg.inv(k)
    assert_allclose(good, inverse / 2 - np.outer(inverse @ Y, inverse @ Y), atol=1e-13)
    assert np.isnan(bad[np.tril_indices(N)]).all()
