"""A single call takes no more memory than it is budgeted, by its formula or by its kernel."""

import functools

import numpy as np
import pytest

from gradwire_graph.ops.gradients import GRADIENTS, KINDS
from gradwire_graph.plans import plan_call
from gradwire_proto.dtypes import BFLOAT16, COMPLEX64, FLOAT16, FLOAT32, FLOAT64
from gradwire_server.backends.base import run_alone
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.engine.job import workspace_bytes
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
    values = count, n
    yield "eigh_grad", {"w": values, "v": square, "w_grad": values, "v_grad": square}, {}
    for u, vh in (tall, square), (square, wide), (complete, square):
        yield "svd_grad", {"u": u, "s": values, "vh": vh, "u_grad": u, "s_grad": values, "vh_grad": vh}, {}
    for p, lower, upper in (complete, tall, square), (square, square, wide):
        yield "lu_grad", {"p": p, "l": lower, "u": upper, "l_grad": lower, "u_grad": upper}, {}
    yield "lu_unpack_grad", {"l_grad": tall, "u_grad": square}, {}
    yield "fill_diagonal_grad", {"out_grad": tall}, {"offset": 1, "wrap": True, "batch_dims": 1}
    for kind in KINDS:
        yield "reduce_grad", {"x": square, "out_grad": each}, {"kind": kind, "axes": (1, 2)}
        yield "reduce_grad", {"x": (count, 1, n * n), "out_grad": (count, n * n)}, {"kind": kind, "axes": (1,)}


@pytest.fixture(scope="module")
def backends():
    return {fused: CpuBackend(fused=fused, threads=3) for fused in (False, True)}


def assert_within_budget(backend, op, arrays, params):
    plan = plan_call(
        op, tuple((name, array.shape, array.dtype) for name, array in arrays.items()), tuple(params.items())
    )
    run = functools.partial(run_alone, backend, plan, {name: arrays[name] for name in plan.read})
    run()
    if backend.kernels:
        backend.kernels.wait()
    assert peak_bytes(run) <= plan.result_bytes + workspace_bytes(plan) + OBJECT_BYTES, (plan.specs, params)


def assert_all_within_budget(backend, op, dtype, count, n):
    rng = np.random.default_rng(0)
    for each, shapes, params in calls(count, n):
        if each == op and dtype in KINDS.get(params.get("kind"), [dtype]):
            arrays = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
            arrays |= {name: arrays[name].real.copy() for name in ("w", "w_grad", "s", "s_grad") if name in arrays}
            assert_within_budget(backend, op, arrays, params)


def test_every_op_has_a_call():
    assert {op for op, _, _ in calls(1, 1)} == set(GRADIENTS)


@pytest.mark.parametrize("op", GRADIENTS)
@pytest.mark.parametrize(("count", "n"), [(33, 3), (20_000, 1), (3000, 3), (10, 40), (1, 130), (1, 400)])
@pytest.mark.parametrize(
    "dtype", [FLOAT32, *[pytest.param(each, marks=pytest.mark.slow) for each in (FLOAT16, FLOAT64, COMPLEX64)]], ids=str
)
def test_formulas_stay_within_their_budgets(backends, op, dtype, count, n):
    assert_all_within_budget(backends[False], op, dtype, count, n)


@pytest.mark.slow
@pytest.mark.parametrize("op", GRADIENTS)
@pytest.mark.parametrize(("count", "n"), [(3000, 3), (1, 130), (1, 400)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_kernels_stay_within_their_budgets(backends, op, dtype, count, n):
    assert_all_within_budget(backends[True], op, dtype, count, n)


@pytest.mark.parametrize("op", GRADIENTS)
def test_rounding_doubles_to_bfloat16_is_budgeted(backends, op):
    rng = np.random.default_rng(0)
    for each, shapes, params in calls(1, 200):
        if each == op:
            arrays = {
                name: rng.standard_normal(shape).astype(FLOAT64 if name.endswith("grad") else BFLOAT16)
                for name, shape in shapes.items()
            }
            assert_within_budget(backends[False], op, arrays, params)


@pytest.mark.parametrize("shape", [(700, 700), (500_000, 1), (1, 500_000), (80, 80, 80)])
def test_a_masks_indices_are_budgeted_beside_the_narrowest_elements(backends, shape):
    params = {"offset": 0, "wrap": True, "batch_dims": 0}
    assert_within_budget(backends[False], "fill_diagonal_grad", {"out_grad": np.ones(shape, np.uint8)}, params)
    if len(shape) == 2:
        factors = {"l_grad": np.ones((shape[0], min(shape)), "e"), "u_grad": np.ones((min(shape), shape[1]), "e")}
        assert_within_budget(backends[False], "lu_unpack_grad", factors, {})


@pytest.mark.parametrize(
    ("op", "params"), [("fill_diagonal_grad", {"offset": 0, "wrap": False, "batch_dims": 0}), ("lu_unpack_grad", {})]
)
def test_a_large_mask_takes_no_workspace_even_on_its_first_call(op, params):
    arrays = dict.fromkeys(GRADIENTS[op].tensors[:2], np.ones((3000, 3000), FLOAT16))
    plan = plan_call(op, tuple((name, a.shape, a.dtype) for name, a in arrays.items()), tuple(params.items()))
    run_alone(backend := CpuBackend(threads=3), plan, arrays)
    assert (workspace_bytes(plan), backend.launches) == (0, {"fused": 1})
    assert_within_budget(backend, op, arrays, params)
