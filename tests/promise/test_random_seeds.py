"""A new seed gives new draws. It compiles nothing, and with `retrace=False` it traces nothing."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire import random
from tests.support.clients import Recording

W = np.array([0.5, -1.0, 2.0])


def noisy(w, key, size=4):
    return np.sum(w * random.normal(key, (size, 3)))


@pytest.fixture
def client(address):
    with Recording(address) as client:
        yield client


def assert_follows_the_seed(step, loss, seeds):
    for seed in seeds:
        assert_allclose(step(W, seed), loss(W, seed), rtol=1e-13)


@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize("kind", [int, np.int32, np.array])
@pytest.mark.parametrize("make", [random.key, lambda step: random.fold_in(random.key(1), step)], ids=["key", "fold_in"])
def test_one_program_serves_every_seed(client, make, kind, retrace, monkeypatch):
    def loss(w, seed):
        return gradwire.scan(lambda total, x: (total + x * noisy(w, make(seed)), None), 0.0, w)[0]

    step = client.function(loss, retrace=retrace)
    assert_follows_the_seed(step, loss, [kind(0)])
    if not retrace:
        monkeypatch.delattr(gradwire._trace.recorder.trace.Trace, "active")  # any further trace fails
    assert_follows_the_seed(step, loss, map(kind, [1, 2, 3, 2**31 - 1]))
    assert len({plan.digest for plan in client.sent}) == 1


def test_a_seed_may_be_in_a_tree_and_equal_an_integer_that_steers(client):
    def loss(w, options):
        return noisy(w, random.key(options["seed"]), options["size"])

    step = client.value_and_grad(loss, retrace=False)
    options = [{"seed": seed, "size": size} for size in (3, 5) for seed in (3, 4, 5)]
    assert_follows_the_seed(lambda *args: step(*args)[0], loss, options)
    assert len({plan.digest for plan in client.sent}) == 2


@pytest.mark.slow
def test_a_body_that_is_run_twice_for_its_state_may_read_a_seed(client):
    def loss(w, seed):
        cache = {}

        def turn(total, x):
            cache["scale"] = cache.get("scale", 3.0)
            keys = [random.fold_in(random.key(seed), layer) for layer in range(70)]
            return total + x * cache["scale"] * random.uniform(keys[-1]), None

        return gradwire.scan(turn, 0.0, w)[0]

    assert_follows_the_seed(client.function(loss, retrace=False), loss, [100, 101])
    assert len({plan.digest for plan in client.sent}) == 1


def catches(seed):
    with contextlib.suppress(TypeError):
        return seed % 3
    return 0


@pytest.mark.parametrize(
    "other_use",
    [
        lambda seed: seed + 1,
        lambda seed: 2 if seed else 1,
        lambda seed: 2 if seed == 4 else 1,
        lambda seed: {4: 2}.get(seed, 1),
        lambda seed: len(range(seed)),
        lambda seed: len(f"{seed}") + len(str(seed)),
        lambda seed: seed.bit_length(),
        lambda seed: np.full(3, seed).sum(),
        lambda seed: seed if isinstance(seed, int) else 0,
        lambda seed: seed + 5 if type(seed) is int else 3,
        lambda seed: 2 if random.bernoulli(random.key(seed)) else 1,
        catches,
    ],
)
def test_an_integer_that_is_more_than_a_seed_is_traced_for_each_value(client, other_use):
    def loss(w, seed):
        return noisy(w, random.key(seed)) * other_use(seed)

    assert_follows_the_seed(client.function(loss, retrace=False), loss, [0, 4, 11, 0])


def test_a_known_seed_is_still_checked(client):
    def loss(w, seed):
        return noisy(w, random.fold_in(random.key(0), seed))

    step = client.function(loss, retrace=False)
    assert_follows_the_seed(step, loss, [5, np.int64(-1), np.int64(2**32 + 1)])
    for seed in -1, 2**32, True, 0.5, None:
        with pytest.raises(gradwire.InvalidArgumentError, match="fold_in: data is"):
            step(W, seed)
