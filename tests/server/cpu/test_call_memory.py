"""A single call takes no more memory than it is budgeted, by its formula or by its kernel."""

import numpy as np
import pytest

from gradwire_graph.ops.gradients import GRADIENTS, KINDS
from gradwire_graph.plans import plan_call
from gradwire_proto.dtypes import COMPLEX64, FLOAT16, FLOAT32, FLOAT64
from gradwire_server.backends.base import run_alone
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.job import bytes_needed
from tests.support.memory import OBJECT_BYTES, peak_bytes


def calls(count, n):
    """Each op, with the shapes of its tensors and its parameters."""
    square, tall, wide, each = (count, n, n), (count, 2 * n, n), (count, n, 2 * n), (count,)
    complete = (count, 2 * n, 2 * n)
    yield "inverse_grad", {"out": square, "out_grad": square}, {}
    yield "cholesky_grad", {"out": square, "out_grad": square}, {}
    yield "det_grad", {"x": square, "out_grad": each}, {}
    yield "slogdet_grad", {"x": square, "sign_grad": each, "logabsdet_grad": each}, {}
    for sides in (count, n), wide:
        yield "solve_grad", {"a": square, "out": sides, "out_grad": sides}, {}
        yield "solve_triangular_grad", {"a": square, "out": sides, "out_grad": sides}, {"lower": True}
    for q, r in (square, square), (tall, square), (square, wide), (complete, tall):
        yield "qr_grad", {"q": q, "r": r, "q_grad": q, "r_grad": r}, {}
    yield "qr_grad", {"r": square, "r_grad": square, "x": square}, {}
    yield "lu_unpack_grad", {"l_grad": tall, "u_grad": square}, {}
    yield "fill_diagonal_grad", {"out_grad": tall}, {"offset": 1, "wrap": True, "batch_dims": 1}
    for kind in KINDS.keys() - {"max", "min", "amin"}:
        yield "reduce_grad", {"x": square, "out_grad": each}, {"kind": kind, "axes": (1, 2)}
        yield "reduce_grad", {"x": (count, 1, n * n), "out_grad": (count, n * n)}, {"kind": kind, "axes": (1,)}


@pytest.fixture(scope="module")
def backends():
    return {fused: CpuBackend(fused=fused, threads=3) for fused in (False, True)}


def excesses(backend, op, dtype, count, n):
    """The calls of an op that overshoot, with their peaks and budgets."""
    rng = np.random.default_rng(0)
    for name, shapes, params in calls(count, n):
        if name != op or dtype not in KINDS.get(params.get("kind"), [dtype]):
            continue
        plan = plan_call(op, tuple((name, shape, dtype) for name, shape in shapes.items()), tuple(params.items()))
        arrays = {name: rng.standard_normal(shapes[name]).astype(dtype) for name in plan.read}
        run_alone(backend, plan, arrays)
        if backend.kernels:
            backend.kernels.wait()
        peak, budget = peak_bytes(lambda: run_alone(backend, plan, arrays)), bytes_needed(plan) - plan.input_bytes  # noqa: B023
        if peak > budget + OBJECT_BYTES:
            yield shapes, params, peak, budget


def test_every_op_has_a_call():
    assert {op for op, _, _ in calls(1, 1)} == set(GRADIENTS)


@pytest.mark.parametrize("op", GRADIENTS)
@pytest.mark.parametrize(("count", "n"), [(20_000, 1), (3000, 3), (10, 40), (1, 130), (1, 400)])
@pytest.mark.parametrize(
    "dtype", [FLOAT32, *[pytest.param(each, marks=pytest.mark.slow) for each in (FLOAT16, FLOAT64, COMPLEX64)]], ids=str
)
def test_formulas_stay_within_their_budgets(backends, op, dtype, count, n):
    assert not list(excesses(backends[False], op, dtype, count, n))


@pytest.mark.slow
@pytest.mark.parametrize("op", GRADIENTS)
@pytest.mark.parametrize(("count", "n"), [(3000, 3), (1, 130), (1, 400)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_kernels_stay_within_their_budgets(backends, op, dtype, count, n):
    assert not list(excesses(backends[True], op, dtype, count, n))
