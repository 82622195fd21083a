"""Seeded random shapes, axes and dtypes, against PyTorch and against what must hold of any gradient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradwire_proto import dtypes
from tests.support import exact, samples
from tests.support.oracle import Problem, assert_close
from tests.support.table import TABLE

batches = st.lists(st.integers(0, 4), max_size=2).map(tuple)
sides = st.integers(1, 14) | st.integers(30, 50)


@st.composite
def reductions(draw):
    shape = draw(
        arrays.array_shapes(min_dims=0, max_dims=5, max_side=5) | arrays.array_shapes(max_dims=2, max_side=150)
    )
    axis = draw(st.none() | arrays.valid_tuple_axes(len(shape)))
    return samples.reduce_sample(draw(st.sampled_from(list(samples.REDUCERS))), shape, axis, draw(st.booleans()))


@st.composite
def diagonals(draw):
    batch, n = draw(batches), draw(st.integers(1, 6))
    item = draw(st.tuples(st.integers(1, 30), st.just(n)) | st.sampled_from([(n, n, n), (n, n, n, n)]))
    return samples.fill_diagonal_sample(batch + item, draw(st.integers(-7, 7)), draw(st.booleans()), len(batch))


def samples_of(op):
    """Two calls take more shapes than stacks of matrices."""
    matrices = st.builds(TABLE[op].forms, batches, sides, sides).flatmap(st.sampled_from)
    return {"reduce_grad": reductions(), "fill_diagonal_grad": diagonals()}.get(op, matrices)


each_op = pytest.mark.parametrize("op", TABLE)


@each_op
@pytest.mark.parametrize("examples", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_random_calls_match_pytorch(target, op, examples):
    """Nearly every example is a new program."""

    @settings(max_examples=examples)
    @given(samples_of(op), st.data())
    def check(sample, data):
        problem = Problem(sample, data.draw(st.sampled_from(sample.dtypes)))
        assert_close(getattr(target.client, op)(**problem.arguments()), problem.by_torch(), problem.dtype)

    check()


@each_op
@settings(max_examples=10)
@given(data=st.data())
@pytest.mark.slow
def test_calls_in_flight_together_each_get_their_own_gradient(target, op, data):
    sample = data.draw(samples_of(op))
    problems = [Problem(sample, dtypes.FLOAT64, seed) for seed in range(6)]
    futures = [getattr(target.client, op).future(**problem.arguments()) for problem in problems]
    for problem, future in zip(problems, futures, strict=True):
        assert_close(future.result(), problem.by_torch(), dtypes.FLOAT64)


@given(
    x=arrays.arrays(st.sampled_from("efd"), st.sampled_from([(1, 2), (3, 40), (17, 17)])),
    kind=st.sampled_from(list(samples.REDUCERS)),
    axis=st.integers(0, 1),
)
def test_any_floats_at_all_give_what_exact_arithmetic_gives(target, x, kind, axis):
    """Zeros, ties, subnormals, huge values, infinities and NaNs."""
    g = np.ones(x.shape[1 - axis], x.dtype)
    right = exact.reduce_grad(kind, x, g, axis)
    info = np.finfo(x.dtype)
    tolerance = max(info.eps, 100 * dtypes.epsilon(dtypes.compute_dtype(x.dtype)))
    dx = target.client.reduce_grad(kind, x, g, axis=axis)
    np.testing.assert_allclose(dx, right, rtol=tolerance, atol=2 * info.smallest_subnormal)
