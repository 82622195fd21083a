"""In-place code gives NumPy's answer, with its aliasing between views, or else an error."""

import random

import numpy as np
import pytest

import gradwire
import gradwire.numpy as gnp

VIEWS = [
    lambda x, rng: x.T,
    lambda x, rng: x[::-1],
    lambda x, rng: x[rng.randrange(len(x)) :],
    lambda x, rng: x[..., :: rng.choice([2, -2])],
    lambda x, rng: x[rng.randrange(len(x))] if x.ndim > 1 else x[None],
    lambda x, rng: x.reshape(-1),
    lambda x, rng: x.ravel(),
    lambda x, rng: x.reshape(x.shape[::-1]),
    lambda x, rng: np.atleast_1d(x.squeeze()),
    lambda x, rng: np.array_split(x, min(2, len(x)))[-1],
    lambda x, rng: x.real,
    lambda x, rng: gnp.ascontiguousarray(x),
    lambda x, rng: gnp.asarray(x, order="F"),
    lambda x, rng: np.diff(x, 0),
    lambda x, rng: gnp.asarray(x),
    lambda x, rng: x.astype(float, copy=False),
    lambda x, rng: np.einsum("i...->...i", x),
    # These look like views, but are new arrays.
    lambda x, rng: x.copy(),
    lambda x, rng: +x,
    lambda x, rng: x[[0, -1]],
    lambda x, rng: np.concatenate([x]),
    lambda x, rng: x.flatten(),
    lambda x, rng: np.sum(x, axis=()),
]


def add(x, value, rng):
    x += value


def store(x, value, rng):
    x[rng.randrange(len(x))] = value


def scale_a_part(x, value, rng):
    x[..., rng.randrange(x.shape[-1])] *= value


def shift(x, value, rng):
    x[1:] = x[:-1]


def store_by_mask(x, value, rng):
    x[x > value] = -value


def add_by_indices(x, value, rng):
    x[[0, -1, 0]] += value


def by_out(x, value, rng):
    np.multiply(x[::-1], value, out=x)


def sort(x, value, rng):
    x.sort()


def random_edits(seed):
    def program(start):
        rng, arrays = random.Random(seed), [start.copy()]
        for _ in range(14):
            x, other = rng.choice(arrays), rng.choice(arrays)
            if rng.random() < 0.5:
                arrays.append(rng.choice(VIEWS)(x, rng))
            else:
                edit = rng.choice([add, store, scale_a_part, shift, store_by_mask, add_by_indices, by_out, sort])
                edit(x, np.sin(other[(-1,) * other.ndim]), rng)
        return arrays

    return program


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)], ids=str)
def test_random_views_and_edits(local, seeds):
    start, refused = np.random.default_rng(0).standard_normal((4, 3, 2)), []
    for seed in seeds:
        try:
            got = local.function(random_edits(seed))(start)
        except gradwire.UntraceableError as error:
            refused.append(str(error))
            continue
        for ours, right in zip(got, random_edits(seed)(start), strict=True):
            np.testing.assert_allclose(ours, right, rtol=1e-12, atol=1e-12, strict=True, err_msg=f"seed {seed}")
    assert len(refused) < len(seeds) / 3
    assert all("may share its elements" in each for each in refused)


def test_gradients_pass_through_edits_of_views(target):
    def loss(w):
        a = gnp.zeros((3, 3))
        row, column = a[1], a.T[2]
        row += w
        column *= w
        np.fill_diagonal(a[::-1], w[0] ** 2)
        np.exp(a, out=a, where=a > 3)
        return np.sum(a * np.arange(9).reshape(3, 3)) + row[2]

    w = np.array([1.0, 2, 3])
    value, gradient = target.client.value_and_grad(loss)(w)
    assert value == pytest.approx(loss(w))
    np.testing.assert_allclose(gradient, [27, 18 * np.exp(6), 12 * np.exp(6)])


@pytest.mark.parametrize("axis", [0, 1])
def test_filling_an_array_piece_by_piece_takes_linear_work(local, axis):
    def recurrence(x, n):
        rows = np.moveaxis(gnp.zeros((n, n)), axis, 0)
        for i in range(1, n):
            rows[i] = np.sin(rows[i - 1] + x)
            rows[i, 0] += 1
        return rows.sum()

    for n in 100, 400:
        assert local.function(recurrence)(np.ones(n), n) == pytest.approx(recurrence(np.ones(n), n))
    small, large = (
        sum(step[0].spec.size for step in graph.steps) / n**2 for graph, n in zip(local.graphs, (100, 400), strict=True)
    )
    assert large < 1.1 * small
    assert len(local.graphs[1].steps) < 4.1 * len(local.graphs[0].steps)


def test_a_scalar_is_never_changed_but_an_array_of_no_dimensions_is(local):
    def both(x):
        scalar, array = x[0], gnp.array(x[0])
        kept = scalar, array
        scalar += 1
        array += 1
        return kept

    assert local.function(both)(np.ones(1)) == both(np.ones(1)) == (1, 2)


def test_an_array_may_be_edited_inside_the_transform_that_made_it_and_no_other(local):
    def inside(row):
        row = row.copy()
        row[0] = row[1] ** 2
        return row.sum()

    def outside(x):
        totals = gnp.zeros(2)
        return gradwire.vmap(totals.__iadd__)(x)

    x = np.array([[1.0, 2], [3, 4]])
    assert local.function(gradwire.vmap(gradwire.grad(inside)))(x).tolist() == [[0, 5], [0, 9]]
    with pytest.raises(gradwire.UntraceableError, match="from outside a transform cannot be edited"):
        local.function(outside)(x)
