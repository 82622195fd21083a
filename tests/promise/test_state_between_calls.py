"""A trace that serves many calls sees what has changed outside its function, or the user is told."""

import configparser
import contextvars
import csv
import io
import itertools
import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gradwire
from tests.promise.test_state import TRACED_ONCE, X, changes, draws, harmless

SCALE = 1.0
pytestmark = pytest.mark.filterwarnings("error")


class Settings:
    default = 1.0

    def __init__(self):
        self.scale, self.steps_taken = 1.0, 0

    @property
    def doubled(self):
        return 2 * self.scale


def scale():
    return SCALE


def test_a_change_to_what_the_function_reads_is_seen(local, monkeypatch):
    k, settings, options, weights = 1.0, Settings(), {"rates": [1.0]}, np.ones(3)
    large, table, matrix = np.ones(100_000), pd.DataFrame({"a": X}), scipy.sparse.csr_array(np.eye(3))

    def loss(w, given):
        factor = k * scale() * settings.doubled * settings.default * options["rates"][-1] * given.scale
        return factor * np.sum(w * weights * table["a"].to_numpy() + matrix @ w) + np.sum(w[0] * large)

    def rebind():
        nonlocal k
        k = 5.0

    step, given = local.value_and_grad(loss, retrace=False), Settings()
    for change in (
        lambda: None,
        rebind,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: setattr(settings, "scale", 2.0),
        lambda: setattr(settings, "default", 7.0),
        lambda: options["rates"].append(0.5),
        lambda: weights.fill(2),
        lambda: large.__setitem__(12_345, 1000),
        lambda: table.iloc.__setitem__((0, 0), 9.0),
        lambda: matrix.data.fill(4),
        lambda: setattr(given, "scale", 11.0),
    ):
        change()
        assert step(X, given)[0] == pytest.approx(loss(X, given))


def test_other_changes_need_no_trace(local):
    settings, traces = Settings(), []

    def loss(w):
        traces.append(1)
        return np.sum(w) * settings.scale

    step = local.grad(loss, retrace=False)
    for _ in range(3):
        step(X)
        settings.steps_taken += 1
        settings.scale = float("1")  # another object, with the same value
    assert len(traces) == 1


def test_a_draw_is_an_error_that_names_the_remedy(local):
    for f in draws().values():
        with pytest.raises(gradwire.UntraceableError, match=r"retrace=False.*use gradwire\.random.*\n.*between_calls"):
            local.grad(f, retrace=False)(1.0)


def test_a_function_that_changes_what_it_reads_runs_on_every_call(local):
    on_numpy = changes()
    for name, f in changes().items():
        if name not in ("`hidden.h`", "`TICKS`"):  # one keeps a traced value, and the other's state is shared
            step = local.function(f, retrace=False)
            assert [step(2.0) for _ in range(3)] == [on_numpy[name](2.0) for _ in range(3)]


def test_logs_caches_and_seeded_generators_are_harmless(local):
    for f in harmless():
        step = local.function(f, retrace=False)
        assert_allclose([step(2.0) for _ in range(3)], f(2.0))


def test_a_generator_with_a_new_seed_on_each_call_gives_new_draws(local):
    seeds = types.SimpleNamespace(rest=itertools.count())
    step = local.grad(lambda x: x * np.random.default_rng(next(seeds.rest)).normal(), retrace=False)
    assert [step(1.0) for _ in range(3)] == [np.random.default_rng(seed).normal() for seed in range(3)]


def test_a_change_inside_a_librarys_object_is_seen(local):
    table, parser, variable = pd.DataFrame({"a": X, "b": X}), configparser.ConfigParser(), contextvars.ContextVar("k")
    parser["fit"] = {"rate": "1"}

    def loss(w):
        return w * table["a"].to_numpy().sum() * parser.getfloat("fit", "rate") * variable.get(1.0)

    step = local.grad(loss, retrace=False)
    for change in lambda: None, lambda: table.__setitem__("a", 2 * X), lambda: parser.set("fit", "rate", "3"):
        change()
        assert step(1.0) == loss(1.0)
    variable.set(5.0)
    assert step(1.0) == loss(1.0)


@pytest.mark.parametrize("kind", [csv.reader, iter, lambda _: np.arange(3.0).flat], ids=["csv", "file", "flat"])
def test_an_iterator_that_hides_its_position_is_refused(local, kind):
    items = kind(io.StringIO("1\n2\n3\n"))
    with pytest.raises(gradwire.UntraceableError, match="traced once"):
        local.grad(TRACED_ONCE["vmap"](lambda x: x * float(np.ravel(next(items))[0])))(X)


@pytest.mark.slow
def test_pytorchs_generator_and_tensors_are_state(local):
    import torch

    with pytest.raises(gradwire.UntraceableError, match=r"gradwire\.random"):
        local.grad(TRACED_ONCE["scan"](lambda x: x * torch.normal(0.0, 1.0, (2,)).numpy().sum()))(X)
    weights = torch.ones(3)
    optimizer = torch.optim.SGD([weights], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = local.grad(lambda w: w * schedule.get_last_lr()[0] * weights.numpy().sum(), retrace=False)
    for change, slope in (optimizer.step, 3), (schedule.step, 1.5), (lambda: weights.add_(1), 3):
        change()
        assert step(1.0) == slope


def test_getattr_of_one_name_watches_only_that(local):
    model, traces = types.SimpleNamespace(history=[]), []

    def loss(w):
        traces.append(w)
        return w * getattr(model, "scale", 1.0)

    step = local.grad(loss, retrace=False)
    for _ in range(3):
        model.history.append(step(1.0))
    model.scale = 2.0
    assert (step(1.0), len(traces)) == (2, 2)
