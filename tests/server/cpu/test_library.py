"""The CPU's matrix routines, on each of their paths: many tiny matrices, small ones, and large blocked ones."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from threadpoolctl import threadpool_limits

from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu import library
from gradwire_server.backends.cpu.library.parallel import TaskGraph
from gradwire_server.backends.cpu.pool import Pool

pytestmark = pytest.mark.filterwarnings("error")

POOL = Pool(3)
every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
every_size = pytest.mark.parametrize(("count", "n"), [(1, 1), (40, 1), (100, 5), (3, 9), (40, 50), (2, 300), (1, 530)])
every_path = pytest.mark.parametrize(("count", "n"), [(100, 5), (3, 9), (3, 390)])


@pytest.fixture(autouse=True, scope="module")
def _serial_blas():
    with threadpool_limits(1, user_api="blas"):
        yield


def random(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def positive(count, n, dtype):
    a = random((count, n, n), dtype)
    return a @ adjoint_of(a) / n + np.eye(n, dtype=dtype)


def adjoint_of(a):
    return a.conj().swapaxes(1, 2)


def junk(shape, dtype):
    return np.full(shape, -7 if np.dtype(dtype).kind == "i" else np.nan, dtype)


def outputs_of(name, *inputs):
    a, last = inputs[0], inputs[-1]
    count, m, n = a.shape
    faults = junk(count, "int32")
    if name == "matmul":
        return [junk((count, m, last.shape[2]), a.dtype)]
    if name == "lu":
        return [junk(a.shape, a.dtype), junk((count, n), "int32"), junk(count, a.dtype), faults]
    if name == "cholesky":
        return [junk(a.shape, a.dtype), faults]
    if name == "qr":
        return [junk((count, m, min(m, n)), a.dtype), junk((count, min(m, n), n), a.dtype)]
    return [junk(a.shape if name.endswith("inverse") else last.shape, a.dtype)]


def run(name, *inputs, **options):
    outputs, before = outputs_of(name, *inputs), [a.copy() for a in inputs]
    getattr(library, name)(POOL, *inputs, *outputs, **options)
    assert all(np.array_equal(a, b, equal_nan=True) for a, b in zip(inputs, before, strict=True))
    return outputs if len(outputs) > 1 else outputs[0]


def assert_product(a, b, expected, roundings=8):
    """a b is as expected, to within a few roundings of the operands' norms. That is what backward stability means."""
    eps, wide = np.finfo(expected.dtype).eps, np.promote_types(expected.dtype, "float64")
    a, b = a.astype(wide), b.astype(wide)
    error, size_a, size_b = (np.linalg.norm(x, axis=(1, 2)) for x in (a @ b - expected, a, b))
    assert (error <= roundings * eps * size_a * size_b).all()


def assert_lu(a, packed, order):
    n = a.shape[1]
    assert (np.sort(order) == np.arange(n)).all()
    assert np.abs(np.tril(packed, -1)).max() <= 1.5  # complex pivots are chosen by |re| + |im|
    assert_product(np.tril(packed, -1) + np.eye(n), np.triu(packed), np.take_along_axis(a, order[..., None], 1))


def identities(a):
    return np.broadcast_to(np.eye(a.shape[1], dtype=a.dtype), a.shape)


LAYOUTS = {
    "plain": lambda a: a,
    "transposed": lambda a: a.swapaxes(1, 2).copy().swapaxes(1, 2),
    "spaced": lambda a: a.repeat(2, axis=2)[:, :, ::2],
    "reversed": lambda a: a[:, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1, :1], a.shape),
}


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (9000, 2, 3, 2), (2, 130, 150, 170), (1, 900, 950, 1), (1, 1, 950, 900), (1, 600, 1, 700),
     (1, 3, 200_001, 2), (30, 9, 2500, 8), (2, 300, 270, 90)],
)  # fmt: skip
def test_matmul_takes_any_strides(sizes, dtype):
    count, m, k, n = sizes
    left, right = random((count, m, k), dtype), random((count, k, n), dtype, 1)
    for layout in LAYOUTS.values():
        a, b = layout(left), layout(right)
        assert_product(a, b, run("matmul", a, b), roundings=16)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 3), (3, 2)])
def test_a_long_sum_keeps_its_digits_in_single_precision(m, n):
    k = 2_000_000
    out = run("matmul", np.full((1, m, k), 0.1, "float32"), np.ones((1, k, n), "float32"))
    np.testing.assert_allclose(out, k / 10, rtol=4e-6)


@every_dtype
@every_size
def test_lu_and_what_follows_from_it(count, n, dtype):
    a = random((count, n, n), dtype)
    packed, order, sign, faults = run("lu", a)
    assert_lu(a, packed, order)
    assert (sign == np.linalg.det(np.eye(n)[order])).all()
    assert not faults.any()
    inverse = run("lu_inverse", packed, order)
    assert_product(inverse, a, identities(a))
    for k, adjoint in itertools.product([1, 3, 130], [False, True]):
        b = random((count, n, k), dtype, 1)
        assert_product(adjoint_of(a) if adjoint else a, run("lu_solve", packed, order, b, adjoint=adjoint), b)


@every_dtype
@every_path
def test_lu_of_singular_and_non_finite_matrices(count, n, dtype):
    a = random((count, n, n), dtype)
    a[0, :, n // 2] = a[0, :, -1] = 0
    a[1, 0, -1], a[2, -1, 1] = np.inf, np.nan
    packed, order, _, faults = run("lu", a)
    assert faults.tolist() == [n // 2 + 1] + [0] * (count - 1)
    assert np.isnan(packed[1:3]).all()
    assert (np.sort(order) == np.arange(n)).all()
    finite = [0, *range(3, count)]
    assert_lu(a[finite], packed[finite], order[finite])
    for result in run("lu_inverse", packed, order), run("lu_solve", packed, order, np.ones_like(a), adjoint=False):
        assert np.isfinite(result).all(axis=(1, 2)).tolist() == [False] * 3 + [True] * (count - 3)


@every_dtype
@every_path
def test_subnormal_pivots_are_divided_by(count, n, dtype):
    small = np.finfo(dtype).tiny / 64
    a = random((count, n, n), dtype)
    a[:, :, 0] = small
    a[:, 2, 0] = 2 * small
    packed, order, _, faults = run("lu", a)
    assert not faults.any()
    assert (packed[:, 1:, 0] == 0.5).all()
    assert_lu(a, packed, order)
    t = identities(a) * small
    for k in 1, 2:
        b = np.full((count, n, k), 3 * small, dtype)
        assert (run("substitute", t, b, lower=True, adjoint=False, unit=False) == 3).all()


@every_dtype
@every_size
def test_cholesky_and_its_inverse(count, n, dtype):
    a = positive(count, n, dtype)
    factor, faults = run("cholesky", np.where(np.tri(n, dtype=bool), a, np.nan))
    assert not faults.any()
    assert not np.triu(factor, 1).any()
    assert_product(factor, adjoint_of(factor), a)
    inverse = run("cholesky_inverse", factor)
    assert (inverse == adjoint_of(inverse)).all()
    assert_product(inverse, a, identities(a))


@every_dtype
@every_path
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_cholesky_of_indefinite_and_non_finite_matrices(count, n, dtype, bad):
    a = positive(count, n, dtype)
    a[0, n // 2, n // 2] = a[0, -1, -1] = -1
    a[0, 0, -1] = a[1, -1, 0] = a[2, 1, 1] = bad
    factor, faults = run("cholesky", a)
    assert faults.tolist() == [n // 2 + 1] + [0] * (count - 1)
    assert np.isnan(factor[:3]).all()
    assert np.isfinite(run("cholesky_inverse", factor)).all(axis=(1, 2)).tolist() == [False] * 3 + [True] * (count - 3)


@pytest.mark.parametrize("noise", [1e-1, 1e-3, 1e-6, 1e-11])
def test_ill_conditioned_matrices_are_factorised_stably(noise):
    points = np.linspace(0, 10, 500)
    a = (np.exp(-((points[:, None] - points) ** 2)) + noise * np.eye(500))[None]
    factor, faults = run("cholesky", a)
    assert not faults.any()
    assert np.abs(factor @ adjoint_of(factor) - a).max() < 32 * np.finfo(float).eps
    assert_product(run("cholesky_inverse", factor), a, identities(a), roundings=1)
    packed, order, _, _ = run("lu", a)
    assert_lu(a, packed, order)
    assert_product(run("lu_inverse", packed, order), a, identities(a), roundings=1)


def test_an_ill_conditioned_triangle_is_not_inverted():
    t = np.tril(random((1, 300, 300), "float64")) + 2 * np.eye(300)
    b = t @ random((1, 300, 300), "float64", 1)
    assert_product(t, run("substitute", t, b, lower=True, adjoint=False, unit=False), b, roundings=1)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("count", "n", "k"), [(100, 5, 2), (3, 9, 1), (3, 9, 4), (2, 300, 1), (2, 150, 260), (2, 8, 40_000)]
)
def test_substitute_reads_one_triangle(count, n, k, dtype):
    full, b = random((count, n, n), dtype) / n + 2 * np.eye(n, dtype=dtype), random((count, n, k), dtype, 1)
    for lower, adjoint, unit in itertools.product([False, True], repeat=3):
        read = np.tri(n, k=-unit, dtype=bool) if lower else np.tri(n, k=-unit, dtype=bool).T
        t = np.where(read, full, 0) + unit * np.eye(n)
        x = run("substitute", np.where(read, full, np.nan), b, lower=lower, adjoint=adjoint, unit=unit)
        assert_product(adjoint_of(t) if adjoint else t, x, b)
    full[0, 1, 1] = 0
    x = run("substitute", full, b, lower=True, adjoint=False, unit=False)
    assert np.isfinite(x).all(axis=(1, 2)).tolist() == [False] + [True] * (count - 1)


@every_dtype
@pytest.mark.parametrize("shape", [(50, 3, 2), (2, 2, 5), (3, 40, 20), (3, 20, 40), (1, 150, 140), (2, 300, 1)])
@pytest.mark.parametrize("mode", ["economic", "full"])
def test_qr_has_lapacks_factors(shape, mode, dtype):
    a = random(shape, dtype)
    expected = [np.stack(factors) for factors in zip(*[scipy.linalg.qr(item, mode=mode) for item in a], strict=True)]
    q, r = (junk(factor.shape, dtype) for factor in expected)
    library.qr(POOL, a, q, r)
    assert not np.tril(r, -1).any()
    for actual, wanted in zip((q, r), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1000 * np.finfo(dtype).eps)
    a[0, 0, :2] = np.inf
    a[0, 1, 0] = np.nan
    library.qr(POOL, a, q, r)
    assert np.isfinite(r).all(axis=(1, 2)).tolist() == [False] + [True] * (len(a) - 1)


def assert_within_workspace(name, *inputs, **options):
    outputs = outputs_of(name, *inputs)
    bound = library.workspace(name, *[Spec(a.shape, a.dtype) for a in (*inputs, *outputs)], threads=POOL.threads)
    tracemalloc.start()
    try:
        getattr(library, name)(POOL, *inputs, *outputs, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= bound <= 32 << 20, name
    return outputs


@pytest.mark.parametrize(
    ("count", "n", "k", "dtype"),
    [(1_000_000, 1, 1, "float64"), (50_000, 12, 1, "float32"), (9000, 2, 2, "complex128"), (1, 9, 9, "float64"),
     (100, 40, 3, "complex64"), (3, 380, 9, "float64"), (1, 700, 700, "float32"), (2, 3, 200_000, "float64")],
)  # fmt: skip
def test_workspace_bounds_what_is_allocated(count, n, k, dtype):
    a, b = positive(count, n, dtype), random((count, n, k), dtype)
    packed, order, _, _ = assert_within_workspace("lu", a)
    factor, _ = assert_within_workspace("cholesky", a)
    assert_within_workspace("lu_inverse", packed, order)
    assert_within_workspace("cholesky_inverse", factor)
    for adjoint in False, True:
        assert_within_workspace("lu_solve", packed, order, b, adjoint=adjoint)
    assert_within_workspace("substitute", factor, b, lower=True, adjoint=True, unit=False)
    assert_within_workspace("qr", b)
    assert_within_workspace("matmul", a[:, ::-1], b[:, :, ::-1])
    assert_within_workspace("matmul", b, b.swapaxes(1, 2))


@pytest.mark.parametrize(("count", "n"), [(20_000, 3), (100, 40), (1, 520)])
@pytest.mark.parametrize("scale", [1e-310, np.nan])
def test_workspace_holds_for_special_values(count, n, scale):
    a = random((count, n, n), "complex128") * scale
    assert_within_workspace("lu", a)
    assert_within_workspace("cholesky", a)
    assert_within_workspace("substitute", a, a[:, :, :9].copy(), lower=True, adjoint=True, unit=False)


def test_a_failed_task_ends_its_graph():
    def fail():
        raise MemoryError

    graph, ran = TaskGraph(), []
    graph.add(fail, writes=[0])
    graph.add(lambda: ran.append(True), reads=[0], writes=[1])
    with pytest.raises(MemoryError):
        graph.run(POOL, POOL.threads)
    assert not ran
