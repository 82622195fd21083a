"""Generated kernels against NumPy: each instruction, and each way to loop, load, store and reduce."""

import ctypes
import itertools
import mmap

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire_proto.dtypes import FLOAT32, FLOAT64
from gradwire_server.backends.cpu.codegen import instructions
from gradwire_server.backends.cpu.codegen.ir import Module
from gradwire_server.backends.cpu.codegen.jit import object_code
from gradwire_server.backends.cpu.codegen.loops import write_kernel
from gradwire_server.backends.cpu.codegen.processor import Processor, host_processor
from gradwire_server.backends.cpu.codegen.schedule import schedule
from gradwire_server.backends.cpu.library.products import _by_panels
from gradwire_server.compiler.kernel import INSTRUCTIONS
from tests.support.kernels import DTYPES, EXACT_INSTRUCTIONS, Sketch, awkward, elementwise, pairs

both_widths = pytest.mark.parametrize("processor", ["host", "no-avx512"])


def fenced(values):
    """A copy that ends where unreadable memory begins."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def test_every_instruction_has_a_rendering():
    others = ["constant", "index", "integer", "load", "gather", "cast", "bitcast", "polynomial", "carry"]
    others += ["across", "from_lane", "total"]  # which only a GPU's kernels have
    assert {*instructions.INLINE, *others} == set(INSTRUCTIONS)


@both_widths
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_instructions_give_what_numpy_does(dtype, processor):
    a, b = pairs(dtype)
    sketch, results = Sketch(len(a)), {}
    for name in [name for name, kinds in EXACT_INSTRUCTIONS.items() if dtype.kind in kinds]:
        ufunc = getattr(np, f"bitwise_{name}" if name in ("and", "or", "xor") else name)
        operands = [a, b % (8 * dtype.itemsize) if "shift" in name else b][: ufunc.nin]
        with np.errstate(all="ignore"):
            expected = ufunc(*operands)
        results[name] = np.empty_like(expected), expected
        sketch.store(results[name][0], sketch.op(name, *map(sketch.load, operands), dtype=expected.dtype))
    results["where"] = np.empty_like(a), np.where(a < b, a, awkward(dtype)[-1])
    chosen = sketch.op("where", sketch.load(a < b), sketch.load(a), sketch.constant(awkward(dtype)[-1], dtype))
    sketch.store(results["where"][0], chosen)
    sketch.run(processor)
    for name, (found, expected) in results.items():
        assert_array_equal(found, expected, name)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", instructions.C_LIBRARY)
def test_the_c_library_is_called_for_each_lane(name, dtype):
    operands = pairs(dtype)[: getattr(np, name).nin]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*[each.astype(np.longdouble) for each in operands]).astype(dtype)
    assert_allclose(elementwise(name, *operands), expected, rtol=2 * np.finfo(dtype).eps)


@both_widths
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype, processor):
    x = pairs(dtype)[0]
    sketch, outputs = Sketch(len(x)), [np.empty(len(x), each) for each in DTYPES if each.kind != "b"]
    for out in outputs:
        sketch.store(out, sketch.op("cast", sketch.load(x), dtype=out.dtype))
    sketch.run(processor)
    for out in outputs:
        defined = (x >= 0) & (x <= 100) if dtype.kind == "f" and out.dtype.kind != "f" else slice(None)
        with np.errstate(all="ignore"):
            assert_array_equal(out[defined], x[defined].astype(out.dtype), str(out.dtype))


def test_bitcasts_and_bools_of_any_byte():
    x = awkward(FLOAT32)
    assert_array_equal(elementwise("bitcast", x, gives=np.uint32), x.view(np.uint32))
    flags = np.arange(256, dtype=np.uint8).view(bool)
    assert_array_equal(elementwise("cast", flags, gives=np.int32), np.arange(256) > 0)


def test_a_product_is_rounded_before_it_is_added():
    x, out = np.full(40, 1 + 2.0**-30), np.empty(40)
    sketch = Sketch(40)
    square = sketch.op("multiply", sketch.load(x), sketch.load(x))
    sketch.store(out, sketch.op("subtract", square, sketch.load(x * x)))
    sketch.run()
    assert not out.any()


@both_widths
@pytest.mark.parametrize("stride", [1, 2, 3, 16, 17, -1, -20])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint16])
def test_tails_stay_inside_their_arrays(dtype, stride, processor):
    for size in [1, 3, 4, 11, 17, 31, 32, 33, 100]:
        x = fenced(np.arange(1, (size - 1) * abs(stride) + 2).astype(dtype))
        out, expected = fenced(np.zeros_like(x)), np.zeros_like(x)
        expected[::stride] = 2 * x[::stride]
        sketch = Sketch(size)
        value = sketch.load(x[::stride])
        sketch.store(out[::stride], sketch.op("add", value, value))
        sketch.run(processor)
        assert_array_equal(out, expected)


@pytest.mark.skipif(not host_processor().has_avx512, reason="needs AVX-512")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize(("m", "k", "n"), [(773, 261, 61), (17, 3, 17), (16, 17, 8)])
def test_products_by_panels_stay_inside_their_arrays(dtype, m, k, n):
    """The largest has two bands of rows, and several panels each way. Whole numbers make the results exact."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (*shape, 2)) @ [1, 1j] for shape in [(m, k), (k, n)])
    a, b = ((each if np.dtype(dtype).kind == "c" else each.real).astype(dtype) for each in (a, b))
    a[-1, -1] = b[0, 0] = np.nan
    expected = a @ b
    for left, right in (fenced(a), fenced(b.T).T), (fenced(a.T).T, fenced(b)):
        out = fenced(np.full((m, n), 7, dtype))
        _by_panels(left, right, out)
        assert_array_equal(out, expected)


@both_widths
@pytest.mark.parametrize("width", [2, 3, 4, 5, 8, 15, 16, 20])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unrolled", [False, True])
def test_transposing_copies(unrolled, dtype, width, processor):
    for rows in 17, 64, 75:
        x = fenced(np.arange(rows * width, dtype=dtype).reshape(rows, width))
        across, back = fenced(np.zeros((width, rows), dtype)), fenced(np.zeros_like(x))
        for source, target in (x, across.T), (across.T, back):
            if unrolled:
                sketch = Sketch(rows)
                for column in range(width):
                    sketch.store(target, sketch.load(source, at=(column,)), at=(column,))
            else:
                sketch = Sketch(width, rows)
                sketch.store(target.T, sketch.load(source.T))
            sketch.run(processor)
            assert_array_equal(target, x)


@both_widths
@pytest.mark.parametrize("size", [3, 45])
@pytest.mark.parametrize("stride", [0, 1, 3, 40])
@pytest.mark.parametrize("loop", [0, 1])
def test_a_false_guard_reads_nothing(loop, stride, size, processor):
    """Whatever lies at or beyond the limit, along one loop, is in unreadable memory."""
    for limit in 0, 2:
        steps = (stride, 0) if loop == 0 else (0, stride)
        memory = fenced(np.arange(1.0, stride + 2))
        start = memory if limit else np.lib.stride_tricks.as_strided(memory[-1:], (2,), (8,))[1:]
        x = np.lib.stride_tricks.as_strided(start, (size, size), [8 * step for step in steps])
        sketch, out, expected = Sketch(size, size), np.empty((size, size)), np.zeros((size, size))
        guard = sketch.op("less", sketch.op("index", dtype=np.int64, attribute=loop), sketch.integer(limit), dtype=bool)
        sketch.store(out, sketch.load(x, guard))
        sketch.run(processor)
        inside = (slice(None),) * loop + (slice(limit),)
        expected[inside] = x[inside]
        assert_array_equal(out, expected)


@both_widths
@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 5, 37), (19, 3, 64), (3, 18, 3), (17, 18, 19), (4, 2, 1)], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_one_kernel_reduces_over_every_set_of_loops(shape, accumulate, processor):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(float)
    every_set = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
    # Alone, a reduction may have its loops reordered.
    for sets in every_set, [(1,)], [(0, 1)], [(0,), (1,)]:
        sketch = Sketch(*shape)
        outputs = [np.full_like(x.sum(axes, keepdims=True), 1000) for axes in sets]
        for out in outputs:
            sketch.store(out, sketch.load(x), "add", accumulate)
        sketch.run(processor)
        for axes, out in zip(sets, outputs, strict=True):
            assert_array_equal(out, x.sum(axes, keepdims=True) + 1000 * accumulate, str(axes))


@both_widths
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i8", "u4", "?"])
def test_each_way_to_combine(dtype, processor):
    rng = np.random.default_rng(0)
    x = (rng.choice([1, 2, -1], (18, 21)) * np.where(np.arange(18) % 2, 1, rng.integers(0, 2, (21, 18))).T).astype(
        dtype
    )
    x[3], x[4] = -abs(x[3].astype(float)).astype(int).astype(dtype) if dtype[0] in "fi" else 1, 1
    if dtype[0] == "f":
        x[5, 20] = x[0, 0] = np.nan
    sketch, results = Sketch(*x.shape), []
    for combine, axis in itertools.product(["add", "multiply", "maximum", "minimum"], [0, 1]):
        expected = getattr(np, combine).reduce(x, axis, x.dtype, keepdims=True)
        results.append((np.empty_like(expected), expected))
        sketch.store(results[-1][0], sketch.load(x), combine)
    sketch.run(processor)
    for found, expected in results:
        assert_array_equal(found, expected)


@both_widths
def test_a_sum_counts_a_value_that_no_loop_changes(processor):
    sketch, out = Sketch(5, 21), np.empty((1, 1))
    sketch.store(out, sketch.constant(2, np.float64), "add")
    sketch.run(processor)
    assert out == 210


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_several_vectors_at_a_time_leave_nothing_out(dtype):
    """These lengths have each mixture of groups of vectors, single vectors and tails."""
    for length in 17, 64, 69, 80, 183:
        x = fenced(np.eye(length, dtype=dtype))  # each position has the peak once
        x[-2, 1] = np.nan
        weights, peaks, total = fenced(np.empty_like(x)), np.empty((length, 1), dtype), np.empty((length, 1))
        sketch = Sketch(*x.shape)
        sketch.store(peaks, loaded := sketch.load(x), "maximum")
        sketch.store(weights, weight := sketch.op("exp", loaded))
        sketch.store(total, sketch.op("cast", weight, dtype=np.float64), "add")
        assert schedule(sketch.kernel(), host_processor()).interleaved > 1 or not host_processor().has_avx512
        sketch.run()
        assert_array_equal(peaks, x.max(1, keepdims=True))
        assert_allclose(weights, np.exp(x), rtol=3e-7)
        assert_allclose(total, weights.sum(1, np.float64, keepdims=True), rtol=1e-13)


def test_kernels_compile_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    except RuntimeError:
        pytest.skip("this build of LLVM has no ARM target")
    module = Module(Processor("aarch64-unknown-linux-gnu", "generic", ("+neon",)))
    for dtype in FLOAT32, FLOAT64:
        x, sketch = np.empty((20, 60), dtype), Sketch(20, 20)
        value = sketch.load(x[:, ::3], sketch.load(np.empty((20, 20), bool)))
        for name in [*instructions.MATHS, "sin"]:
            value = sketch.op(name, value)
        sketch.store(x[:, :1], value, "maximum")
        write_kernel(module, dtype.name, sketch.kernel())
    assert int.from_bytes(object_code(module)[18:20], "little") == 183  # ELF's number for the architecture
