"""The compiled formulas of the gradients that sweep or select: their hard values, their memory and their code."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire_graph.items import items_of
from gradwire_graph.ops.gradients.reductions import KINDS
from gradwire_graph.plans import plan_call
from gradwire_proto.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.compiler import compile_function, compile_items
from gradwire_server.compiler.executable import ItemsBeyond
from tests.support import exact


def planned(op, tensors, **params):
    return plan_call(op, tuple((name, x.shape, x.dtype) for name, x in tensors.items()), tuple(params.items()))


def reduction(kind, x, g, *axes):
    return planned("reduce_grad", {"x": x, "out_grad": g}, kind=kind, axes=axes)


def diagonal(g, offset=0, wrap=False):
    return planned("fill_diagonal_grad", {"out_grad": g}, offset=offset, wrap=wrap, batch_dims=0)


@pytest.fixture
def compiled(loader):
    return lambda plan: compile_items(items_of(plan).function(), loader.target)


@pytest.fixture
def result(loader, compiled):
    def result(plan, *arrays, skew=0):
        """It is written so many elements past the start of a cache line."""
        (spec,) = plan.results
        memory = np.empty(spec.nbytes + 128, np.uint8)
        out = memory[-memory.ctypes.data % 64 + skew * spec.dtype.itemsize :][: spec.nbytes]
        program, inputs = loader.load(compiled(plan)), [contents_of(each) for each in arrays]
        program.run(inputs, lambda: None, destinations=[out.data], items=items_of(plan).count)
        return out.view(spec.dtype).reshape(spec.shape)

    return result


@pytest.mark.parametrize("length", [3, pytest.param(1100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_products_of_any_size_with_zeros_infinities_and_nans(result, dtype, length):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    rows = 2000 if length == 3 else 100
    odd = rng.uniform(-2, 2, (rows, 4)) * 2.0 ** rng.integers(info.minexp - info.nmant, info.maxexp - 1, (rows, 4))
    odd = np.where(rng.random(odd.shape) < 0.15, rng.choice([0, math.inf, -math.inf, math.nan], odd.shape), odd)
    x, g = rng.choice([0.75, -4 / 3, 1], (rows, length)).astype(dtype), odd[:, 3].astype(dtype)
    x[:, [0, length // 2, -1]] = odd[:, :3]
    dx = result(reduction("prod", x, g, 1), x, g)
    assert_allclose(dx, exact.reduce_grad("prod", x, g, 1), rtol=100 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.parametrize("shape", [(300_007,), pytest.param((70_001, 3), marks=pytest.mark.slow)], ids=str)
def test_a_product_whose_mantissas_alone_would_underflow(result, shape):
    x, g = np.full(shape, 1.00001, np.float32), np.ones(shape[1:], np.float32)
    assert_allclose(result(reduction("prod", x, g, 0), x, g), float(x.flat[0]) ** (shape[0] - 1), rtol=3e-7)


def test_the_first_rows_of_an_input_in_blocks(loader, traced, run):
    def blocks(x):
        first = x.part(0, 0, 60_000).reshape((200, 300, 2))
        return [first.reduce("sum", 1), first, first.reshape((300, 400)).reduce("max", 0)]

    x = np.arange(130_000.0).reshape(-1, 2)
    sums, first, peaks = run(compile_function(traced(blocks, x), loader.target), x)
    assert_array_equal(first, x[:60_000].reshape(200, 300, 2))
    assert_array_equal(sums, first.sum(1))
    assert_array_equal(peaks, first.reshape(300, 400).max(0))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_what_is_only_moved_keeps_every_bit(result, dtype):
    """Every 16-bit pattern is there, and so are signalling NaNs, payloads and both zeros."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits = (np.arange(1 << 16) << 8 * dtype.itemsize - 16).astype(unsigned).reshape(256, 256)
    g, wide = bits.view(dtype), np.hstack([bits, bits[::-1]]).view(dtype)
    assert_array_equal(result(diagonal(g, 3), g).view(unsigned), np.where(np.eye(256, k=3), 0, bits))
    spread = result(reduction("sum", Spec((256, 256, 20), dtype), g, 2), g)
    assert (spread.view(unsigned) == bits[..., None]).all()
    packed = result(planned("lu_unpack_grad", {"l_grad": g, "u_grad": wide}), g, wide)
    assert_array_equal(packed.view(unsigned), wide.view(unsigned))


@pytest.mark.parametrize("skew", [0, 1, 4])
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex64, marks=pytest.mark.slow)])
def test_results_that_go_past_the_cache(compiled, result, dtype, skew):
    x = np.arange(1, 2**22 + 1, dtype=np.float32).view(dtype).reshape(-1, 2048)
    assert any(launch.kernel.hinted for launch in compiled(diagonal(x)).launches())
    assert_array_equal(result(diagonal(x), x, skew=skew), np.where(np.eye(*x.shape, dtype=bool), 0, x))


@pytest.mark.parametrize("width", [64, pytest.param(77, marks=pytest.mark.slow)])
def test_only_a_long_stack_goes_past_the_cache(compiled, result, width):
    x = np.random.default_rng(0).random((30_000, width))
    g = np.arange(30_000.0)
    assert_array_equal(result(reduction("amax", x, g, 1), x, g), (x == x.max(1, keepdims=True)) * g[:, None])
    arguments = compiled(reduction("amax", x, g, 1)).stages[-1].launches[-1].arguments
    (threshold,) = [each.items for each in arguments if isinstance(each, ItemsBeyond)]
    assert 10_000 < threshold < 30_000


def test_a_small_loss_has_no_hints(loader, traced):
    executable = compile_function(traced(lambda x: x * x, Spec((1000, 1000), FLOAT32)), loader.target)
    assert not any(launch.kernel.hinted for launch in executable.launches())


ROW, ONE = Spec((10**8 + 7,), FLOAT32), Spec((), FLOAT32)
SQUARE, TALL = Spec((8192, 8192), FLOAT32), Spec((2**25, 2), FLOAT32)
HUGE = {
    **{kind: reduction(kind, ROW, ONE, 0) for kind in KINDS},
    **{
        f"{kind} of {dtype}": reduction(kind, Spec(ROW.shape, dtype), Spec((), dtype), 0)
        for kind in ("prod", "frobenius_norm")
        for dtype in map(np.dtype, "edF")
    },
    "logsumexp of float16": reduction("logsumexp", Spec(ROW.shape, FLOAT16), Spec((), FLOAT16), 0),
    **{f"{kind} of columns": reduction(kind, TALL, Spec((2,), FLOAT32), 0) for kind in ("amax", "prod", "logsumexp")},
    "fill_diagonal": diagonal(SQUARE),
    "fill_diagonal with wrap": diagonal(TALL, wrap=True),
    "lu_unpack": planned("lu_unpack_grad", {"l_grad": TALL, "u_grad": Spec((2, 2), FLOAT32)}),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_item_needs_next_to_no_workspace(compiled, name):
    assert compiled(HUGE[name]).peak_bytes < HUGE[name].results[0].nbytes / 25


def kernels_of(executable):
    return {launch.kernel for launch in executable.launches()}


def test_new_long_sizes_and_offsets_need_no_new_code(compiled):
    cases = [(300, 0), (333, 1), (400, -2), (450, 77)]
    first, *others = [kernels_of(compiled(diagonal(Spec((n, n + 5), FLOAT32), offset))) for n, offset in cases]
    assert all(each == first for each in others)
    for kind in "amax", "prod", "frobenius_norm", "logsumexp":
        plans = [reduction(kind, Spec((7, n), FLOAT32), Spec((7,), FLOAT32), 1) for n in (2039, 3001, 9999)]
        first, *others = [kernels_of(compiled(plan)) for plan in plans]
        assert all(each == first for each in others), kind


@pytest.mark.slow
@pytest.mark.parametrize("length", [3, 1100])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_products_of_any_size(result, dtype, length):
    """Each factor is a small complex number times a power of two, so the right answer is too."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    units = rng.choice([1, 1j, -1, -1j], (400, length))
    units[:, :3] *= rng.choice([1, 1 + 1j, 3 - 2j, 0], (400, 3), p=[0.3, 0.3, 0.3, 0.1])
    powers = np.zeros(units.shape, int)
    powers[:, :3] = rng.integers(info.minexp - info.nmant, info.maxexp - 2, (400, 3))
    x, g = (units * 2.0**powers).astype(dtype), np.full(400, 2 + 1j, dtype)
    dx = result(reduction("prod", x, g, 1), x, g)
    for column in 0, 1, 2, -1:
        others, power = (2 + 1j) * np.delete(units, column, 1).prod(1).conj(), np.delete(powers, column, 1).sum(1)
        fits = power < info.maxexp - 6
        right = np.ldexp(others.real[fits], power[fits]) + 1j * np.ldexp(others.imag[fits], power[fits])
        assert_allclose(dx[fits, column], right, rtol=4 * info.eps, atol=2 * info.smallest_subnormal)
        assert np.isinf(dx[(power > info.maxexp) & (others != 0), column]).all()
