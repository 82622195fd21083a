"""The CPU's code for matrices: copies between layouts, products in blocks, and triangular solves."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from gradwire_graph.graph import apply
from gradwire_graph.ops.factorisations import Substitute
from gradwire_graph.ops.gradients import CholeskyGrad, QrGrad
from gradwire_proto.dtypes import contents_of
from gradwire_server.backends.cpu.codegen import transposes
from gradwire_server.backends.cpu.codegen.processor import Processor, host_processor
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import Loader
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import KernelLaunch
from tests.support.kernels import PROCESSORS

RNG = np.random.default_rng(0)


class WideVectors(Processor):
    """LLVM splits vectors that the host lacks, so this runs the code that is written for AVX-512 on any host."""

    vector_bytes = 64


OTHER_PROCESSORS = {"narrow": PROCESSORS["no-fma"], "wide": WideVectors(*host_processor()[:2], ("+sse2",))}


@pytest.fixture(autouse=True, scope="module")
def _serial_blas():
    with threadpool_limits(1, user_api="blas"):
        yield


def random(shape, dtype):
    values = RNG.standard_normal(shape)
    return (values + 1j * RNG.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def adjoint_of(a):
    return a.conj().swapaxes(-1, -2)


def kernels_of(executable):
    return [launch.kernel for launch in executable.launches() if isinstance(launch, KernelLaunch)]


def transpositions(executable):
    return sum(transposes.sides_of(kernel) is not None for kernel in kernels_of(executable))


def run_on(processor, function, *arrays):
    loader = Loader(Pool(1), 16 << 20, OTHER_PROCESSORS[processor])
    (result,) = loader.load(compile_function(function, loader.target)).run([*map(contents_of, arrays)], lambda: None)
    return np.ndarray(function.outputs[0].shape, function.outputs[0].dtype, result)


@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64"])
@pytest.mark.parametrize("shape", [(37, 37), (3, 19, 19), (403, 403)])
def test_a_transposed_operand_is_copied_in_blocks(loader, traced, run, shape, dtype):
    x = (random(shape, np.promote_types(dtype, "float32")) * 100).astype(dtype)
    executable = compile_function(traced(lambda x: x - x.mT, x), loader.target)
    assert transpositions(executable) == 1
    assert_array_equal(run(executable, x)[0], x - x.swapaxes(-1, -2))


def test_a_copy_that_swaps_complex_parts_is_not_taken_for_a_plain_one(loader, traced, run):
    z = random((20, 30), "complex64")
    executable = compile_function(traced(lambda z: apply("complex", z.imag, z.real).mT, z), loader.target)
    assert_array_equal(run(executable, z)[0], z.imag.T + 1j * z.real.T)


@pytest.mark.parametrize(
    ("count", "m", "k", "n", "dtype"),
    [(99, 8, 8, 8, "float32"), (19, 7, 5, 9, "float64"), (67, 6, 5, 4, "complex64"), (35, 5, 16, 5, "complex128")],
)
def test_small_products_are_packed_and_computed_in_blocks(loader, traced, run, count, m, k, n, dtype):
    """Whole numbers make the result exact. The last tile is shorter than a vector."""
    a, b = (np.round(8 * random(shape, dtype)) for shape in [(count, k, m), (count, k, n)])
    executable = compile_function(traced(lambda a, b: a.mH @ b, a, b), loader.target)
    assert transpositions(executable) >= 2
    assert max(len(kernel.outputs) for kernel in kernels_of(executable)) >= 8
    assert_array_equal(run(executable, a, b)[0], adjoint_of(a) @ b)


@pytest.mark.slow
@pytest.mark.parametrize("processor", OTHER_PROCESSORS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_copies_and_solves_at_other_widths_of_vector(traced, processor, dtype):
    a = np.round(8 * random((45, 6, 6), dtype))
    assert_array_equal(run_on(processor, traced(lambda a: a @ a.mT, a), a), a @ a.swapaxes(1, 2))
    t = np.triu(random((2, 19, 19), dtype)) / 8 + 2 * np.eye(19, dtype=dtype)
    for columns in 1, 37:
        b = random((2, 19, columns), dtype)
        x = run_on(processor, traced(Substitute(lower=False, adjoint=True, unit=False), t, b), t, b)
        assert_allclose(adjoint_of(t) @ x, b, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("order", [2, 17])
def test_complex_pivots_at_both_ends_of_the_range(loader, traced, run, order):
    """A small order is unrolled, and a larger one goes to the generated solve."""
    info = np.finfo("float32")
    sizes = [16 * info.smallest_subnormal, info.tiny, 1e-20, 1, 3, 1e20, info.max / 4]
    pivots = np.array([size * turn for size, turn in itertools.product(sizes, [3 + 1j, -1 + 3j, 2j])], "complex64")
    t = (pivots[:, None, None] * np.eye(order)).astype("complex64")
    b = np.broadcast_to(pivots[:, None, None].conj(), (len(t), order, 1)).copy()
    executable = compile_function(traced(Substitute(lower=True, adjoint=False, unit=False), t, b), loader.target)
    right = b / pivots[:, None, None].astype("complex128")
    assert_allclose(run(executable, t, b)[0], right, rtol=4 * info.eps)


@pytest.mark.parametrize(("n", "dtype"), [(259, "float64"), (131, "complex128")])
def test_a_large_cholesky_gradient_is_taken_by_halves(loader, traced, run, n, dtype):
    a, g = random((n, n), dtype), random((n, n), dtype)
    factor = np.linalg.cholesky(a @ adjoint_of(a) / n + np.eye(n))
    executable = compile_function(traced(CholeskyGrad(), factor, g), loader.target)
    assert all(n not in call.outputs[0].shape for call in executable.launches() if not isinstance(call, KernelLaunch))
    inverse, phi = np.linalg.inv(factor), np.tril(adjoint_of(factor) @ np.tril(g)) * (1 - np.eye(n) / 2)
    s = adjoint_of(inverse) @ phi @ inverse
    unread = np.triu(np.full((n, n), np.nan), 1)
    assert_allclose(run(executable, factor + unread, g + unread)[0], (s + adjoint_of(s)) / 2, atol=1e-12)


@pytest.mark.parametrize(("m", "n", "dtype"), [(257, 257, "float64"), (257, 270, "complex128"), (280, 257, "float64")])
def test_a_large_qr_gradient_is_taken_by_halves(loader, traced, run, m, n, dtype):
    """It must give the slope of the factors along a direction."""
    a, direction = random((m, n), dtype) / 16 + 4 * np.eye(m, n), random((m, n), dtype)
    (q, r), ahead, behind = (np.linalg.qr(a + step * direction) for step in (0, 1e-6, -1e-6))
    arrays = q, r, random(q.shape, dtype), np.triu(random(r.shape, dtype))
    op = QrGrad(given=("q", "r", "q_grad", "r_grad"))
    (gradient,) = run(compile_function(traced(op, *arrays), loader.target), *arrays)
    slope = sum(np.vdot(g, after - before) for g, after, before in zip(arrays[2:], ahead, behind, strict=True)) / 2e-6
    assert_allclose(np.vdot(gradient, direction).real, slope.real, rtol=1e-6)
