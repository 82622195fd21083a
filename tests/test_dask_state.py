"""What crosses between Dask's driver and its workers besides arrays: closures, errors and warnings."""

import dask.array as da
import distributed
import numpy as np
import pytest

import gradwire
import gradwire.dask

SCALE = 1.0
pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def cluster(address):
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with (
        distributed.Client(n_workers=1, threads_per_worker=2, processes=False, **options) as client,
        gradwire.dask.Cluster(client, address) as cluster,
    ):
        yield cluster


@pytest.fixture
def x():
    return da.arange(4.0, chunks=2)


def imported(w, x):
    return SCALE * np.sum(w * x)


@pytest.mark.parametrize("retrace", [True, False])
def test_each_step_sees_the_closure_as_it_is_then(cluster, x, retrace):
    k = 1.0
    step = cluster.value_and_grad(lambda w, x: k * np.sum(w * x), x, retrace=retrace)
    for k in 1.0, 5.0, 5.0, 1.0:
        assert step(2.0) == (12 * k, 6 * k)


def test_a_change_that_cannot_reach_the_workers_is_told(cluster, x, monkeypatch):
    step = cluster.value_and_grad(imported, x)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    with pytest.warns(RuntimeWarning, match="`SCALE` has changed.*pass it to the step"):
        step(2.0)


def test_copies_of_a_generator_are_told(cluster, x):
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match=r"`rng`.*each block has its own copy.*gradwire\.random"):
        cluster.value_and_grad(lambda w, x: w * np.sum(x) * rng.random(), x)(2.0)


def test_an_error_names_the_file_and_invalid_nan_avoids_it(cluster, x):
    def loss(a, x):
        return np.linalg.inv(a).sum()

    with pytest.raises(gradwire.NotDifferentiableError, match=r"test_dask_state.py, line \d+: return np.linalg.inv"):
        cluster.value_and_grad(loss, x)(np.zeros((2, 2)))
    assert np.isnan(cluster.value_and_grad(loss, x, invalid="nan")(np.zeros((2, 2)))[0])


def test_a_loss_gets_the_error_that_it_handles(cluster, x):
    def loss(t, x):
        try:
            return np.linalg.cholesky(t * np.eye(2)).sum()
        except np.linalg.LinAlgError:
            return t * np.sum(x)

    assert cluster.value_and_grad(loss, x)(-1.0) == (-6, 6)


def test_warnings_come_back_with_the_result(cluster, x):
    def loss(w, x):
        return np.sum(np.sqrt(w) * x) + 1 / (np.ones(1) / 0)[0]

    step = cluster.value_and_grad(loss, x)
    with pytest.warns(RuntimeWarning) as warned:
        step(0.0)
    # This worker shares our process, so only what the step itself has repeated shows that they crossed.
    repeated = {(category, place.file) for category, place in step._warnings._given}
    assert repeated == {(RuntimeWarning, __file__), (gradwire.NonFiniteGradientWarning, __file__)}
    assert any("(sqrt)" in str(each.message) for each in warned)
