"""Random losses that use Python's state, type tests, handlers, lists and labels agree with NumPy, or the user is told.

A loss is a sum of terms, each of which runs in some setting, such as the body of a loop. Terms have state, so each run
builds its loss afresh from the seed.
"""

import contextlib
import dataclasses
import itertools
import numbers
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gradwire
from tests.support.local import LocalClient

SIZE = 3

# Each maker takes a generator, and gives a function of a vector and the data. A setting may run that many times.
ALWAYS_RIGHT, WITH_STATE, WITH_HANDLER, RIGHT_OR_TOLD = [], [], [], []


def one_of(makers):
    return lambda maker: makers.append(maker) or maker


@dataclasses.dataclass
class Data:
    weights: np.ndarray
    labels: np.ndarray
    matrix: scipy.sparse.csr_array
    series: pd.Series


@one_of(WITH_STATE)
def draws(rng):
    seed = int(rng.integers(100))
    source = [np.random.default_rng, np.random.RandomState, random.Random][rng.integers(3)](seed)
    return lambda x, data: np.sum(x**2) * source.uniform(1, 2)


@one_of(WITH_STATE)
def takes_the_next_batch(rng):
    rows = rng.normal(size=(100, SIZE))
    batches = [iter(list(rows)), (row for row in rows), itertools.cycle(rows)][rng.integers(3)]
    return lambda x, data: np.sum((x - next(batches)) ** 2)


@one_of(WITH_STATE)
def counts_in_a_closure(rng):
    count = 0

    def term(x, data):
        nonlocal count
        count += 1
        return np.sum(np.sin(x)) / count

    return term


@one_of(WITH_STATE)
def anneals_in_an_object(rng):
    class Annealed:
        def __init__(self):
            self.settings = {"rate": [1.0]}

        def __call__(self, x, data):
            self.settings["rate"][0] *= 0.5
            return self.settings["rate"][0] * np.sum(x**3)

    return Annealed()


@one_of(WITH_STATE)
def pops_a_queue(rng):
    queue = rng.normal(size=100).tolist()
    return lambda x, data: queue.pop() * np.sum(np.tanh(x))


@one_of(ALWAYS_RIGHT)
def seeds_its_own_generator(rng):
    seed = int(rng.integers(100))
    return lambda x, data: x @ np.random.default_rng(seed).normal(size=SIZE)


@one_of(ALWAYS_RIGHT)
def draws_by_key(rng):
    seed = int(rng.integers(100))
    return lambda x, data: np.sum(np.cos(x + gradwire.random.normal(gradwire.random.key(seed), (SIZE,))))


@one_of(ALWAYS_RIGHT)
def looks_at_types(rng):
    test = [
        lambda x, data: isinstance(x, np.ndarray),
        lambda x, data: isinstance(data.weights, np.ndarray),
        lambda x, data: isinstance(x, list | tuple | float),
        lambda x, data: isinstance(x.sum(), float),
        lambda x, data: isinstance(x[0], numbers.Real),
        lambda x, data: isinstance(x[0], np.ndarray),
        lambda x, data: isinstance(data.labels[0], np.integer),
        lambda x, data: np.isscalar(x[0]),
        lambda x, data: np.isscalar(x),
        lambda x, data: scipy.sparse.issparse(data.matrix),
    ][rng.integers(10)]
    return lambda x, data: np.sum(x * data.weights) if test(x, data) else np.sum(x**2)


@one_of(WITH_HANDLER)
def catches_a_failed_factorisation(rng):
    corner = rng.choice([-9.0, 9.0])

    def term(x, data):
        try:
            np.linalg.cholesky(np.diag(x**2 + 1) + np.diag([0, 0, corner]))
        except np.linalg.LinAlgError:
            return 100 * x[0]
        return -(x[1] ** 2)

    return term


@one_of(WITH_HANDLER)
def suppresses_a_bad_index(rng):
    shift = int(rng.choice([0, 7]))

    def term(x, data):
        total = np.sum(x**2)
        with contextlib.suppress(IndexError):
            total = total + np.sum(x[data.labels + shift])
        return total

    return term


@one_of(WITH_HANDLER)
def catches_an_overflow(rng):
    scale = rng.choice([1.0, 5000.0])

    def term(x, data):
        try:
            with np.errstate(over="raise"):
                return np.sum(np.tanh(np.exp(scale * (x**2 + 1))))
        except FloatingPointError:
            return np.sum(x)

    return term


@one_of(ALWAYS_RIGHT)
def joins_lists(rng):
    def term(x, data):
        for layer in [x, data.weights] + [x * 2] * 2:
            x = np.tanh(x + layer)
        return np.sum(x)

    return term


@one_of(RIGHT_OR_TOLD)
def keys_a_cache_by_text(rng):
    text = [str, repr, "{}".format][rng.integers(3)]

    def term(x, data):
        effects = {}
        return sum(effects.setdefault(text(label), x[len(effects)]) ** 2 for label in data.labels)

    return term


@one_of(RIGHT_OR_TOLD)
def uses_labels(rng):
    use = [
        lambda x, series: (series * x).sum(),
        lambda x, series: (series * x).var(),
        lambda x, series: (series * x - series[::-1]).abs().sum(),
        lambda x, series: series["b"] * x[0],
    ][rng.integers(4)]
    return lambda x, data: use(x, data.series)


@one_of(ALWAYS_RIGHT)
def multiplies_by_sparse(rng):
    return lambda x, data: np.sum(np.sin(data.matrix @ x))


def directly(term):
    return term


def in_a_python_loop(term):
    return lambda x, data: sum(term(x * scale, data) for scale in (1, 0.5))


def in_a_scan(term):
    return lambda x, data: gradwire.scan(lambda sum, k: (sum + term(x * k, data), None), 0.0, np.array([1, 0.5, 2]))[0]


def in_a_vmap(term):
    return lambda x, data: np.sum(gradwire.vmap(lambda k: term(x * k, data))(np.array([1, 0.5])))


def in_a_cond(term):
    return lambda x, data: gradwire.cond(x[0] > 0, lambda: term(x, data), lambda: term(2 * x, data))


RUN_BY_PYTHON = [directly, in_a_python_loop]
SETTINGS = [*RUN_BY_PYTHON, in_a_scan, in_a_vmap, in_a_cond]


def built(seed):
    """The loss, and whether it must be computed and not refused."""
    rng = np.random.default_rng(seed)
    makers = ALWAYS_RIGHT + WITH_STATE + WITH_HANDLER + RIGHT_OR_TOLD
    chosen = [(makers[rng.integers(len(makers))], rng.choice(SETTINGS)) for _ in range(rng.integers(1, 4))]
    terms = [setting(maker(rng)) for maker, setting in chosen]
    # State and handlers are each right where Python runs them. Together they may not be: a handler traces again.
    must_agree = any(
        all(maker in ALWAYS_RIGHT or (maker in kind and setting in RUN_BY_PYTHON) for maker, setting in chosen)
        for kind in (WITH_STATE, WITH_HANDLER)
    )

    def loss(parts, weights, labels, matrix, series):
        first, second = parts[:1] + parts[1:]  # lists, which must not be stacked and added
        return sum(term(first * second, Data(weights, labels, matrix, series)) for term in terms)

    return loss, must_agree


def agrees(client, seed):
    """False if the user is told. It fails if the result is silently wrong."""
    rng = np.random.default_rng([seed, 1])
    parts, direction = ([*rng.uniform(-1.2, 1.2, (2, SIZE))] for _ in range(2))
    matrix = scipy.sparse.csr_array(np.triu(rng.normal(size=(SIZE, SIZE))))
    data = rng.normal(size=SIZE), rng.integers(0, 2, SIZE), matrix, pd.Series([0.5, 2, np.nan], [*"abc"])
    held = [client.hold(each) if rng.random() < 0.5 else each for each in data[:3]]

    def locally(step):
        return built(seed)[0]([x + step * dx for x, dx in zip(parts, direction, strict=True)], *data)

    loss, must_agree = built(seed)
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            value, gradients = client.value_and_grad(loss)(parts, *held, data[3])
    except gradwire.GradwireError as error:
        names_a_line = f"{__file__}, line" in str(error) or type(client) is LocalClient  # which looks up no step's line
        if must_agree or not names_a_line:
            raise
        return False
    if warned:
        assert not must_agree, warned[0].message
        assert warned[0].filename == __file__
        return False
    assert value == pytest.approx(locally(0), rel=1e-10)
    slope = (locally(1e-6) - locally(-1e-6)) / 2e-6
    assert sum(map(np.dot, gradients, direction)) == pytest.approx(slope, rel=1e-5, abs=1e-6)
    return True


@pytest.mark.parametrize("start", [0, *[pytest.param(start, marks=pytest.mark.slow) for start in (100, 200, 300)]])
def test_they_agree_or_the_user_is_told(local, start):
    assert 30 <= sum(agrees(local, seed) for seed in range(start, start + 100)) < 100


@pytest.mark.slow
def test_on_a_server(target):
    assert sum(agrees(target.client, seed) for seed in range(1000, 1012)) >= 4
