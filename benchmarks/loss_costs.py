"""The sections of the loss benchmark that have no peers: the fixed cost of a call, and how costs grow."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import gradwire
from loss_service import NUMPY, Figure, Remote, check, fresh_server, timed
from losses import Problem, Sizes, gp_cholesky, kalman, lennard_jones, logistic, mixture, mlp, problems
from rounds import interleave
from sides import Side

WARM_UP_SECONDS = 6  # long enough for the programs of batches to compile
TRACED_OPERATIONS = 1000
MIB = 2**20


def medians(calls: dict[str, Callable[[], object]], repeats: int, rounds: int) -> dict[str, float]:
    def median(call: Callable[[], object]) -> float:
        return statistics.median(timed(call) for _ in range(repeats))

    return interleave({name: functools.partial(median, call) for name, call in calls.items()}, rounds)


def trivial_loss(server: Side, rounds: int) -> Iterator[Figure]:
    client = server.client
    w, g = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    step = client.value_and_grad(lambda w: (w * w).sum(), retrace=False)
    calls = {"loss": lambda: step(w), "inverse": lambda: client.inverse_grad(w, g)}
    medians(calls, 10, 1)
    server.wait_until_idle()
    check("the trivial loss's gradient", step(w)[1], [2 * w])
    seconds = medians(calls, 300, rounds)
    yield Figure("a trivial loss", 1e6 * seconds["loss"], "µs")
    yield Figure("a lone 8x8 inverse_grad", 1e6 * seconds["inverse"], "µs")
    yield Figure("  their ratio", seconds["loss"] / seconds["inverse"], "x", at_most=1.3)


def tracing(client: gradwire.Client, rounds: int) -> Iterator[Figure]:
    """What `retrace=True` adds to a call, which includes recognising the graph."""

    def chain(w, x):
        for _ in range(TRACED_OPERATIONS // 4):
            x = x + 0.01 * np.tanh(w * x)
        return x.sum()

    w, x = np.random.default_rng(0).standard_normal((2, 16))
    always, once = client.value_and_grad(chain), client.value_and_grad(chain, retrace=False)
    for step in always, once:
        check("the chain's value", step(w, x)[0], [chain(w, x)])
    seconds = medians({"always": lambda: always(w, x), "once": lambda: once(w, x)}, 5, rounds)
    each = (seconds["always"] - seconds["once"]) / TRACED_OPERATIONS
    yield Figure("tracing, for each operation", 1e6 * each, "µs", at_most=12)


def new_arguments(client: gradwire.Client, rounds: int) -> Iterator[Figure]:
    def penalised(w, x, y, penalty):
        return logistic(NUMPY, w, x, y) + penalty * (w @ w)

    def call(rows: int, penalty: float) -> tuple:
        return step(w, x[:rows], y[:rows], penalty)

    rng, repeats = np.random.default_rng(0), 10
    w, x = rng.standard_normal(8), rng.standard_normal((1001 + repeats * rounds, 8))
    y, batch_sizes = rng.random(len(x)), itertools.count(1001)
    step = client.value_and_grad(penalised, retrace=False)
    yield Figure("logistic regression on 1,000 rows, the first call", 1e3 * timed(lambda: call(1000, 0.1)), "ms")
    calls = {
        "the same again": lambda: call(1000, 0.1),
        "a new batch size": lambda: call(next(batch_sizes), 0.1),
        "a new float": lambda: call(1000, rng.random()),
    }
    for name, seconds in medians(calls, repeats, rounds).items():
        yield Figure(f"  {name}", 1e3 * seconds, "ms")
    check("the value with new arguments", call(len(x), 0.7)[0], [penalised(w, x, y, 0.7)])


def overhead(size: Sizes, rounds: int) -> Iterator[Figure]:
    with fresh_server(size.device) as server:
        yield from trivial_loss(server, rounds)
        yield from tracing(server.client, rounds)
        yield from new_arguments(server.client, rounds)


def products(size: Sizes, rounds: int) -> Iterator[Figure]:
    """Hessian-vector products, in gradients."""
    for problem in problems(size):
        if problem.loss in (gp_cholesky, logistic, mlp, lennard_jones, mixture):
            with fresh_server(size.device) as server:
                yield product_cost(server.client, problem, rounds)


def product_cost(client: gradwire.Client, problem: Problem, rounds: int) -> Figure:
    loss, (w, *arrays) = functools.partial(problem.loss, NUMPY), problem.arrays
    data, v = [*map(client.hold, arrays)], np.cos(w)
    gradient, product = client.grad(loss, retrace=False), client.hvp(loss, retrace=False)
    by_reverse = client.grad(lambda w: np.sum(gradwire.grad(loss)(w, *data) * v))(w)
    check(f"the product of {problem.loss.__name__}", product(w, v, *data), [by_reverse])
    seconds = medians({"gradient": lambda: gradient(w, *data), "product": lambda: product(w, v, *data)}, 3, rounds)
    name = f"a Hessian-vector product of {problem.loss.__name__}, in gradients"
    return Figure(name, seconds["product"] / seconds["gradient"], "x", at_most=3)


def batches(size: Sizes, rounds: int) -> Iterator[Figure]:
    """Many calls of a small logistic regression over one held array, and one call that does all their work."""
    rng, n = np.random.default_rng(0), size(10_000, 100_000)
    ws, x, y = rng.standard_normal((64, 20)), rng.standard_normal((n, 20)), rng.random(n)

    def all_at_once(ws, x, y):
        scores = ws @ x.T
        values = (np.logaddexp(0 * scores, scores) - y * scores).mean(axis=1)
        return values.sum(), values

    with fresh_server(size.device) as server:
        client = server.client
        data = client.hold(x), client.hold(y)
        step = client.value_and_grad(functools.partial(logistic, NUMPY), retrace=False)
        calls = {
            "futures": lambda: [future.result() for future in [step.future(w, *data) for w in ws]],
            "by hand": functools.partial(client.value_and_grad(all_at_once, has_aux=True, retrace=False), ws, *data),
        }
        until = time.monotonic() + WARM_UP_SECONDS * min(size.scale, 1)
        while time.monotonic() < until:
            medians(calls, 1, 1)
        check("the batch's gradients", np.array([g for _, g in calls["futures"]()]), [calls["by hand"]()[1]])
        seconds = medians(calls, 20, rounds)
    yield Figure(f"64 futures of a logistic regression on {n:,} shared rows", 1e3 * seconds["futures"], "ms")
    yield Figure("the same work batched by hand", 1e3 * seconds["by hand"], "ms")
    yield Figure("  their ratio", seconds["futures"] / seconds["by hand"], "x", at_most=2)


def costs(title: str, problem: Problem, device: str, rounds: int) -> Iterator[Figure]:
    with fresh_server(device) as server, server.watching_memory() as growth:
        ours = Remote(server.client, problem)
        seconds, peak = statistics.median(ours.time_round() for _ in range(rounds)), growth()
    check(f"the value of {title}", ours.first_result[0], [problem.loss(NUMPY, *problem.arrays)])
    data = sum(array.nbytes for array in problem.arrays[1:])
    yield Figure(f"{title}, a call", 1e3 * seconds, "ms")
    yield Figure("  the first call", ours.first_seconds, "s")
    yield Figure(f"  the server's peak memory above idle, with {data / MIB:,.0f} MiB held", peak / MIB, "MiB")


def all_pairs(n: int) -> Iterator[Figure]:
    """The server is on the CPU whatever the device, and the result is checked at a hundred of the points."""
    points = 30 * np.random.default_rng(0).standard_normal((n, 3))
    budget = mock.patch.dict(os.environ, GRADWIRE_MAX_CALL_BYTES="256MiB")
    with budget, fresh_server("cpu") as server, server.watching_memory() as growth:
        ours, peak = Remote(server.client, Problem(lennard_jones, [points])), growth()
    for index in range(0, n, max(1, n // 100)):
        offsets = points[index] - np.delete(points, index, axis=0)
        squares = (offsets**2).sum(axis=1)
        right = (12 / squares**4 - 24 / squares**7) @ offsets
        check("the gradient over all pairs", ours.first_result[1][index], [right])
    yield Figure(f"all pairs of {n:,} points on a budget of 256 MiB, the first call", ours.first_seconds, "s")
    yield Figure("  the server's peak memory above idle", peak / MIB, "MiB", at_most=256)


def scaling(size: Sizes, rounds: int) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal
    growing = [
        (logistic, "rows", size(200_000, 1_600_000), lambda n: [normal(50) / 10, normal((n, 50)), rng.random(n)]),
        (mixture, "rows", size(50_000, 100_000), lambda n: [0.3 * normal((2, 16, 16)), normal((n, 16))]),
        (kalman, "steps", size(100, 100), lambda n: [0.3 * normal((2, 4, 4)), normal((n, 4))]),
    ]
    for loss, unit, length, arrays in growing:
        for n in length, 10 * length:
            yield from costs(f"{loss.__name__} on {n:,} {unit}", Problem(loss, arrays(n)), size.device, rounds)
    yield from all_pairs(size(50_000, 50_000))
