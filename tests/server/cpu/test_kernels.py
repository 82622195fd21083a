import threading

import numpy as np
import pytest

import gradwire
from gradwire_graph.ops.gradients import KINDS
from gradwire_graph.plans import plan_call
from gradwire_proto import dtypes
from gradwire_server.backends.base import run_alone
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cpu.kernels import recipe_for, scalars
from gradwire_server.backends.cpu.kernels.base import Recipe, compiled, writes
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops import formula, layout_of
from tests.support.servers import serving


def test_the_formula_answers_until_the_kernel_has_compiled(monkeypatch):
    backend, may_compile, compile_now = CpuBackend(), threading.Event(), Recipe.compile
    monkeypatch.setattr(Recipe, "compile", lambda recipe: may_compile.wait(60) and compile_now(recipe))
    with serving(backend) as running, gradwire.Client(running.address) as client:
        assert client.reduce_grad("sum", [1.0, 2], 3.0).tolist() == [3, 3]
        assert backend.launches == {"formula": 1}
        may_compile.set()
        backend.kernels.wait()
        assert client.reduce_grad("sum", [1.0, 2], 3.0).tolist() == [3, 3]
        assert backend.launches == {"formula": 1, "fused": 1}


def test_a_huge_reduction_waits_for_its_kernel_and_is_charged_no_workspace():
    backend, x = CpuBackend(), np.zeros(9_000_000, np.float32)
    x[5] = 1
    with serving(backend, max_call_bytes=2 * x.nbytes + 4) as running, gradwire.Client(running.address) as client:
        np.testing.assert_array_equal(client.reduce_grad("amax", x, np.float32(1)), x)
    assert backend.launches == {"fused": 1}


def test_the_formula_goes_on_answering_if_the_kernel_does_not_compile(monkeypatch, caplog):
    backend = CpuBackend()
    monkeypatch.setattr(Recipe, "compile", lambda recipe: 1 / 0)
    with serving(backend) as running, gradwire.Client(running.address) as client:
        for _ in range(2):
            assert client.inverse_grad([[2.0]], [[1.0]]) == -4
            backend.kernels.wait()
    assert caplog.text.count("did not compile") == 1


@pytest.mark.slow
def test_new_shapes_and_parameters_ask_for_no_new_kernels():
    def recipes(sizes):
        plans = []
        for dtype, n in ((dtype, n) for dtype in dtypes.INEXACT for n in sizes):
            for op, *names in (("inverse_grad", "out", "out_grad"), ("qr_grad", "q", "r"), ("lu_unpack_grad", "x")):
                plans.append(plan_call(op, tuple((name, (n, n), dtype) for name in names), ()))
            tensors = (("x", (n, n + 1), dtype), ("out_grad", (n + 1 - n % 2,), dtype))
            for kind in (kind for kind, allowed in KINDS.items() if dtype in allowed):
                plans.append(plan_call("reduce_grad", tensors, (("kind", kind), ("axes", (n % 2,)))))
        return {recipe_for(layout_of(plan).signature) for plan in plans}

    assert recipes(range(1, 300)) == recipes([*range(1, 65), 200])
    assert len(recipes(range(1, 300))) < 100


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64])
def test_exp_is_within_two_ulps_down_to_the_subnormals(dtype):
    exp = scalars.exp_for(dtype)

    @compiled(writes(dtype, 1))
    def apply(values):
        for index in range(values.size):
            values[index] = exp(values[index])

    x = np.append(np.linspace(np.log(np.finfo(dtype).smallest_subnormal) - 9, 0, 100_001), -np.inf).astype(dtype)
    right = np.exp(x.astype(np.longdouble)).astype(dtype)
    apply(x)
    np.testing.assert_array_max_ulp(x, right, 2)


def test_the_pool_covers_a_range_once_even_from_within_itself():
    pool, seen = Pool(3), np.zeros((50, 70), int)

    def rows(top, bottom):
        def columns(left, right):
            seen[top:bottom, left:right] += 1

        pool.split(70, 9, columns)

    pool.split(50, 7, rows)
    assert (seen == 1).all()


def test_the_pool_raises_a_tasks_error_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        Pool(3).split(10, 1, lambda start, stop: 1 / (start - 7))


def test_batches_of_small_calls_share_their_formulas_graphs():
    backend, before = CpuBackend(fused=False), formula.cache_info().misses
    for count in range(1, 65):
        a = np.arange(1.0, count + 1).reshape(count, 1, 1)
        plan = plan_call("slogdet_grad", (("x", a.shape, a.dtype), ("logabsdet_grad", (count,), a.dtype)), ())
        (da,), codes = run_alone(backend, plan, {"x": a, "logabsdet_grad": np.ones(count)})
        np.testing.assert_allclose(da, 1 / a, rtol=1e-15)
        assert codes.tolist() == [0] * count
    assert formula.cache_info().misses - before <= 7
