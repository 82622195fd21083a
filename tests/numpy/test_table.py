"""Every function's value and dtype against NumPy or SciPy, and its derivatives against finite differences."""

import zlib

import numpy as np
import pytest

import gradwire
import gradwire.numpy
from gradwire._trace.trees import flatten
from tests.support.functions import ROWS, SHAPE
from tests.support.oracle import wide
from tests.support.samples import normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
STEP = 1e-6


def leaves(row):
    return lambda a, b: flatten(row.code(a, b))[0]


def random(dtype, seed, count=2, shape=SHAPE):
    rng = np.random.default_rng(seed)
    return [normal(rng, shape, np.dtype(dtype)).astype(dtype) for _ in range(count)]


def check(client, row, dtype):
    """One call brings the values, a derivative in forward mode, and one in reverse."""
    function, arrays, changes = leaves(row), random(dtype, 1), random(dtype, 2)
    right = [*map(np.asarray, function(*arrays))]
    smooth = [index for index, y in enumerate(right) if y.dtype.kind in "fc"]
    weights = [np.where(np.isfinite(y), *random(y.dtype, 3, 1, y.shape), 0) for y in map(right.__getitem__, smooth)]

    def everything(a, b, da, db):
        def inexact(a, b):
            results = function(a, b)
            return [results[index] for index in smooth]

        return function(a, b), gradwire.jvp(inexact, (a, b), (da, db))[1], gradwire.vjp(inexact, a, b)[1](weights)

    values, tangents, gradients = client.function(everything)(*arrays, *changes)
    tolerance = 2000 * np.finfo(dtype).eps
    for got, expected in zip(values, right, strict=True):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
    ahead, behind = (
        function(*[wide(x) + step * wide(dx) for x, dx in zip(arrays, changes, strict=True)]) for step in (STEP, -STEP)
    )
    total, size, slack = 0, 1, max(tolerance, 1e-6)
    for index, tangent, weight in zip(smooth, tangents, weights, strict=True):
        finite = np.isfinite(right[index])
        slope = (np.asarray(ahead[index]) - behind[index])[finite] / (2 * STEP)
        np.testing.assert_allclose(tangent[finite], slope, rtol=slack, atol=slack * np.abs(slope).max(initial=1))
        total += np.vdot(weight[finite], tangent[finite]).real
        size += np.linalg.norm(tangent[finite])
    in_reverse = sum(np.vdot(g, dx).real for g, dx in zip(gradients, changes, strict=True))
    assert in_reverse == pytest.approx(total, rel=0, abs=float(tolerance * size))
    assert [g.dtype for g in gradients] == [dtype] * 2


def dtypes_of(row):
    return [dtype for dtype in "dDfF" if (row.complex or dtype in "df") and (row.single or dtype in "dD")]


def case(row, dtype, *more, is_quick, marks=()):
    name = "-".join([*more, row.names[0], dtype])
    return pytest.param(*more, row, dtype, id=name, marks=[*marks, *([] if is_quick else [pytest.mark.slow])])


@pytest.mark.parametrize(
    ("row", "dtype"), [case(row, dtype, is_quick=dtype == "d") for row in ROWS for dtype in dtypes_of(row)]
)
def test_by_the_reference_evaluator(local, row, dtype):
    check(local, row, dtype)


def compiled_cases():
    """The rows take the dtypes in turn. Linear algebra has library routines for each, so the CPU runs it in all."""
    for index, row in enumerate(ROWS):
        allowed, is_quick = dtypes_of(row), index % 8 == 0
        own = allowed[zlib.crc32(row.names[0].encode()) % len(allowed)]
        double = "D" if own in "DF" else "d"
        for dtype in allowed if "linalg" in row.names[0] else sorted({own, double}):
            yield case(row, dtype, "cpu", is_quick=is_quick and dtype == own)
        yield case(row, own, "cuda", is_quick=False, marks=[pytest.mark.cuda])


@pytest.mark.parametrize(("target", "row", "dtype"), list(compiled_cases()), indirect=["target"])
def test_compiled(target, row, dtype):
    check(target.client, row, dtype)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.needs_values], ids=lambda row: row.names[0])
def test_under_vmap(local, row):
    (a, other), b = random("d", 1), random("d", 2)[0]
    got = local.function(gradwire.vmap(leaves(row), (0, None)))(np.stack([a, other]), b)
    for stack, *items in zip(got, leaves(row)(a, b), leaves(row)(other, b), strict=True):
        np.testing.assert_allclose(stack, items, rtol=1e-11, atol=1e-11)
