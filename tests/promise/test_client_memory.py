"""A huge array is built from ops, for the server to judge, or refused at once. It never fills the client's memory."""

import tracemalloc

import numpy
import pytest

import gradwire
import gradwire.numpy as np
from gradwire._functions.function import TracedFunction
from gradwire._trace.recorder import sizes

W, SIDE = numpy.array([1.0, 2, 4]), 10**6
HUGE = SIDE**2


def long(w):
    return np.broadcast_to(w[0], HUGE)


def edited(w, size=HUGE):
    z = np.zeros(size)
    z[0], z[5], z[4:7] = w[0], w[1], z[:3] + w
    return z


@pytest.mark.parametrize(
    "make",
    [
        lambda w: numpy.arange(HUGE, like=w),
        lambda w: np.arange(0, 1, 1 / HUGE),
        lambda w: np.linspace(0, 1, HUGE),
        lambda w: np.pad(w, HUGE, "edge"),
        lambda w: np.pad(long(w), 1, "reflect"),
        lambda w: np.repeat(w, [HUGE, 1, 2]),
        lambda w: np.delete(long(w), 3),
        lambda w: np.insert(long(w), 3, 1.0),
        lambda w: np.triu_indices_from(np.eye(SIDE)),
        lambda w: np.fft.fftfreq(HUGE, w[0]),
        lambda w: np.array_split(w, HUGE),
        lambda w: np.r_[w, 0:HUGE],
        lambda w: np.nonzero(np.ones(HUGE)),
        lambda w: w[0] * numpy.broadcast_to(1.0, HUGE),
        lambda w: w[numpy.broadcast_to(1, HUGE)],
        lambda w: np.eye(SIDE)[numpy.arange(SIDE)[:, None], numpy.arange(SIDE)],
    ],
)
def test_what_the_client_would_have_to_build_is_refused(local, make):
    with pytest.raises(gradwire.TooLargeError, match=r"GiB in the client.*\n  at .*test_client_memory.py.*lambda w"):
        local.grad(lambda w: np.sum(make(w)))(W)


def test_the_rest_is_built_from_ops(local):
    def loss(w):
        row = np.full(SIDE, w[0])
        arrays = np.pad(w, HUGE), np.repeat(w, HUGE), np.tile(w, HUGE), np.resize(w, HUGE), np.kron(row, row)
        arrays += np.eye(SIDE), np.tri(SIDE), np.linspace(0, w[0], HUGE), np.meshgrid(long(w), w)[0], edited(w)
        print(np.ones(HUGE))
        return sum(map(np.sum, (*arrays, numpy.lib.stride_tricks.sliding_window_view(row, SIDE // 2))))

    tracemalloc.start()
    try:
        TracedFunction.of_loss(loss)(local, W)
        assert tracemalloc.get_traced_memory()[1] < 8 * SIDE
    finally:
        tracemalloc.stop()


def test_edits_are_the_same_with_no_room_to_gather_them(local, monkeypatch):
    monkeypatch.setattr(sizes, "_max_bytes", lambda: 100)
    numpy.testing.assert_equal(local.function(edited)(W, 100), edited(W, 100))
