"""A program with no NaN pays little for the flag that looks for one. These are counts, and need no clock."""

import numpy as np
import pytest

import gpu_plan
import loss_transforms
import losses
from gradwire_server.compiler import compile_loss
from losses import Problem


def problem(function, *shapes):
    arrays = [gpu_plan.hollow(shape, np.dtype(np.float32)) for shape in shapes]
    return Problem(function, arrays, needs_gradient=function in losses.LOSSES)


def with_and_without_the_flag(monkeypatch, measure):
    flagged = measure()
    monkeypatch.setattr(gpu_plan, "compile_loss", lambda *arguments, flag: compile_loss(*arguments))
    return flagged, measure()


@pytest.mark.parametrize(
    "each",
    [
        problem(losses.logistic, [50], [100_000, 50], [100_000]),
        problem(loss_transforms.per_example_norms, [74 * 128], [4096, 64], [4096, 10]),
    ],
    ids=["a loss", "the norms of many gradients"],
)
def test_on_a_cpu(loader, monkeypatch, each):
    flagged, plain = with_and_without_the_flag(monkeypatch, lambda: gpu_plan.compiled(each, loader.target))
    assert len(flagged.outputs) == len(plain.outputs) + 1
    assert flagged.work_with_overhead < 1.01 * plain.work_with_overhead


@pytest.mark.slow
def test_a_training_loop_on_a_gpu_makes_no_more_launches_on_each_turn(monkeypatch):
    adam = problem(loss_transforms.adam, [74 * 128], [200, 8192, 64], [200, 8192, 10])
    flagged, plain = with_and_without_the_flag(monkeypatch, lambda: gpu_plan.count("", adam))
    assert plain.launches < flagged.launches < plain.launches + 10
    assert flagged.bytes < 1.01 * plain.bytes
