"""With `retrace=False`, a call of a known function finds its trace in one pass, and never the wrong one."""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest

import gradwire
from gradwire._functions.function import TracedFunction
from gradwire._trace.trees import flatten
from tests.support.local import LocalClient

X = np.arange(3.0)


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    name: str


def weighted(*args, **kwargs):
    """Each leaf has a weight of its own, so the result shows any that is out of place."""
    leaves = [leaf for value in (*args, *[kwargs[key] for key in sorted(kwargs)]) for leaf in flatten(value)[0]]
    return sum(10.0**index * np.sum(leaf) for index, leaf in enumerate(leaves))


@pytest.fixture
def local():
    with LocalClient() as client:
        yield client


@pytest.mark.parametrize(
    "arguments",
    [
        lambda k, hold: (k * X, hold(X + k), 0.5 * k, np.float32(k)),
        lambda k, hold: ({"w": k * X, "b": 1.0 * k, "none": None}, [hold(k * X), (np.arange(k, k + 2), 7)]),
        lambda k, hold: (Layer(k * X, "first"), True),
    ],
    ids=["flat", "nested", "dataclass"],
)
def test_usual_arguments_are_not_taken_apart_again(local, monkeypatch, arguments):
    step = local.function(weighted, retrace=False)
    step(*arguments(1, local.hold), scale=1.0)
    monkeypatch.delattr(TracedFunction, "_flattened")
    assert step(*arguments(2, local.hold), scale=3.0) == weighted(*arguments(2, np.asarray), scale=3.0)


def test_calls_that_look_alike_each_get_their_own_result(local):
    step, y = local.function(weighted, retrace=False), X + 5
    calls = [
        *[((X, second), {}) for second in (X, y, y.astype(">f8"), 2, 3, 2.5, np.array(2), np.array(3), np.array(3.5))],
        *[((X, second), {}) for second in ([1.0, 2.0], [3.0, 4.0], (y, 1.0), (y, 2.0), defaultdict(list, a=y))],
        (([X], y), {}),
        (([X, y],), {}),
        ((), {"a": X, "b": y}),
        ((), {"b": X, "a": y}),
        (({"b": X, "a": y},), {}),
    ]
    for args, kwargs in calls * 2:
        assert step(*args, **kwargs) == weighted(*args, **kwargs)


def test_keys_that_are_equal_but_of_different_types_are_traced_apart(local):
    scaled = local.function(lambda d: [x * len(str(key)) for key, x in d["inner"].items()], retrace=False)
    assert [scaled({"inner": {key: 2.0}}) for key in (1, 1.0, True, 1)] == [[2], [6], [8], [2]]


def test_a_dict_that_contains_itself_is_refused(local):
    circle = {"x": X}
    circle["self"] = circle
    with pytest.raises(gradwire.InvalidArgumentError, match="contains itself"):
        local.function(weighted, retrace=False)(circle)
