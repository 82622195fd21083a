"""Draws under the transforms, what they cost a server, and the errors of `gradwire.random`."""

import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire import random
from gradwire_graph import reference
from gradwire_graph.ops.discrete import Bitcast
from gradwire_graph.ops.randomness import Threefry
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import Repeat
from gradwire_server.compiler.kernel import Form
from tests.support.clients import Recording
from tests.support.graphs import traced

KEY = random.key(7)


@pytest.fixture
def executables(target, monkeypatch):
    """Every one that the back end loads."""
    found, load = [], target.backend.load
    monkeypatch.setattr(target.backend, "load", lambda each: (found.append(each), load(each))[1])
    return found


def assert_same_leaves(found, expected):
    for got, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert got.dtype == right.dtype
        assert_allclose(got, right, rtol=1e-12)


def walk(scale, key, shape=(), turns=100):
    def turn(state, _):
        key, subkey = random.split(state["key"])
        return {"key": key, "x": state["x"] + scale * random.normal(subkey, shape)}, None

    return gradwire.scan(turn, {"key": key, "x": np.zeros(shape)}, length=turns)[0]["x"]


def test_a_random_walk_has_a_new_draw_on_every_turn(target):
    variance, slope = target.client.value_and_grad(lambda scale: np.var(walk(scale, KEY, (2000,))))(1.0)
    assert variance == pytest.approx(100, rel=0.1)
    assert_allclose([variance, slope / 2], np.var(walk(1.0, KEY, (2000,))), rtol=1e-12)


def test_the_transforms_give_the_draws_that_numpy_does(target):
    def each(key):
        return random.uniform(key, (2,)), random.randint(key, (), 0, 9), random.permutation(key, 4), random.split(key)

    def either(key):
        return gradwire.cond(random.bernoulli(key), random.normal, random.exponential, key)

    def run(key, logits):
        keys = random.split(key, 20)
        return [
            gradwire.vmap(each)(keys),
            gradwire.vmap(gradwire.vmap(random.bits))(random.split(key, (2, 3))),
            gradwire.vmap(either)(keys),
            gradwire.vmap(random.categorical, (None, 0))(key, logits),
            gradwire.vmap(lambda seed: random.fold_in(random.key(seed), seed))(np.arange(20)),
            gradwire.scan(lambda total, key: (total + either(key), each(key)), 0.0, keys, reverse=True),
        ]

    logits = np.linspace(-1, 1, 60).reshape(20, 3) ** 3
    assert_same_leaves(target.client.function(run)(target.client.hold(KEY), logits), run(KEY, logits))


@pytest.mark.slow
def test_derivatives_pass_through_draws_and_their_bounds(target):
    def loss(theta, key):
        first, second, third = random.split(key, 3)
        x = theta[0] + theta[1] * random.normal(first, (30,))
        y = random.uniform(second, (30,), minval=theta[0], maxval=3 * theta[1])
        return np.sum(np.sin(x) * random.permutation(third, y) * random.bernoulli(third, theta[1], (30,)))

    def derivatives(theta):
        return [
            gradwire.grad(loss)(theta, KEY),
            gradwire.grad(gradwire.checkpoint(loss))(theta, KEY),
            gradwire.vmap(lambda unit: gradwire.jvp(lambda at: loss(at, KEY), (theta,), (unit,))[1])(np.eye(2)),
        ]

    theta = np.array([0.3, 0.7])
    right = [(loss(theta + step, KEY) - loss(theta - step, KEY)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert_allclose(target.client.function(derivatives)(theta), [right] * 3, rtol=1e-7)


def test_draws_are_neither_sent_nor_stored(target, executables):
    def loss(w):
        noise = random.normal(random.key(0), (1000, 30, 20)) * random.bernoulli(random.key(1), 0.9, (1000, 30, 20))
        return np.mean(np.tanh(w + noise) ** 2)

    step = target.client.value_and_grad(loss)
    assert_allclose(step(0.5)[0], loss(0.5), rtol=1e-12)
    (executable,) = executables
    assert sum(spec.nbytes for spec in executable.inputs) < 100
    assert executable.arena_bytes + executable.scratch_bytes < 1000 * 30 * 20 // 4


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_small_loop_that_draws_is_one_kernel(target, executables, shape):
    def by_rows(key):
        keys = random.split(key, 20)
        return gradwire.scan(lambda x, key: (0.5 * x + random.normal(key, shape), None), np.zeros(shape), keys)[0]

    def both(key):
        return walk(0.5, key, shape, 20), by_rows(key)

    assert_same_leaves(target.client.function(both)(KEY), both(KEY))
    launches = list(executables[0].launches())
    assert not any(isinstance(launch, Repeat) for launch in launches)
    assert sum(launch.kernel.form is Form.TURNS for launch in launches) == 2


def test_positions_past_32_bits_reach_the_high_word_of_the_counter(address):
    """The array is never made, since only one of its elements is used."""
    with Recording(address) as client:
        found = client.function(lambda key: random.bits(key, (2**17, 2**16))[2**16 + 3, 5])(KEY)
    assert found == Threefry().evaluate(*np.array([*KEY, 1, 3 * 2**16 + 5], np.uint32))


def test_a_draw_is_a_new_array_and_a_single_one_a_scalar(client):
    def edited(x):
        noise, shuffled = random.normal(KEY, 3), random.permutation(KEY, x)
        noise *= 2
        shuffled += 1
        return noise, shuffled, x, random.uniform(KEY)

    for run in edited, client.function(edited):
        noise, shuffled, x, single = run(np.ones(1))
        assert_allclose(noise, 2 * random.normal(KEY, 3), rtol=1e-14)
        assert (shuffled, x, type(single)) == (2, 1, np.float64)


@pytest.mark.slow
def test_draws_need_neither_scipy_nor_jax():
    """Nor does one whose value Python asks for in a trace."""
    program = """
import sys
sys.modules.update(scipy=None, jax=None)
import gradwire
from gradwire._functions.function import TracedFunction

def draw():
    return float(gradwire.random.normal(gradwire.random.key(7)))

TracedFunction("evaluate", lambda x: print(draw()) or x, retrace=True)(None, 1.0)
print(draw())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert [*map(float, printed.split())] == [random.normal(KEY)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.normal(0), r"normal: key is int64\[\]; expected uint32\[2\], as gradwire.random.key\(seed\)"),
        (lambda: random.normal(np.random.default_rng(0)), "key is a Generator"),
        (lambda: random.normal(random.split(KEY)), r"shape \(2, 2\), so it is an array of keys; pick one, or use"),
        (lambda: random.normal(jax.random.key(0)), r"pass jax.random.key_data\(key\)"),
        (lambda: random.key(1.0), "seed is 1.0; expected an integer"),
        (lambda: random.key(None), "seed is None; expected an integer"),
        (lambda: random.key(2**64), "expected an integer from -9223372036854775808 to 18446744073709551615"),
        (lambda: random.key(KEY), r"seed has shape \(2,\); expected one integer"),
        (lambda: random.fold_in(KEY, -1), "data is -1; expected an integer from 0 to 4294967295"),
        (lambda: random.split(KEY, 2.0), "num is 2.0; expected integers"),
        (lambda: random.uniform(KEY, (2, -1)), r"shape is \(2, -1\); expected integers that are not negative"),
        (lambda: random.uniform(KEY, (2,), 0.0, 5.0), "dtype is 0.0; expected one of float16"),
        (lambda: random.uniform(KEY, (), maxval=np.ones(2)), r"maxval has shape \(2,\), which does not broadcast"),
        (lambda: random.uniform(KEY, minval=1j), "minval is 1j; expected real numbers"),
        (lambda: random.bits(KEY, (), int), "dtype is 'int64'; expected one of uint8"),
        (lambda: random.randint(KEY, (), 0, 2**70), "maxval is 1180591620717411303424; expected real numbers"),
        (lambda: random.bernoulli(KEY, 1), "p has dtype int64; expected floats"),
        (lambda: random.bernoulli(KEY, mode="best"), "mode is 'best'"),
        (lambda: random.categorical(KEY, np.ones(3), 1), "axis is 1; expected an integer from -1 to 0"),
        (lambda: random.categorical(KEY, np.ones((2, 3)), shape=(5,)), "does not broadcast"),
        (lambda: random.categorical(KEY, np.ones(3), shape=(4,), replace=False), "at most 3 draws"),
        (lambda: random.permutation(KEY, 2.5), "x is 2.5; expected integers"),
    ],
)
def test_a_bad_argument_is_an_error_at_its_line(client, call, message):
    for run in call, client.function(call):
        with pytest.raises(gradwire.InvalidArgumentError, match=message) as error:
            run()
        assert f"test_random.py, line {call.__code__.co_firstlineno}" in str(error.value)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.int64])
def test_a_bit_cast_goes_both_ways(cpu_backend, dtype):
    x = np.array([0, 1, -2.5, 1e-6, 300], np.float64).astype(dtype)
    words = x.view(f"u{x.itemsize}")
    function = traced(lambda x, words: [Bitcast(words.dtype)(x + x - x), Bitcast(x.dtype)(words)], [x, words])
    program = cpu_backend.load(compile_function(function, cpu_backend.target))
    compiled = program.run([x.tobytes(), words.tobytes()], lambda: None)
    assert [*map(bytes, compiled)] == [x.tobytes()] * 2
    assert_array_equal(reference.evaluate(function, [x, words])[0], words, strict=True)


@pytest.mark.parametrize(("source", "dtype"), [("f4", "u8"), ("u1", "?"), ("c8", "u8"), ("f4", "f4")])
def test_a_bit_cast_checks_its_dtypes(source, dtype):
    with pytest.raises(gradwire.InvalidArgumentError, match="has dtype"):
        traced(Bitcast(np.dtype(dtype)), [np.zeros(2, source)])
