"""`gradwire.torch.Ops` under each of PyTorch's ways to differentiate."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import gradwire
import gradwire.torch
from tests.support.frameworks import FRAMEWORKS
from tests.support.servers import unused_address

TORCH = FRAMEWORKS["torch"]
OPS = [
    ("inv", {}),
    ("qr", {}),
    ("det", {}),
    ("lu_unpack", {}),
    ("fill_diagonal", {"offset": 1}),
    ("sum", {"axis": 0}),
    ("mean", {"axis": -1, "keepdims": True}),
    ("prod", {"axis": (0, 1)}),
    ("frobenius_norm", {}),
]
REAL_OPS = [("amax", {"axis": 1}), ("min", {}), ("logsumexp", {"axis": 0}), ("nanmean", {"axis": 1})]
each_op = pytest.mark.parametrize(("name", "options"), OPS + REAL_OPS, ids=str)


@pytest.fixture
def ops(client):
    return gradwire.torch.Ops(client)


def matrices(*batch, dtype=torch.float64):
    noise = torch.randn(*batch, 3, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return noise + 4 * torch.eye(3, dtype=dtype)


def ours_and_own(ops, name, options):
    """Each gives one flat tensor."""

    def flat(function, x):
        result = function(x, **options)
        return torch.cat([out.flatten() for out in (result if isinstance(result, tuple) else [result])])

    functions = functools.partial(TORCH.forward, ops, name), functools.partial(TORCH.own, name)
    return [functools.partial(flat, function) for function in functions]


def loss_of(function):
    return lambda x: function(x).sin().sum().real


@each_op
def test_gradcheck(ops, name, options):
    for dtype in [torch.float64] + [torch.complex128] * ((name, options) in OPS):
        x = matrices(dtype=dtype).requires_grad_()
        assert torch.autograd.gradcheck(ours_and_own(ops, name, options)[0], x, check_batched_grad=True)


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.slow)], ids=str)
def test_gradgradcheck_and_forward_mode(ops, name, options, dtype):
    ours = ours_and_own(ops, name, options)[0]
    x = matrices(dtype=dtype if (name, options) in OPS else torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(ours, x, check_forward_ad=True, check_backward_ad=False, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, x, check_fwd_over_rev=True, fast_mode=True)


TRANSFORMS = {
    "grad": lambda f: func.grad(loss_of(f))(matrices()),
    "jacrev": lambda f: func.jacrev(f)(matrices()),
    "vmap of grad": lambda f: func.vmap(func.grad(loss_of(f)))(matrices(5)),
    "grad of vmap": lambda f: func.grad(loss_of(func.vmap(f, in_dims=1)))(matrices(5).movedim(0, 1)),
    "nested": lambda f: func.vmap(func.vmap(func.jacrev(f)), in_dims=-1)(matrices(2, 4).movedim(0, -1)),
    "backward of vmap": lambda f: torch.autograd.grad(loss_of(func.vmap(f))(x := matrices(5).requires_grad_()), x),
    "vectorised jacobian": lambda f: functional.jacobian(f, matrices(), vectorize=True),
}


@each_op
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_is_right_and_takes_one_call(client, ops, name, options, transform):
    ours, own = map(TRANSFORMS[transform], ours_and_own(ops, name, options))
    assert_close(ours, own)
    assert len(client.sent) == 1


@pytest.mark.filterwarnings("ignore:gradwire. no server")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_fallback_works_under_transforms(transform):
    with gradwire.Client(unused_address(), connect_timeout=0.05) as client:
        assert_close(*map(TRANSFORMS[transform], ours_and_own(gradwire.torch.Ops(client, "local"), "qr", {})))


def dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(matrices(), matrices()))).tangent


def penalty(f):
    x = matrices().requires_grad_()
    (dx,) = torch.autograd.grad(f(x).sum() + x.pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)


@each_op
@pytest.mark.parametrize(
    "higher",
    [
        lambda f: functional.hessian(loss_of(f), matrices()),
        lambda f: functional.hessian(loss_of(f), matrices(), vectorize=True),
        lambda f: functional.hvp(loss_of(f), matrices(), matrices()),
        lambda f: functional.jvp(f, matrices(), matrices()),
        lambda f: func.hessian(loss_of(f))(matrices()),
        lambda f: func.jacrev(func.jacrev(f))(matrices()),
        lambda f: func.jacfwd(f)(matrices()),
        dual,
        penalty,
    ],
)
@pytest.mark.slow
def test_second_derivatives_and_forward_mode(ops, name, options, higher):
    ours, own = ours_and_own(ops, name, options)
    assert_close(higher(ours), higher(own))


@each_op
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_forward_mode_can_be_differentiated(ops, name, options, outer):
    """Against reverse mode, since PyTorch's own answer for det is wrong."""
    ours, own = ours_and_own(ops, name, options)
    assert_close(outer(func.jacfwd(ours))(matrices()), func.jacrev(func.jacrev(own))(matrices()))


def test_a_graph_can_be_retained_and_is_otherwise_freed(ops):
    x = matrices().requires_grad_()
    out, g = ops.inv(x), torch.ones(3, 3, dtype=torch.float64)
    out.backward(g, retain_graph=True)
    once = x.grad.clone()
    out.backward(g)
    assert_close(x.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        out.backward(g)


@pytest.mark.parametrize(
    "edit",
    [
        lambda ops, x: (out := ops.inv(x), out.mul_(2)),
        lambda ops, x: (out := ops.qr(x), out.R.detach().zero_())[0][:1],
        lambda ops, x: (ops.qr(x, "r").R, x.add_(1)),
        lambda ops, x: (ops.prod(x), x.add_(1)),
        lambda ops, x: (ops.amax(x), x[0].zero_()),
    ],
)
def test_an_in_place_edit_of_a_saved_tensor_raises(client, ops, edit):
    out = edit(ops, matrices().requires_grad_().clone())[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    assert not client.sent


@pytest.mark.parametrize("fallback", [None, "local"])
def test_what_is_not_saved_may_be_edited(client, fallback):
    def gradient(ops):
        x = matrices().requires_grad_()
        y = x.clone()
        inverse, total = ops.inv(y), ops.sum(y, 0)
        y.zero_()
        return torch.autograd.grad(inverse.sum() + total.mul_(3).sum(), x)

    class Own:
        inv, sum = torch.linalg.inv, torch.sum

    assert_close(gradient(gradwire.torch.Ops(client, fallback)), gradient(Own))


@pytest.mark.parametrize(("name", "options"), OPS, ids=str)
@pytest.mark.parametrize(
    "view",
    [torch.conj, lambda x: x.mH, lambda x: x.conj().imag, lambda x: x.repeat(2, 2)[::2, ::2], lambda x: x.real.sgn()],
)
def test_views_as_inputs_and_cotangents(ops, name, options, view):
    def gradient(function):
        x = matrices(dtype=torch.complex128).requires_grad_()
        out = function(view(x) if name not in ("inv", "qr", "det") else view(x) + 9 * torch.eye(3))
        g = torch.randn(out.shape, dtype=torch.complex128, generator=torch.Generator().manual_seed(1)).conj()
        return torch.autograd.grad(out, x, g if out.is_complex() else g.imag)

    assert_close(*map(gradient, ours_and_own(ops, name, options)))


def test_a_cotangent_of_zeros_without_memory(ops):
    x = matrices().requires_grad_()
    ops.inv(x).sgn().sum().backward()
    assert_close(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), [("qr", {}), ("prod", {"axis": 0}), ("sum", {"axis": 0})], ids=str)
def test_autocast(ops, name, options, dtype):
    def gradient(function):
        x = matrices(dtype=dtype).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            out = function(x if name != "qr" else (x @ x).float())
        return out, torch.autograd.grad(out.sum(), x)

    assert_close(*map(gradient, ours_and_own(ops, name, options)))


def test_results_and_arguments_follow_pytorch(client, ops):
    x = matrices().requires_grad_()
    lu, pivots = torch.linalg.lu_factor(x.flip(0))
    for ours, own in [
        (ops.qr(x), torch.linalg.qr(x)),
        (ops.qr(A=x, mode="r"), torch.linalg.qr(x, "r")),
        (ops.lu_unpack(lu, pivots), torch.lu_unpack(lu, pivots)),
        (ops.lu_unpack(lu, pivots, unpack_data=False), torch.lu_unpack(lu, pivots, unpack_data=False)),
        (ops.max(x, 1, keepdim=True), torch.max(x, 1, keepdim=True)),
        (ops.sum(x, dim=[]), x.sum([])),
        (ops.amin(x[0, 0], -1), x[0, 0].amin(-1)),
        (ops.sum(x > 0), (x > 0).sum()),
        (ops.fill_diagonal(x.repeat(3, 1), 5, True), x.repeat(3, 1).fill_diagonal_(5, True)),
    ]:
        assert type(ours) is type(own)
        assert_close(ours, own, rtol=0, atol=0)
    assert not ops.lu_unpack(lu, pivots).P.requires_grad

    ties = torch.ones(2, requires_grad=True)
    ops.max(ties, dim=0).values.backward()
    assert (ties.grad.tolist(), client.sent) == ([1, 0], [])


def test_nothing_is_sent_for_an_op_that_the_loss_does_not_use(client, ops):
    x = matrices().requires_grad_()
    ops.inv(x)
    (x.sum() + ops.inv(matrices()).sum()).backward()
    assert not client.sent


class Gradients(Dataset):
    def __init__(self, ops):
        self.ops = ops

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return func.grad(lambda x: self.ops.inv(x).sum())(matrices(4)[index])


def test_dataloader_workers(ops):
    right = torch.stack([Gradients(ops)[index] for index in range(4)])  # so the parent is connected when it forks
    assert_close(torch.cat(list(DataLoader(Gradients(ops), num_workers=2, timeout=60))), right)
    assert_close(right, func.grad(lambda x: torch.linalg.inv(x).sum())(matrices(4)))


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.slow
def test_compile(client, ops, offloaded):
    def loss(x, inv, qr, logsumexp):
        return logsumexp(qr(inv(x.sin() + x)).Q * 2, 0).cos().sum()

    own = torch.linalg.inv, torch.linalg.qr, torch.logsumexp
    torch.compiler.reset()
    compiled, x = torch.compile(loss, backend="aot_eager"), matrices().requires_grad_()
    right = torch.autograd.grad(compiled(x, *own), x)
    for _ in range(2):
        with gradwire.torch.offload(client, ops=["inv", "qr", "logsumexp"] * offloaded):
            value = compiled(x, *(own if offloaded else (ops.inv, ops.qr, ops.logsumexp)))
        assert_close(torch.autograd.grad(value, x), right)
    assert [plan.op for plan in client.sent] == ["reduce_grad", "qr_grad", "inverse_grad"] * 2
