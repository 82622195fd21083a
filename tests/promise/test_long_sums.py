"""Long sums of equal terms in single and half precision, which drift by per cents if they are added in order."""

import ml_dtypes
import numpy as np
import pytest

import gradwire
import gradwire.numpy as gnp

TERMS = 200_000
TENTH = float(np.float32(0.1))
DTYPES = [np.float32, np.complex64, np.float16, ml_dtypes.bfloat16]


def assert_rounded_once(found, right):
    np.testing.assert_allclose(found.astype(complex), right, rtol=2 * float(ml_dtypes.finfo(found.dtype).eps))


def test_every_way_to_scatter(target):
    """Into a table with few rows, with about as many as there are terms, and with far more."""
    terms, index = np.full(TERMS, 0.1, np.float32), np.where(np.arange(TERMS) % 4, 2, -1)

    def scatters(terms, index):
        def added_at(length):
            np.add.at(table := gnp.zeros(length, np.float32), index, terms)
            return table

        def gradient(length):
            return gradwire.grad(lambda table: np.sum(table[index] * terms))(gnp.zeros(length, np.float32))

        tables = [way(length) for way in (added_at, gradient) for length in (5, TERMS, 3 * TERMS)]
        return [np.stack([table[2], table[-1], np.count_nonzero(table).astype(np.float32)]) for table in tables]

    for found in target.client.function(scatters)(terms, index):
        assert_rounded_once(found, [0.75 * TERMS * TENTH, 0.25 * TERMS * TENTH, 2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_table_gets_each_of_its_rows(client, dtype):
    rng = np.random.default_rng(0)
    index, terms = rng.integers(0, 90, (2, 40, 50)) ** 2, rng.random((2, 40, 50, 3)).astype(dtype)
    right = np.zeros((2, 9000, 3), complex)
    np.add.at(right, (np.arange(2)[:, None, None], index), terms.astype(complex))

    def gradient(index, terms):
        return gradwire.vjp(lambda table: table[index], gnp.zeros((9000, 3), dtype))[1](terms)[0]

    assert_rounded_once(client.function(gradwire.vmap(gradient))(index, terms), right)


def test_cumsum_and_its_derivatives(target):
    x = np.full(TERMS, 0.1, np.float32)

    def everything(w, x):
        def mean(w):
            return np.cumsum(x * w).mean()

        return *gradwire.jvp(mean, (w,), (w,)), gradwire.grad(mean)(w)

    for found in target.client.function(everything)(np.float32(1), x):
        assert_rounded_once(found, TENTH * (TERMS + 1) / 2)


def test_a_long_cumsum_that_overflows_stays_infinite(client):
    x = np.zeros(3000, np.float32)
    x[5:8] = 3e38, 3e38, -3e38
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(client.function(np.cumsum)(x), np.cumsum(x))


def _shared(w, x):
    return gradwire.scan(lambda _, each: (None, np.sum(w * each)), None, x)[1].sum()


def _carried(w, x):
    return gradwire.scan(lambda w, each: (w, np.sum(w * each)), w, x)[1].sum()


def _totalled(w, x):
    return gradwire.scan(lambda total, each: (total - np.sum(-w * each), None), np.float32(0), x)[0]


def _for_each_item(w, x):
    def series(x):
        return gradwire.scan(lambda total, each: (total + w * each, None), np.float32(0), x)[0]

    return gradwire.vmap(series)(x.reshape(20, -1)).sum()


def _on_some_turns(w, x):
    def turn(total, each):
        return gradwire.cond(each > 0, lambda: total + w * each, lambda: total), None

    return gradwire.scan(turn, np.float32(0), x)[0]


def _nested(w, x):
    def row(total, terms):
        return gradwire.scan(lambda total, each: (total + w * each, None), total, terms)[0], None

    return gradwire.scan(row, np.float32(0), x.reshape(-1, 10))[0]


def test_a_value_that_the_turns_of_a_scan_share(target):
    def derivatives(w, x):
        kinds = _shared, _carried, _totalled, _for_each_item, _on_some_turns, _nested
        losses = [lambda w, loss=loss: loss(w, x) for loss in kinds]
        return [[gradwire.grad(loss)(w), gradwire.jvp(loss, (w,), (w,))[1]] for loss in losses]

    found = target.client.function(derivatives)(np.float32(1), np.full(TERMS, 0.1, np.float32))
    np.testing.assert_allclose(found, TERMS * TENTH, rtol=1e-6)


def test_a_carry_that_a_turn_reads_is_rounded_as_it_is_locally(client):
    def clock(steps):
        return gradwire.scan(lambda time, step: (time + step, time * 2), np.float32(0), steps)[1]

    steps = np.full(2000, 0.1, np.float32)
    np.testing.assert_array_equal(client.function(clock)(steps), clock(steps))
