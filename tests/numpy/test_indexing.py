"""Reading and writing by every kind of index, against NumPy."""

import itertools
import math

import numpy as np
import pytest

import gradwire
import gradwire.numpy as gnp
from tests.support.servers import serving

BASIC = [0, np.int8(-1), np.array(1), None, ..., *np.s_[:, ::-1, 1:, 9:, -9::-1, ::-2, 2:0:-1, :1:5]]
ADVANCED = [[0, -1, 0], np.array([[1], [0]], np.uint8), [], [7], True, False, [True, False], np.eye(2, 3, dtype=bool)]


def check(local, shape, index):
    x = np.arange(math.prod(shape), dtype=float).reshape(shape)

    def read_and_write(x):
        edited = x.copy()
        edited[index] = -1 - x[index]
        return x[index], edited

    try:
        right = read_and_write(x)
    except IndexError:
        with pytest.raises(IndexError) as caught:
            local.function(read_and_write)(x)
        assert isinstance(caught.value, gradwire.GradwireError)
    else:
        for got, expected in zip(local.function(read_and_write)(x), right, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True, err_msg=repr(index))


@pytest.mark.parametrize("shape", [(4, 1, 3), (2, 0, 5)])
def test_basic_indices(local, shape):
    for index in [*BASIC, *itertools.product(BASIC, repeat=2), *itertools.product(BASIC[3:8], repeat=3)]:
        check(local, shape, index)


@pytest.mark.parametrize("shape", [(3, 4, 2), (3, 3, 4, 2), (4, 4, 2)])
def test_an_index_that_counts_the_rows(local, shape):
    """It becomes a lookup within each row, if it really counts all of them in order."""
    rows, labels = np.arange(3), np.array([2, -1, 0])
    for first in rows, rows[:, None], rows[None], rows[::-1]:
        for others in (labels,), (labels[:, None],), (1,), (labels, 1), (slice(None), labels % 2), (labels + 9,):
            check(local, shape, (first, *others))
            check(local, shape, (slice(None), first, *others))
    x = np.random.default_rng(0).standard_normal(shape)
    traced = local.function(lambda x, labels: x[np.arange(3, like=x), labels])
    np.testing.assert_array_equal(traced(x, labels), x[rows, labels], strict=True)


@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 2, 2, 3)])
def test_arrays_and_masks_among_other_indices(local, shape):
    parts = [*ADVANCED, 1, None, ..., slice(None, None, -1)]
    for index in [*ADVANCED, *itertools.product(parts, repeat=2), *itertools.product(parts[:2] + parts[-4:], repeat=3)]:
        check(local, shape, index)


@pytest.mark.parametrize("dtype", ["f", "D"])
@pytest.mark.parametrize(("rows", "width", "picks"), [(5, (), 7), (3, (40,), 50_000), (20_000, (3, 2), 30_000)])
def test_repeated_indices_add_their_gradients(target, dtype, rows, width, picks):
    rng = np.random.default_rng(0)
    table, weights = rng.integers(-4, 5, (rows, *width)).astype(dtype), rng.integers(-2, 3, (picks, *width))
    index, right = rng.integers(-rows, rows, picks), np.zeros_like(table)
    np.add.at(right, index, weights)
    value, gradient = target.client.value_and_grad(lambda t, i, w: (t[i] * w).real.sum())(table, index, weights)
    assert value == (table[index] * weights).real.sum()
    np.testing.assert_array_equal(gradient, right, strict=True)


def test_sums_by_group(target):
    def by_group(x, groups):
        totals = gnp.zeros(4)
        np.add.at(totals, groups, x)
        return totals, np.bincount(groups, x, minlength=4), np.bincount(groups)

    x, groups = np.arange(1.0, 6), np.array([2, 0, 2, 2, 1])
    results = target.client.function(by_group)(x, groups)
    assert [each.tolist() for each in results] == [[2, 5, 8, 0], [2, 5, 8, 0], [1, 1, 3]]


def test_of_several_writes_to_one_element_the_last_counts(target):
    def loss(values, index):
        x = gnp.ones(3)
        x[index] = values
        return x @ [1, 10, 100]

    value, gradient = target.client.value_and_grad(loss)(np.array([2.0, 3, 4]), np.array([1, 2, 1]))
    assert (value, gradient.tolist()) == (341, [0, 100, 10])


@pytest.mark.parametrize("stray", [3, -4, 2**40])
@pytest.mark.parametrize("read", [lambda x, i: x[i], np.take, lambda x, i: np.take_along_axis(x, i, 0)])
def test_an_index_out_of_range_is_an_index_error_and_ours(target, read, stray):
    step = target.client.grad(lambda x, i: read(x, i).sum())
    with pytest.raises(IndexError, match=r"out of bounds for an axis with size 3\n  at .*test_indexing") as caught:
        step(np.ones(3), np.array([0, stray]))
    assert isinstance(caught.value, gradwire.OutOfRangeError)
    assert step(np.ones(3), np.array([0, -3])).tolist() == [2, 0, 0]


def test_a_minibatch_takes_work_for_its_own_rows_alone(cpu_backend):
    data = np.random.default_rng(0).standard_normal((200_000, 20))
    with serving(cpu_backend, max_call_work=10**6) as server, gradwire.Client(server.address) as client:
        step, held, w = client.grad(lambda w, x, rows: np.sum(x[rows] @ w)), client.hold(data), np.ones(20)
        np.testing.assert_allclose(step(w, held, np.array([5, 199_999])), data[5] + data[-1])
        with pytest.raises(gradwire.TooLargeError):
            step(w, held, np.arange(200_000))
