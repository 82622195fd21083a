"""Losses over Dask arrays, with real workers and servers."""

import contextlib
import gc
import os

import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import scipy.optimize
from sklearn.linear_model import LogisticRegression

import gradwire
import gradwire.dask
from tests.support.relay import relay
from tests.support.servers import serving, wait_until

ROWS, COLUMNS, BLOCKS = 80_000, 10, 8


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, COLUMNS))
    return x, 1.0 * (x @ rng.standard_normal(COLUMNS) > rng.logistic(size=ROWS))


def logistic():
    return lambda w, x, y: np.sum(np.logaddexp(0, x @ w) - y * (x @ w))


def servers_of(cluster):
    """The server process of each worker, and a client of it."""
    for pid in cluster.client.run(os.getpid).values():
        for server in psutil.Process(pid).children():
            (port,) = {each.laddr.port for each in server.net_connections() if each.status == "LISTEN"}
            yield server, gradwire.Client(port)


@pytest.mark.slow
def test_a_fit_on_more_than_either_server_holds_survives_a_killed_worker_and_server(data, monkeypatch):
    x, y = data
    nbytes = x.nbytes + y.nbytes
    monkeypatch.setenv("GRADWIRE_MAX_HELD_BYTES", str(int(0.6 * nbytes)))

    def fit(step, after_each=None):
        def penalised(w):
            value, gradient = step(w)
            return (value + w @ w / 2) / ROWS, (gradient + w) / ROWS

        return scipy.optimize.minimize(
            penalised, np.zeros(COLUMNS), jac=True, method="L-BFGS-B", tol=1e-14, callback=after_each
        ).x

    with gradwire.dask.Cluster(device="cpu") as cluster:
        step = cluster.value_and_grad(logistic(), da.from_array(x, (ROWS // BLOCKS, 4)), da.from_array(y, 999))
        w = fit(step)
        right = LogisticRegression(fit_intercept=False, tol=1e-12, max_iter=1000).fit(x, y).coef_[0]
        np.testing.assert_allclose(w, right, atol=1e-6)
        servers, clients = zip(*servers_of(cluster), strict=True)
        usages = [client.describe().usage for client in clients]
        assert [(round(each["held_bytes"] / nbytes, 1), each["held_evictions"]) for each in usages] == [(0.5, 0)] * 2

        victims = [servers[1].parent(), None, servers[0], None]
        disturbed = fit(step, lambda _: victims and (victim := victims.pop()) and victim.kill())
        assert not victims
        np.testing.assert_array_equal(disturbed, w)
        processes = [server for server, _ in servers_of(cluster)]
    assert not psutil.wait_procs(processes, 30)[1]


@pytest.fixture(scope="module")
def dask_client():
    options = {
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "set_as_default": False,
    }
    with distributed.Client(n_workers=1, threads_per_worker=2, **options) as client:
        yield client


@pytest.mark.xdist_group("dask")
def test_an_existing_cluster_sends_each_block_once_to_the_listed_servers(dask_client, cpu_backend, data):
    x, y = data
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(cpu_backend)) for _ in range(2)]
        addresses, traffics = zip(*[stack.enter_context(relay(each.address)) for each in replicas], strict=True)
        cluster = stack.enter_context(gradwire.dask.Cluster(dask_client, addresses))
        step = cluster.value_and_grad(logistic(), da.from_array(x, (4000, -1)), da.from_array(y), retrace=False)
        for w in np.eye(COLUMNS)[:3]:
            value, gradient = step(w)
            assert value == pytest.approx(logistic()(w, x, y), rel=1e-12)
            np.testing.assert_allclose(gradient, (1 / (1 + np.exp(-x @ w)) - y) @ x, rtol=1e-9)
        assert 1 < sum(traffic.nbytes for traffic in traffics) / (x.nbytes + y.nbytes) < 1.04
        step = cluster.value_and_grad(logistic(), da.from_array(x[:5]), da.from_array(y[:5]))
        wait_until(lambda: gc.collect() >= 0 and not any(replica.server.held.nbytes for replica in replicas))
    with pytest.raises(gradwire.InvalidArgumentError, match="is closed"):
        step(w)
    assert dask_client.status == "running"


@pytest.mark.xdist_group("dask")
def test_trees_extra_arguments_and_errors(dask_client, address):
    def loss(p, x, scale):
        return scale * np.sum(p["a"] * x + p["b"]), {"rows": len(x)}

    x = da.arange(10.0, chunks=3)
    with gradwire.dask.Cluster(dask_client, address) as cluster:
        step = cluster.value_and_grad(loss, x[x > 2], has_aux=True)  # the first block is empty
        assert step({"a": 1.0, "b": 0.0}, scale=2.0) == ((84, {"rows": 7}), {"a": 84, "b": 14})
        with pytest.raises(gradwire.NotDifferentiableError, match="singular"):
            cluster.value_and_grad(lambda a, x: np.linalg.inv(a).sum(), x)(np.zeros((2, 2)))
        for arrays, words in [((), "one Dask array"), ((x, np.ones(10)), "1 is a ndarray"), ((x, x[1:]), "has 9 rows")]:
            with pytest.raises(gradwire.InvalidArgumentError, match=words):
                cluster.value_and_grad(loss, *arrays)
