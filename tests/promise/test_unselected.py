"""NaN and inf, planted where a random loss does not look, change nothing."""

import functools

import numpy as np
import pytest
import scipy.special

import gradwire

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")
ROWS, COLUMNS = 21, 3

# Each keeps the rows of h apart, and takes positive numbers to positive numbers.
STEPS = [
    lambda h, w: h * w,
    lambda h, w: w / h,
    lambda h, w: h / w + 1,
    lambda h, w: np.sqrt(h + w),
    lambda h, w: np.log1p(h * h),
    lambda h, w: np.exp(-h / (1 + h)),
    lambda h, w: h ** w[0],
    lambda h, w: w ** np.tanh(h),
    lambda h, w: np.sin(h) + 2,
    lambda h, w: np.logaddexp(h, w),
    lambda h, w: np.hypot(h, w),
    lambda h, w: np.maximum(h, w),
    lambda h, w: abs(h + 1j * w),
    lambda h, w: scipy.special.erf(h) + scipy.special.expit(h),
    lambda h, w: h @ np.outer(w, w) / 3,
    lambda h, w: (np.diag(w) @ h.T).T,
    lambda h, w: np.einsum("ij,j,k->ik", h, w, w),
    lambda h, w: h / h.sum(1, keepdims=True),
    lambda h, w: h / h.max(1, keepdims=True) + np.linalg.norm(h, axis=1)[:, None],
    lambda h, w: np.prod(h / (1 + h), 1)[:, None] * w + 1,
    lambda h, w: np.logaddexp.reduce(h, 1)[:, None] + np.std(h * w, 1, keepdims=True) + h,
    lambda h, w: np.cumsum(h, 1)[:, ::-1],
    lambda h, w: np.cumprod(h / (1 + h), 1) + 1,
    lambda h, w: np.sort(h * w, 1),
    lambda h, w: np.concatenate([h[:, 1:], np.log(h[:, :1] + 2)], 1),
    lambda h, w: h.reshape(-1)[::-1].reshape(h.shape)[::-1],
    lambda h, w: h[:, [2, 0, 0]],
]


def _overwritten(h, keep):
    h = h.copy()
    h[~keep] = 0
    return h.sum()


SELECTIONS = [
    lambda h, keep: np.where(keep[:, None], h, 0).sum(),
    lambda h, keep: h[keep].mean(),
    lambda h, keep: np.take(h, np.flatnonzero(keep), 0).sum(),
    lambda h, keep: np.sum(h, where=keep[:, None]),
    lambda h, keep: np.nansum(h + np.where(keep, 0, np.nan)[:, None]),
    lambda h, keep: np.max(np.where(keep, h.sum(1), -np.inf)),
    _overwritten,
]


def _in_a_loop(step, h, w):
    return gradwire.scan(lambda h, _: (step(h, w), None), h, None, length=2)[0]


# Each applies a step on the far side of a border.
BORDERS = [
    _in_a_loop,
    lambda step, h, w: gradwire.scan(lambda _, row: (None, step(row[None], w)[0]), None, h)[1],
    lambda step, h, w: gradwire.scan(lambda _, w: (step(h, w), None), h, np.stack([w, 2 * w]), reverse=True)[0],
    lambda step, h, w: gradwire.cond(w[0] > 1, step, lambda h, w: step(h, 2 * w), h, w),
    lambda step, h, w: gradwire.vmap(lambda h: gradwire.cond(h[0] > 1, step, lambda h, w: h * w, h[None], w)[0])(h),
    lambda step, h, w: gradwire.checkpoint(lambda h, w: _in_a_loop(step, h, w))(h, w),
]


@pytest.mark.parametrize("seed", range(200, 212))
@pytest.mark.slow
def test_across_borders(local, seed):
    check(local, seed, BORDERS)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_compiled(target, seed):
    check(target.client, seed)


@pytest.mark.parametrize("seed", range(100, 160))
def test_op_by_op(local, seed):
    check(local, seed)


def check(client, seed, borders=()):
    rng = np.random.default_rng(seed)
    steps = [STEPS[index] for index in rng.integers(len(STEPS), size=4)]
    if borders:
        steps = [functools.partial(borders[rng.integers(len(borders))], step) for step in steps[:2]]
    select, keep, dtype = SELECTIONS[seed % len(SELECTIONS)], rng.random(ROWS) < 0.6, "fd"[seed % 2]
    w, x = (rng.uniform(0.5, 2, shape).astype(dtype) for shape in (COLUMNS, (ROWS, COLUMNS)))
    planted = np.where(keep[:, None], x, rng.choice([np.nan, np.inf, -np.inf, 0, -1], x.shape)).astype(dtype)

    def loss(w, h):
        for step in steps:
            h = step(h, w)
        return select(h, keep)

    def forward(w, x):
        return gradwire.jvp(loss, (w, x), (np.ones_like(w), np.ones_like(x)))[1]

    tolerance = 1000 * np.finfo(dtype).eps
    for derivative in client.grad(loss, (0, 1)), client.function(lambda w, x: [forward(w, x)]):
        for clean, got in zip(derivative(w, x), derivative(w, planted), strict=True):
            np.testing.assert_allclose(got, clean, rtol=tolerance, atol=tolerance, equal_nan=False)
    assert not client.grad(loss, 1)(w, planted)[~keep].any()
