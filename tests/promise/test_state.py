"""Python's state in a function that is traced once: it has no part in the result, or the user is told."""

import collections
import dataclasses
import functools
import itertools
import logging
import random
import sys
import types

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import gradwire
from gradwire._trace.bytecode.names import Use
from gradwire._trace.state import snapshot

X = np.array([1.0, 2, 3])
GLOBAL_RNG = np.random.default_rng(0)
TICKS = 0
pytestmark = pytest.mark.filterwarnings("error")

# Each makes a loss from a function of one number.
TRACED_ONCE = {
    "scan": lambda f: lambda w: gradwire.scan(lambda total, x: (total + f(x), None), 0.0, w)[0],
    "vmap": lambda f: lambda w: np.sum(gradwire.vmap(f)(w)),
    "cond": lambda f: lambda w: gradwire.cond(w[0] < 0, np.sin, f, w[1]),
    "grad in scan": lambda f: lambda w: np.sum(gradwire.scan(lambda _, x: (0, gradwire.grad(f)(x) * x), 0, w)[1]),
}
transforms = pytest.mark.parametrize("transform", TRACED_ONCE.values(), ids=TRACED_ONCE)


class Dropout:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, x):
        return x * self.mask()

    def mask(self):
        return self.rng.random() < 2  # two draws give the same mask


@dataclasses.dataclass(slots=True)
class Clock:
    t: int = 0

    def tick(self):
        self.t += 1
        return self.t


def noise():
    return GLOBAL_RNG.normal()


def tick():
    global TICKS
    TICKS += 1
    return TICKS


def noisy_batches(rng):
    while True:
        yield rng.normal()


def draws():
    rng, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    layers, normal, frozen = {"layers": [Dropout()]}, np.random.normal, scipy.stats.norm(0, 1)
    return {
        "Generator": lambda x: x * rng.normal(),
        "RandomState": lambda x: x * legacy.rand(),
        "a spawned generator": lambda x: x * rng.spawn(1)[0].normal(),
        "np.random": lambda x: x * (np.random.uniform() < 2),
        "a function of np.random": lambda x: x * normal(),
        "random": lambda x: x * (random.random() < 2),
        "Random": lambda x: x * own.gauss(),
        "rvs": lambda x: x * scipy.stats.bernoulli.rvs(1.0),
        "a frozen distribution": lambda x: x * frozen.rvs(),
        "a library's use of np.random": lambda x: x * scipy.sparse.random(1, 1, 1.0).sum(),
        "unseeded": lambda x: x * np.random.default_rng().normal(),
        "a helper's global": lambda x: x * noise(),
        "a default": lambda x, rng=rng: x * rng.normal(),
        "a partial": functools.partial(lambda rng, x: x * rng.normal(), rng),
        "an object": Dropout(),
        "a bound method": Dropout().__call__,
        "a nested object": lambda x: layers["layers"][0](x),
        "checkpoint": gradwire.checkpoint(Dropout()),
    }


def changes():
    count, state, queue, array, clock = 0, {"t": 0}, collections.deque(range(9)), np.zeros(2), Clock()
    rows, numbers, cycle = iter(X), itertools.count(), itertools.cycle(X)
    pairs, generator = enumerate(zip(X, X, strict=True)), (2 * x for x in X)
    hidden, seen = types.SimpleNamespace(h=1.0), set()

    def rebinds(x):
        nonlocal count
        count += 1
        return x * count

    def edits_a_dict(x):
        state["t"] += 1
        return x * state["t"]

    def edits_an_array(x):
        array[1] += 1
        return np.sum(x * array)

    def keeps_a_traced_value(x):
        hidden.h = hidden.h * x
        return hidden.h

    def fills_a_set(x):
        seen.add(len(seen))
        return x * len(seen)

    return {
        "`count`": rebinds,
        "`state`": edits_a_dict,
        "`array`": edits_an_array,
        "`hidden.h`": keeps_a_traced_value,
        "`seen`": fills_a_set,
        "`queue`": lambda x: x * queue.pop(),
        "`clock.t`": lambda x: x * clock.tick(),
        "`TICKS`": lambda x: x * tick(),
        "`rows`": lambda x: x * next(rows),
        "`numbers`": lambda x: x * next(numbers),
        "`cycle`": lambda x: x * next(cycle),
        "`pairs`": lambda x: x * next(pairs)[0],
        "`generator`": lambda x: x * next(generator),
    }


def harmless():
    memo, scratch, log = {}, np.zeros(3), logging.getLogger("a loss")
    seeded_once = functools.cache(lambda: np.random.RandomState(0).rand())

    class Layer:
        @functools.cached_property
        def weights(self):
            return np.arange(3.0)

    def reports(x):
        print(x, file=sys.stderr)
        log.debug("x is %s", x)
        return x * x

    def remembers(x):
        if 3 not in memo:
            memo[3] = np.arange(3.0)
        return np.sum(x * memo[3])

    def reseeds(x):
        np.random.seed(1)
        return x * np.random.normal()

    def keeps_its_own(x):
        terms = iter([x, 2 * x])
        return next(terms) + next(terms) + scratch[0]

    layer, distribution = Layer(), scipy.stats.norm(0, 2)
    return [
        reports,
        remembers,
        reseeds,
        keeps_its_own,
        lambda x: np.sum(x * np.random.default_rng(0).normal(size=3)),
        lambda x: x * seeded_once(),
        lambda x: np.sum(x * layer.weights),
        lambda x: x * distribution.pdf(1.0),
        lambda x: x * gradwire.random.normal(gradwire.random.key(0)),
    ]


@transforms
def test_a_draw_is_an_error_that_names_the_remedy(local, transform):
    for f in draws().values():
        with pytest.raises(gradwire.UntraceableError, match=r"use gradwire\.random.*\n.*test_state.py, line"):
            local.grad(transform(f))(X)


def test_a_generator_that_is_an_argument_is_found(local):
    mapped = gradwire.vmap(lambda x, rng: x * (rng.random() < 2), in_axes=(0, None))
    with pytest.raises(gradwire.UntraceableError, match="draws random numbers from `argument 1`"):
        local.function(mapped)(X, np.random.default_rng(0))


@transforms
def test_state_that_reaches_the_result_is_an_error_that_names_it(local, transform):
    for name, f in changes().items():
        with pytest.raises(gradwire.UntraceableError, match=f"(changes|advances) {name}"):
            local.grad(transform(f))(X)


def test_a_generator_function_that_draws_is_found(local):
    batches = noisy_batches(np.random.default_rng(0))
    with pytest.raises(gradwire.UntraceableError, match=r"gradwire\.random"):
        local.grad(TRACED_ONCE["scan"](lambda x: x * next(batches)))(X)


@pytest.mark.parametrize("name", ["scan", "vmap", "cond"])
def test_logs_caches_and_seeded_generators_are_harmless(local, name):
    for f in harmless():
        loss = TRACED_ONCE[name](f)
        assert_allclose(local.function(loss)(X), loss(X))


def test_a_loop_may_overwrite_what_it_then_reads(local):
    layer, scratch = types.SimpleNamespace(), np.zeros(3)

    def f(x):
        layer.input, scratch[:] = x, X
        return np.sum(layer.input * scratch)

    assert_allclose(local.grad(TRACED_ONCE["scan"](f))(X), [6, 6, 6])


def test_a_count_is_an_error_if_the_loss_reads_it_and_otherwise_a_warning(local):
    calls = []

    def counted(x):
        calls.append(1)
        return x

    with pytest.warns(RuntimeWarning, match="scan: the body changes `calls`") as warned:
        assert_allclose(local.grad(TRACED_ONCE["scan"](counted))(X), [1, 1, 1])
    assert warned[0].filename == __file__
    with pytest.raises(gradwire.UntraceableError, match="changes `calls`"):
        local.grad(lambda w: TRACED_ONCE["scan"](counted)(w) / len(calls))(X)


def test_an_assignment_in_a_branch_is_told(local):
    def choose(x, found):
        def positive():
            found["scale"] = 2.0
            return x

        def negative():
            found["scale"] = 3.0
            return -x

        return gradwire.cond(x > 0, positive, negative)

    def loss(x):
        found = {}
        return choose(x, found) * found["scale"]

    with pytest.raises(gradwire.UntraceableError, match="cond: a branch changes `found`"):
        local.grad(loss)(1.0)

    outside = types.SimpleNamespace()

    def marks():
        outside.was_negative = True
        return 0.0

    with pytest.warns(RuntimeWarning, match="changes `outside.was_negative`"):
        local.grad(lambda x: gradwire.cond(x > 0, lambda: x, marks))(1.0)


def test_a_new_key_in_a_dict_that_a_branch_also_reads_is_no_cache(local):
    options = {"scale": 2.0}

    def clip():
        options["clipped"] = True
        return options["scale"]

    with pytest.warns(RuntimeWarning, match="changes `options`"):
        local.grad(lambda x: gradwire.cond(x > 9, clip, lambda: x))(1.0)


def test_the_search_is_bounded_and_finds_near_state_first():
    chain = None
    for _ in range(10_000):
        chain = types.SimpleNamespace(rest=chain)
    many, huge, layer = [[i] for i in range(5000)], np.broadcast_to(1.0, (10**6, 10**6)), Dropout()
    found = snapshot.Snapshot([("f", lambda: (many, huge, layer(1)))], Use.READ)
    layer(1)
    assert [each.path for each in found.changes()] == ["layer.rng"]
    assert len(found.watches) < 2 * snapshot.MAX_OBJECTS
    assert len(snapshot.Snapshot([("f", lambda: chain.rest)], Use.READ).watches) < 2 * snapshot.MAX_OBJECTS
