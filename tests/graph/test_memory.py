"""A compiled loss takes no more memory on the CPU than it is budgeted."""

import numpy as np
import pytest

from gradwire_graph.graph import as_step
from gradwire_graph.ops.linalg import SolveTriangular
from gradwire_proto.dtypes import COMPLEX64, FLOAT32, INEXACT, contents_of
from gradwire_server.backends.cpu.arenas import Arenas
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import Loader
from gradwire_server.compiler import compile_function, compile_loss
from tests.support.graph_ops import ROWS, GradientRow
from tests.support.graphs import traced, weighted_sum
from tests.support.memory import OBJECT_BYTES, peak_bytes

SIZES = {"many": {"b": 20_000, "n": 3}, "some": {"b": 100, "n": 40}, "large": {"b": 1, "n": 450}}
# SciPy takes these one matrix at a time, and each is slow while memory is being traced.
FEWER = {"expm": 20, "logm": 50, "matrix_routine": 20}
# The rest are slow tests.
QUICK = {"qr", "slogdet", "solve_triangular", "cholesky", "prod", "slice"}


@pytest.fixture(scope="module")
def loader():
    loader = Loader(Pool(3), 64 << 20)
    loader.arenas = Arenas(0)  # memory that was kept from an earlier run would go unseen
    return loader


def run_within_budget(loader, executable, arrays):
    program, inputs, outputs = loader.load(executable), [contents_of(array) for array in arrays], []
    budget = program.peak_bytes + sum(spec.nbytes for spec in executable.outputs)
    assert peak_bytes(lambda: outputs.extend(program.run(inputs, lambda: None))) <= budget + OBJECT_BYTES
    return [np.ndarray(spec.shape, spec.dtype, each) for spec, each in zip(executable.outputs, outputs, strict=True)]


def cases():
    """The tests of the memory of calls have the gradient ops."""
    for row in [row for row in ROWS if not isinstance(row, GradientRow)]:
        for size in SIZES:
            marks = () if row.op in QUICK and size != "some" else pytest.mark.slow
            yield pytest.param(row, size, id=f"{row.op}-{size}", marks=marks)


@pytest.mark.parametrize(("row", "size"), list(cases()))
def test_every_op_stays_within_its_budget(loader, row, size):
    sizes = SIZES[size] | {"b": -(-SIZES[size]["b"] // FEWER.get(row.op, 1))}
    arrays = row.arrays(COMPLEX64 if row.dtypes[0].kind == "c" else FLOAT32, **sizes)
    wrt = [index for index, array in enumerate(arrays) if array.dtype in INEXACT]

    def loss(*nodes):
        results = [node if node.dtype in INEXACT else node.astype(FLOAT32) for node in as_step(row.build(*nodes))]
        return weighted_sum(results, results)

    if row.differentiable:
        executable = compile_loss(traced(loss, arrays), wrt, loader.target)
    else:
        executable = compile_function(traced(row.build, arrays), loader.target)
    run_within_budget(loader, executable, arrays)


def test_a_long_chain_of_solves_with_many_tiny_matrices(loader):
    """Each step has its own codes for matrices that fail, which must be budgeted too."""

    def loss(a, x):
        for _ in range(150):
            x = SolveTriangular(lower=True)(a, x)
        return x.reduce("sum", 0, 1, 2)

    arrays = [np.full((100_000, 1, 1), 1.01, np.float32), np.ones((100_000, 1, 1), np.float32)]
    _, da, dx = run_within_budget(loader, compile_loss(traced(loss, arrays), [0, 1], loader.target), arrays)
    a = float(arrays[0].flat[0])
    np.testing.assert_allclose(da, -150 * a**-151, rtol=1e-5)
    np.testing.assert_allclose(dx, a**-150, rtol=1e-5)
