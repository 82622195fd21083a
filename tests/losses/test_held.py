"""Held arrays: sent once, sent again when lost, kept from other tokens, and released."""

import contextlib
import pickle
import sys

import numpy as np
import pytest

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.tensor_cache import TensorCache
from tests.support import wire
from tests.support.cluster import loopback_hosts, name_server
from tests.support.servers import bare_stub, serving, wait_until

X = np.arange(1.0, 10_001).reshape(100, 100)


@pytest.fixture
def uploads(monkeypatch):
    """The key of each tensor that a server of this process has stored."""
    keys, store = [], TensorCache._store
    monkeypatch.setattr(
        TensorCache, "_store", lambda self, owner, key, tensor: keys.append(key) or store(self, owner, key, tensor)
    )
    return keys


@pytest.fixture
def server(formula_backend):
    with serving(formula_backend, max_held_bytes=int(2.5 * X.nbytes)) as running:
        yield running


@pytest.fixture
def client(server):
    with gradwire.Client(server.address) as client:
        yield client


def total(client, held):
    return client.grad(lambda w: np.sum(w * held))(1.0)


def test_a_snapshot_is_sent_once_whatever_uses_it(client, uploads):
    source = X.copy()
    held, source[:] = client.hold(source), 0
    futures = [client.value_and_grad(lambda w, x: np.sum(w * x)).future(1.0, held) for _ in range(30)]
    assert {future.result() for future in futures} == {(X.sum(), X.sum())}
    assert client.grad(lambda w: w * np.trace(held.T[:3] @ held[:, :3] / held.mean()))(1.0) == pytest.approx(
        np.sum(X[:, :3] ** 2) / X.mean()
    )
    np.testing.assert_array_equal(client.grad(lambda x: np.sum(x * held))(held), X)
    np.testing.assert_array_equal(client.inverse_grad.future(np.eye(100), held).result(), -X)
    np.testing.assert_array_equal(client.lu_unpack_grad(held, held), X)
    np.testing.assert_array_equal(client.solve_grad(np.eye(100), held, held)[1], X)
    np.testing.assert_array_equal(client.reduce_grad("sum", client.hold(X), 1.0), np.ones_like(X))
    assert len(uploads) == 1


def test_beside_arguments_and_results_that_go_in_chunks(formula_backend, uploads):
    with serving(formula_backend) as server, gradwire.Client(server.address) as client:
        held, g = client.hold(2 * np.eye(600)), np.arange(360_000.0).reshape(600, 600)
        for _ in range(2):
            np.testing.assert_array_equal(client.inverse_grad(held, g), -4 * g)
            np.testing.assert_array_equal(client.grad(lambda x: np.sum(x * held * g))(g), 2 * np.eye(600) * g)
    assert len(uploads) == 1


def test_outside_a_loss_it_acts_as_a_read_only_array(client):
    held = client.hold(X.astype(">f8"))
    assert (held.shape, held.ndim, len(held), held[0, 1], np.sum(2 * held.T @ held)) == (
        X.shape,
        2,
        100,
        2,
        np.sum(2 * X.T @ X),
    )
    np.testing.assert_array_equal(np.concatenate([held, pickle.loads(pickle.dumps(held))]), np.vstack([X, X]))
    with pytest.raises(ValueError, match="read-only"):
        held += 1
    with pytest.raises(gradwire.InvalidArgumentError, match="hold: array has dtype <U1"):
        client.hold("a")


def test_after_eviction_only_what_was_dropped_is_sent_again(client, uploads):
    a, b, c = (client.hold(scale * X) for scale in (1, 2, 3))
    assert [total(client, held) / X.sum() for held in (a, b, a, c, a, b)] == [1, 2, 1, 3, 1, 2]
    assert uploads == [each._key for each in (a, b, c, b)]
    for _ in range(2):  # together they never fit
        assert client.grad(lambda w: np.sum(w * (a + b + c)))(1.0) == 6 * X.sum()
    with pytest.raises(gradwire.TooLargeError, match=r"limit on held tensors is 200,000 \(--max-held-bytes\)"):
        total(client, client.hold(np.tile(X, 3)))


def test_after_expiry_and_after_a_restart(formula_backend, uploads):
    with serving(formula_backend, hold_seconds=0.1) as first:
        client = gradwire.Client(first.address)
        assert total(client, held := client.hold(X)) == X.sum()
        wait_until(lambda: first.server.tensors.nbytes == 0)
        assert total(client, held) == X.sum()
    with serving(formula_backend, listen=first.address), client:
        assert [total(client, held) for _ in range(3)] == [X.sum()] * 3
    assert len(uploads) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it listens on several loopback addresses")
@pytest.mark.parametrize("found_by", ["list", "dns"])
def test_every_replica_comes_to_hold_it(formula_backend, uploads, found_by):
    hosts = loopback_hosts(2)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(formula_backend, listen=f"{host}:50051")) for host in hosts]
        address = hosts if found_by == "list" else f"dns://{stack.enter_context(name_server(hosts))}/gradwire.test"
        client = stack.enter_context(gradwire.Client(address))
        held = client.hold(X)
        wait_until(lambda: total(client, held) == X.sum() and all(each.server.tensors.nbytes for each in replicas))
        sent = len(uploads)
        assert {total(client, held) for _ in range(20)} == {X.sum()}
    assert len(uploads) == sent


def test_it_is_released_by_close_by_collection_and_with_its_client(server, client):
    tensors, held = server.server.tensors, [client.hold(X) for _ in range(3)]
    total(client, held[0])
    assert tensors.nbytes >= X.nbytes
    held[0].close()
    assert tensors.nbytes == 0
    for call in total, lambda client, closed: client.inverse_grad(closed, X):
        with pytest.raises(gradwire.InvalidArgumentError, match="is closed"):
            call(client, held[0])

    total(client, held.pop())
    wait_until(lambda: tensors.nbytes == 0)
    total(client, held[1])
    client.close()
    assert tensors.nbytes == 0


def test_another_token_can_neither_read_replace_release_nor_crowd_it_out(formula_backend, tmp_path, uploads):
    (tmp_path / "tokens").write_text("mine\ntheirs\n")
    with (
        serving(formula_backend, token_file=tmp_path / "tokens", max_held_bytes=4 * X.nbytes) as server,
        gradwire.Client(server.address, token="mine") as mine,
        gradwire.Client(server.address, token="theirs") as theirs,
        bare_stub(server.address) as stub,
    ):
        held = mine.hold(X)
        assert total(mine, held) == X.sum()

        def ask(token, shape=X.shape, key=held._key, **contents):
            tensor = wire.tensor(gradwire.Spec(shape, "d"), cache_key=key, **contents)
            request = pb.ComputeRequest(calls=[{"fill_diagonal_grad": {"out_grad": tensor}}])
            return stub.Compute(request, metadata=[("authorization", f"Bearer {token}")]).results[0]

        assert (ask("theirs").error.reason, ask("theirs").error.cache_keys) == (pb.REASON_NOT_HELD, [held._key])
        assert ask("theirs", data=bytes(X.nbytes)).tensors
        stub.Release(pb.ReleaseRequest(cache_keys=[held._key]), metadata=[("authorization", "Bearer theirs")])
        for other in (crowd := [theirs.hold(X) for _ in range(6)]):
            total(theirs, other)
        assert wire.array(ask("mine"))[0, 1] == 2
        assert "but its key holds Spec((100, 100)" in ask("mine", (50, 200)).error.message
        assert "cache_key of 1 bytes; expected 16" in ask("mine", key=b"1").error.message
    assert len(uploads) == 2 + len(crowd)
