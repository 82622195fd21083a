"""`gradwire.paddle.Ops` in Paddle's dynamic mode."""

import gc

import numpy as np
import pytest

import gradwire
from gradwire.paddle._node import _Node as Node
from tests.support.frameworks import paddle

A = np.array([[1.0, 3], [2, 1]])


@pytest.fixture
def ops(client):
    return gradwire.paddle.Ops(client)


@pytest.fixture
def x():
    return paddle.to_tensor(A, stop_gradient=False)


def inverse_gradient(g):
    return -np.linalg.inv(A).T @ g @ np.linalg.inv(A).T


def test_a_retained_graph_serves_one_loss_after_another(client, ops, x):
    q, r = ops.qr(x)
    factors, ones = [q.numpy(), r.numpy()], np.ones((2, 2))
    for loss, cotangents in (q.sum(), [ones, None]), (r.sum(), [None, ones]), (q.sum() + r.sum(), [ones, ones]):
        (dx,) = paddle.grad(loss, x, retain_graph=True)
        np.testing.assert_allclose(dx.numpy(), client.qr_grad(*factors, *cotangents))


def test_a_pass_that_failed_leaves_nothing_behind(client, ops, x):
    q, r = ops.qr(x)
    original = client._call
    client._call = lambda request: 1 / 0
    with pytest.raises(OSError, match="ZeroDivisionError"):
        q.sum().backward(retain_graph=True)
    client._call = original
    r.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), client.qr_grad(q.numpy(), r.numpy(), None, np.ones((2, 2))))


def test_jacobian(ops):
    flat = paddle.to_tensor(A.ravel(), stop_gradient=False)
    jacobian = paddle.autograd.jacobian(ops.inv(flat.reshape([2, 2])).reshape([4]), flat)[:]
    np.testing.assert_allclose(jacobian.numpy(), -np.kron(np.linalg.inv(A), np.linalg.inv(A).T), atol=1e-15)


def test_in_place_edits_do_not_reach_the_gradient(ops, x):
    y = x.clone()
    out, product = ops.inv(y), ops.prod(y)
    y.scale_(5)
    out.scale_(2)
    (out.sum() + product).backward()
    np.testing.assert_allclose(x.grad.numpy(), inverse_gradient(np.full((2, 2), 2)) + A.prod() / A)


def test_the_callers_hooks_apply(ops, x):
    out = ops.inv(x)
    out.register_hook(lambda g: 7 * g)
    (out.sum() + out[0, 0]).backward()
    np.testing.assert_allclose(x.grad.numpy(), inverse_gradient(7 * np.array([[2, 1], [1, 1]])))


@pytest.mark.parametrize(
    "higher",
    [
        lambda f, x: paddle.grad(paddle.grad(f(x).sum() + (x**3).sum(), x, create_graph=True)[0].sum(), x),
        lambda f, x: paddle.grad(paddle.grad(f(x).sum(), x, create_graph=True)[0].sum(), x, allow_unused=True),
        lambda f, x: paddle.incubate.autograd.Hessian(lambda x: f(x).sum().reshape([1]), x)[:],
        lambda f, x: paddle.incubate.autograd.jvp(f, x),
    ],
)
@pytest.mark.parametrize("name", ["inv", "logsumexp"])
def test_second_derivatives_and_forward_mode(ops, x, higher, name):
    def by_formula(x):
        """Paddle has no second derivative of its own for either."""
        if name == "logsumexp":
            return x.exp().sum().log()
        a, b, c, d = x.reshape([4])
        return paddle.stack([-d, b, c, -a]).reshape([2, 2]) * (-(b * c - a * d).log()).exp()

    np.testing.assert_allclose(higher(getattr(ops, name), x)[-1].numpy(), higher(by_formula, x)[-1].numpy(), atol=1e-14)


def test_an_ops_third_derivative_is_refused(ops, x):
    derivative = ops.inv(x)
    for _ in range(2):
        (derivative,) = paddle.grad(derivative.sum(), x, create_graph=True)
    with pytest.raises(OSError, match="first and second derivatives only"):
        paddle.grad(derivative.sum(), x)


def test_results_and_arguments_follow_paddle(client, ops, x):
    lu, pivots = paddle.linalg.lu(x)
    for ours, own in [
        *zip(ops.lu_unpack(lu, pivots), paddle.linalg.lu_unpack(lu, pivots), strict=True),
        (ops.qr(x, mode="r"), paddle.linalg.qr(x, mode="r")),
        (ops.solve(x, x[0]), paddle.linalg.solve(x, x[0])),
        (ops.solve(x, x[:1], left=False), paddle.linalg.solve(x, x[:1], left=False)),
        (ops.triangular_solve(x, x, True, True, True), paddle.linalg.triangular_solve(x, x, True, True, True)),
        (ops.cholesky(x @ x.T, upper=True), paddle.linalg.cholesky(x @ x.T, upper=True)),
        (ops.slogdet(x), paddle.linalg.slogdet(x)),
        (ops.sum(x, []), paddle.sum(x, [])),
        (ops.sum(x, 0, "float32", True), paddle.sum(x, 0, "float32", True)),
        (ops.sum(x > 1), paddle.sum(x > 1)),
        (ops.fill_diagonal(x.tile([4, 1]), 9, 1, True), x.tile([4, 1]).fill_diagonal_(9, 1, True)),
    ]:
        np.testing.assert_array_equal(ours.numpy(), own.numpy(), strict=True)
    with paddle.no_grad():
        assert ops.inv(x).stop_gradient
    assert not client.sent


def test_static_mode_is_refused(ops, x):
    paddle.enable_static()
    try:
        with pytest.raises(gradwire.UnsupportedError, match="dynamic mode only"):
            ops.inv(paddle.static.data("x", [2, 2]))
    finally:
        paddle.disable_static()


@pytest.mark.slow
def test_a_backward_pass_frees_what_was_saved_and_the_rest_goes_with_the_loss(ops, x):
    def kept():
        gc.collect()
        return [each._compute is not None for each in gc.get_objects() if type(each) is Node and each not in earlier]

    earlier = [each for each in gc.get_objects() if type(each) is Node]  # Paddle keeps the frames of its last error
    loss = ops.prod(ops.qr(ops.inv(x))[0])
    loss.backward(retain_graph=True)
    assert kept() == [True] * 3
    loss.backward()
    assert kept() == [False] * 3
    del loss
    ops.inv(x)
    assert kept() == []


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(client, ops, x, reentrant):
    paddle.distributed.fleet.utils.recompute(lambda x: ops.inv(x * 1), x, use_reentrant=reentrant).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), inverse_gradient(np.ones((2, 2))))
    assert len(client.sent) == 1


@pytest.mark.slow
def test_to_static_leaves_the_op_dynamic(client, ops, x):
    paddle.jit.to_static(lambda x: ops.inv(x * 1).sum())(x).backward()
    np.testing.assert_allclose(x.grad.numpy(), inverse_gradient(np.ones((2, 2))))
    assert len(client.sent) == 1


def test_a_fill_value_is_one_number(ops, x):
    with pytest.raises(gradwire.InvalidArgumentError, match=r"value has shape \(2,\); expected one number"):
        ops.fill_diagonal(x, x[0])
