"""Loops, branches and vmap. Each function must give the same on a server as it does on NumPy."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import checkpoint, cond, scan, vmap
from gradwire._functions.function import TracedFunction
from gradwire._trace.trees import flatten
from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.reading import read_call
from gradwire_server.compiler import compile_loss
from tests.support.wire import traced_call

RNG = np.random.default_rng(0)
W, XS = RNG.standard_normal((3, 3)) / 2, RNG.standard_normal((11, 3))


def cell(w):
    def turn(h, x):
        h = np.tanh(w @ h + x)
        return h, {"h": h, "norm": h @ h}

    return turn


def counting(w, xs):
    """Python numbers in the carry keep float32 float32."""

    def turn(carry, x):
        total, count, rate = carry
        return (total + rate * (x @ w) / (1 - 0.9 ** (count + 1)), count + 1, rate * 0.5), None

    return scan(turn, (0 * xs[0], 0, 1.0), xs)[0][0]


def inverse_or_not(w, x):
    return cond(x[0] > 0, lambda: np.linalg.inv(w * np.maximum(x[0], 0)), lambda: w * np.sqrt(-x[0]))


FUNCTIONS = {
    "scan": lambda w, xs: scan(cell(w), xs[0], xs),
    "reversed": lambda w, xs: scan(cell(w), xs[0], xs, reverse=True),
    "no rows": lambda w, xs: scan(cell(w), xs[0] @ w, xs[:0]),
    "no xs": lambda w, xs: scan(lambda h, _: (np.sin(h @ w), None), xs, length=4),
    "no carry": lambda w, xs: scan(lambda _, x: (None, x["a"] @ w * x["b"]), None, {"a": xs, "b": xs[::-1]}),
    "swapping": lambda w, xs: scan(lambda c, x: ((c[1], c[0] @ w + x), c[0]), (xs[0], xs[1]), xs),
    "a number to start": lambda w, xs: scan(lambda total, x: (total + x @ w @ x, total * x), 0.0, xs),
    "counting": counting,
    "nested": lambda w, xs: scan(lambda h, x: (scan(cell(w), h + x, xs[:3])[0], h), xs[0], xs),
    "checkpointed body": lambda w, xs: scan(checkpoint(cell(w)), xs[0], xs),
    "checkpointed loop": checkpoint(lambda w, xs: scan(cell(w), xs[0], xs, reverse=True)),
    "checkpoint": lambda w, xs: checkpoint(lambda x, n: np.sin(x @ w) ** n)(np.cos(xs @ w), 3),
    "cond in a scan": lambda w, xs: scan(lambda _, x: (None, inverse_or_not(w, x)), None, xs),
    "cond under vmap": lambda w, xs: vmap(inverse_or_not, (None, 0))(w, xs),
    "a number from cond": lambda w, xs: xs[0] * cond(xs.sum() > 0, lambda w: w.sum(), lambda w: w.max(), w),
    "scan under vmap": lambda w, xs: vmap(lambda h: scan(cell(w), h, xs))(w),
    "axes": lambda w, xs: vmap(lambda p, x: (np.outer(p["a"], x), p["b"]), ({"a": 1, "b": None}, 0), (-1, None))(
        {"a": xs.T, "b": w}, xs
    ),
    "keywords": lambda w, xs: vmap(lambda w, *, x: w @ x, None)(w, x=xs),
    "all pairs": lambda w, xs: vmap(lambda a: vmap(lambda b: np.exp(-(((a - b) @ w @ (a - b)) ** 2)))(xs))(xs),
    "only a size": lambda w, xs: vmap(lambda: w * w, axis_size=2)(),
}


def total(tree):
    return sum(np.sum(np.sin(leaf)) for leaf in flatten(tree)[0])


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients_match_numpy(target, function):
    (leaves, structure), (right, right_structure) = (
        flatten(target.client.function(function)(W, XS)),
        flatten(function(W, XS)),
    )
    assert structure == right_structure
    for got, expected in zip(leaves, right, strict=True):
        assert_allclose(got, expected, atol=1e-13, strict=True)

    dw, dxs = target.client.grad(lambda w, xs: total(function(w, xs)), (0, 1))(W, XS)
    u, v = np.cos(W), np.cos(XS)
    ahead, behind = (total(function(W + step * u, XS + step * v)) for step in (1e-7, -1e-7))
    assert np.sum(dw * u) + np.sum(dxs * v) == pytest.approx((ahead - behind) / 2e-7, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("name", ["counting", "a number to start"])
def test_python_numbers_leave_float32_as_it_is(client, name):
    arguments = W.astype("f"), XS.astype("f")
    got, right = (flatten(each(*arguments))[0] for each in (client.function(FUNCTIONS[name]), FUNCTIONS[name]))
    for ours, theirs in zip(got, right, strict=True):
        assert_allclose(ours, theirs, atol=1e-4, rtol=1e-5, strict=True)


def test_only_the_chosen_branch_of_a_large_cond_runs(target):
    a = np.eye(120)
    solve = target.client.function(lambda a, go: cond(go > 0, lambda: np.linalg.inv(a), lambda: a + 1), retrace=False)
    assert_allclose([solve(2 * a, 1.0), solve(0 * a, -1.0)], [a / 2, np.ones_like(a)])
    with pytest.raises(gradwire.NotDifferentiableError, match=r"singular[\s\S]*np\.linalg\.inv"):
        solve(0 * a, 1.0)


def test_an_error_in_a_loop_names_the_line_in_its_body(target):
    def turn(a, x):
        return np.linalg.inv(a * x), None

    with pytest.raises(gradwire.NotDifferentiableError, match=r"singular[\s\S]*inv\(a \* x\)"):
        target.client.function(lambda a, xs: scan(turn, a, xs))(W, np.array([1.0, 0, 2]))


def test_many_steps_of_descent_take_one_call(target):
    def train(w, xs):
        def update(w, _):
            value, g = gradwire.value_and_grad(lambda w: np.mean((xs @ w - xs) ** 2))(w)
            return w - 0.5 * g, value

        return scan(update, w, length=400)

    w, losses = target.client.function(train)(W, XS)
    assert_allclose(w, np.eye(3), atol=1e-9)
    assert losses[0] == pytest.approx(np.mean((XS @ W - XS) ** 2))


def test_a_body_is_sent_once_however_long_the_loop():
    def graph(length):
        return TracedFunction.of_loss(lambda w: scan(lambda h, _: (np.sin(h), None), w, length=length)[0])(None, 1.0)

    assert len(graph(10**6).plan.graph) <= len(graph(2).plan.graph) + 2


@pytest.mark.parametrize("around", ["body", "loop"])
def test_with_checkpoint_memory_grows_as_the_square_root(cpu_backend, around):
    def peak(length):
        def loop(h):
            turn = lambda h, _: (np.sin(h), None)  # noqa: E731
            return np.sum(scan(checkpoint(turn) if around == "body" else turn, h, length=length)[0])

        call = traced_call(checkpoint(loop) if around == "loop" else loop, np.zeros(10_000))
        function, wrt, _, _ = read_call(call, StepAllowance(1000)).form.source.check()
        return compile_loss(function, wrt, cpu_backend.target).peak_bytes

    assert peak(10_000) < 11 * peak(100) < 11 * 40 * 80_000


def leaking(w, xs):
    kept = []
    scan(lambda h, x: (kept.append(h) or h, None), xs[0], xs)
    return kept[0] + 1


@pytest.mark.parametrize(
    ("function", "message", "local"),
    [
        (
            lambda w, xs: scan(lambda h, x: (np.hstack([h, x]), None), xs[0], xs),
            r"carry has shape \(6,\); expected shape \(3,\)",
            True,
        ),
        (
            lambda w, xs: scan(lambda h, x: ({"b": x}, None), {"a": xs[0]}, xs),
            r"a dict with the keys \['b'\]; expected a dict",
            True,
        ),
        (lambda w, xs: scan(lambda h, x: h, xs[0], xs), r"expected a pair, \(carry", True),
        (lambda w, xs: scan(cell(w), xs[0], {"a": xs, "b": w}), r"11 for xs\['a'\], and 3 for xs\['b'\]", True),
        (lambda w, xs: scan(cell(w), xs[0]), "give length", True),
        (lambda w, xs: scan(cell(w), xs[0].astype("f"), xs), "dtype float64, but the first has float32", False),
        (lambda w, xs: vmap(np.add)(w, xs), "3 for argument 0, and 11 for argument 1", True),
        (lambda w, xs: vmap(np.add)(w, 1.0), r"argument 1 has shape \(\), so it has no axis 0", True),
        (lambda w, xs: vmap(np.add, (0,))(w, w), "in_axes is a tuple of 1; expected a tuple of 2", True),
        (lambda w, xs: vmap(np.sin, 0, None)(w), "differs from item to item", True),
        (lambda w, xs: cond(w > 0, np.sin, np.cos, w), r"pred has shape \(3, 3\)", True),
        (lambda w, xs: cond(w.sum() > 0, np.sin, np.sum, w), r"has shape \(\); expected \(3, 3\)", False),
        (lambda w, xs: cond(w.sum() > 0, lambda: (w, w), lambda: w), "is an array; expected a tuple of 2", False),
        (lambda w, xs: gradwire.jvp(np.sin, (w,), (xs,)), r"tangents\[0\] is float64\[11, 3\]", False),
        (lambda w, xs: gradwire.grad(np.sin)(w), "expected a real floating-point scalar", False),
        (leaking, r"outside the call, transform or thread[\s\S]*kept\[0\] \+ 1", False),
    ],
)
def test_misuse_is_an_error_at_the_users_line(client, function, message, local):
    for run in [client.function(function)] + [function] * local:
        with pytest.raises(gradwire.GradwireError, match=message) as raised:
            run(W, XS)
        assert re.search(rf"at {re.escape(__file__)}, line \d+: .*(scan|vmap|cond|jvp|grad|kept)", str(raised.value))


def test_a_counter_has_pythons_arithmetic(client):
    def decay(x):
        return gradwire.scan(lambda t, _: (t + 1, (2**-t + (t + 1) ** -1 + t**2) * x), 0, length=3)[1]

    np.testing.assert_allclose(client.function(decay)(np.float32(1)), decay(np.float32(1)), rtol=1e-6, strict=True)


def test_a_carry_that_becomes_a_tuple_is_named(client):
    with pytest.raises(gradwire.InvalidArgumentError, match=r"the next carry is a tuple of 2; expected shape \(2,\)"):
        client.function(lambda x: gradwire.scan(lambda c, _: ((c, c), None), x, length=2))(np.ones(2))


@pytest.mark.parametrize("rows", [257, 700])
def test_a_loop_whose_turns_each_take_several_tiles(target, rows):
    def train(w, batches):
        def update(w, x):
            hidden = np.tanh(x @ w) * np.arange(rows)[:, None]
            return w - 1e-6 * x.T @ hidden, hidden.sum(axis=1)

        return scan(update, w, batches)

    w, batches = RNG.standard_normal((20, 100)) / 5, RNG.standard_normal((3, rows, 20))
    for got, right in zip(target.client.function(train)(w, batches), train(w, batches), strict=True):
        assert_allclose(got, right, rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int16"])
def test_stacked_columns(target, dtype):
    def stacks(x, y):
        columns = [x * power + y[::-1] for power in range(16)]
        triple = np.stack([x, 2 * y, x], axis=1)
        wide = [np.stack(columns[:width], axis=-1) for width in (2, 5, 8, 16)]
        return (
            *wide,
            triple[1:, 1] * triple[:-1, 2],
            np.stack([x.real > 0, y.real > 0]),
            np.stack(columns[:4]).sum(axis=0),
        )

    x, y = RNG.integers(-9, 9, (2, 45)).astype(dtype) * (1 + 2j if dtype == "complex64" else 1)
    for got, right in zip(target.client.function(stacks)(x, y), stacks(x, y), strict=True):
        np.testing.assert_array_equal(got, right, strict=True)


def test_a_long_sum_of_stacked_columns_keeps_its_digits(target):
    a, b = np.resize(np.float32([1e8, -1e8]), 5000), np.ones(5000, np.float32)
    assert target.client.function(lambda a, b: np.stack([a, b]).sum())(a, b) == 5000
