"""Held arrays: sent once, sent again when lost, kept from other tokens, and released."""

import _thread
import contextlib
import pickle
import sys

import numpy as np
import pytest

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.holdings import Holdings
from tests.support import wire
from tests.support.cluster import loopback_hosts, name_server
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import Gate, Watched, bare_stub, serving, wait_until

X = np.arange(1.0, 10_001).reshape(100, 100)


@pytest.fixture
def uploads(monkeypatch):
    """The key of each tensor that a server of this process has stored."""
    keys, store = [], Holdings.store
    monkeypatch.setattr(
        Holdings,
        "store",
        lambda self, owner, key, tensor: keys.append(key.removeprefix(b"digest ")) or store(self, owner, key, tensor),
    )
    return keys


@pytest.fixture
def server(cpu_backend):
    with serving(cpu_backend, max_held_bytes=int(2.5 * X.nbytes)) as running:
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
    y = lopsided(100)
    np.testing.assert_allclose(client.inverse_grad.future(y, held).result(), -y.T @ X @ y.T, atol=1e-12)
    np.testing.assert_array_equal(client.lu_unpack_grad(held, held), X)
    np.testing.assert_array_equal(client.solve_grad(np.eye(100), held, held)[1], X)
    np.testing.assert_array_equal(client.reduce_grad("sum", client.hold(X), 1.0), np.ones_like(X))
    assert len(uploads) == 1


def test_beside_arguments_and_results_that_go_in_chunks(cpu_backend, uploads):
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        held, g = client.hold(y := lopsided(600)), np.arange(360_000.0).reshape(600, 600)
        for _ in range(2):
            assert is_inverse_grad(client.inverse_grad(held, g), y, g)
            np.testing.assert_array_equal(client.grad(lambda x: np.sum(x * held * g))(g), y * g)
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


def test_after_expiry_and_after_a_restart(cpu_backend, uploads):
    with serving(cpu_backend, hold_seconds=0.1) as first:
        client = gradwire.Client(first.address)
        assert total(client, held := client.hold(X)) == X.sum()
        wait_until(lambda: first.server.held.nbytes == 0)
        assert total(client, held) == X.sum()
    with serving(cpu_backend, listen=first.address), client:
        assert [total(client, held) for _ in range(3)] == [X.sum()] * 3
    assert len(uploads) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it listens on several loopback addresses")
def test_behind_one_name_every_replica_comes_to_hold_it(cpu_backend, uploads):
    hosts = loopback_hosts(2)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(cpu_backend, listen=f"{host}:50051")) for host in hosts]
        client = stack.enter_context(gradwire.Client(f"dns://{stack.enter_context(name_server(hosts))}/gradwire.test"))
        held = client.hold(X)
        wait_until(lambda: total(client, held) == X.sum() and all(each.server.held.nbytes for each in replicas))
        sent = len(uploads)
        assert {total(client, held) for _ in range(20)} == {X.sum()}
    assert len(uploads) == sent


def test_calls_go_to_the_listed_replica_that_has_their_data(cpu_backend, uploads):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(cpu_backend, max_held_bytes=int(2.5 * X.nbytes))) for _ in range(3)]
        addresses = [replica.address for replica in replicas]
        one, other = (stack.enter_context(gradwire.Client(each)) for each in (addresses, addresses[::-1]))
        shared = [client.hold(X) for client in (one, other)]
        assert total(one, shared[0]) == total(other, shared[1]) == X.sum()
        arrays = shared[:1] + [one.hold(scale * X) for scale in range(2, 7)]  # as much as all three may hold
        step = one.grad(lambda w, x: np.sum(w * x) / X.sum(), retrace=False)
        assert [step(1.0, held) for held in arrays * 3] == pytest.approx([1, 2, 3, 4, 5, 6] * 3)
        futures = [step.future(1.0, held) for held in arrays * 10]
        assert [future.result() for future in futures] == pytest.approx([1, 2, 3, 4, 5, 6] * 10)
        assert len(uploads) == 6

        replicas[0].server.stop()
        replicas[0].status.result(60)
        assert [step(1.0, held) for held in arrays] == pytest.approx([1, 2, 3, 4, 5, 6])


def test_a_call_spills_to_another_replica_only_when_its_own_is_far_busier(cpu_backend):
    def is_inverse(run):
        return run.program.executable.outputs[0].shape[-2:] == (200, 200)

    backends = [Watched(cpu_backend, Gate(is_inverse)) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(backend)) for backend in backends]
        client = stack.enter_context(gradwire.Client([replica.address for replica in replicas]))
        held = client.hold(X)
        assert {total(client, held) for _ in range(20)} == {X.sum()}
        idle, home = sorted(replicas, key=lambda replica: replica.server.held.nbytes)
        assert idle.server.held.nbytes == 0

        other = stack.enter_context(gradwire.Client(home.address))
        stack.callback(lambda: [backend.before.open() for backend in backends])
        for _ in range(16):
            other.inverse_grad.future(np.eye(200), np.eye(200))
        wait_until(lambda: total(client, held) == X.sum() and idle.server.held.nbytes)


def test_it_is_released_by_close_by_collection_and_with_its_client(server, client):
    tensors, held = server.server.held, [client.hold(scale * X) for scale in (1, 2, 3)]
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


def test_another_token_can_neither_read_replace_release_nor_crowd_it_out(cpu_backend, tmp_path, uploads):
    (tmp_path / "tokens").write_text("mine\ntheirs\n")
    with (
        serving(cpu_backend, token_file=tmp_path / "tokens", max_held_bytes=4 * X.nbytes) as server,
        gradwire.Client(server.address, token="mine") as mine,
        gradwire.Client(server.address, token="theirs") as theirs,
        bare_stub(server.address) as stub,
    ):
        held = mine.hold(X)
        assert total(mine, held) == X.sum()

        def metadata(token):
            return [
                ("authorization", f"Bearer {token}"),
                ("gradwire-holder", dict(mine._transport.get()._link.metadata)["gradwire-holder"]),
            ]

        def ask(token, shape=X.shape, key=held._key, **contents):
            tensor = wire.tensor(gradwire.Spec(shape, "d"), cache_key=key, **contents)
            request = pb.ComputeRequest(calls=[{"fill_diagonal_grad": {"out_grad": tensor}}])
            return stub.Compute(request, metadata=metadata(token)).results[0]

        assert (ask("theirs").error.reason, ask("theirs").error.cache_keys) == (pb.REASON_NOT_HELD, [held._key])
        for token in "mine", "theirs":
            assert "do not match its key" in ask(token, data=bytes(X.nbytes)).error.message
        stub.Release(pb.ReleaseRequest(cache_keys=[held._key]), metadata=metadata("theirs"))
        for other in (crowd := [theirs.hold(scale * X) for scale in range(1, 7)]):
            total(theirs, other)
        assert wire.array(ask("mine"))[0, 1] == 2
        assert "but its key holds Spec((100, 100)" in ask("mine", (50, 200)).error.message
        assert "cache_key of 1 bytes; expected 16" in ask("mine", key=b"1").error.message
    assert len(uploads) == 1 + len(crowd)


def test_a_key_that_was_never_checked_cannot_stand_for_a_digest(server, client):
    held = client.hold(X)
    with bare_stub(server.address) as stub:
        tensor = wire.tensor(X, cache_key=held._key, data=bytes(X.nbytes))
        assert stub.Compute(pb.ComputeRequest(calls=[{"fill_diagonal_grad": {"out_grad": tensor}}])).results[0].tensors
    assert total(client, held) == X.sum()


def test_equal_contents_stay_until_the_last_of_them_is_closed(server, client, uploads):
    with gradwire.Client(server.address) as other:
        first, second, theirs = client.hold(X), client.hold(X.T.copy().T, copy=False), other.hold(X)
        assert total(client, first) == total(client, second) == total(other, theirs) == X.sum()
        for held in theirs, first:
            held.close()
            assert total(client, second) == X.sum()
        second.close()
        assert (len(uploads), server.server.held.nbytes) == (1, 0)
    assert len({client.hold(x)._key for x in (X, X.ravel(), X.view(np.int64), X.T)}) == 4


def test_arrays_that_are_closed_before_their_calls_end_are_released(cpu_backend):
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        step, futures = client.grad(lambda w, x: w * x.mean()), []
        for value in range(50):
            with client.hold(np.full(100, float(value))) as held:
                futures.append(step.future(1.0, held))
        assert [future.result() for future in futures] == list(range(50))
        wait_until(lambda: server.server.held.nbytes == 0)


def test_dropping_thousands_of_arrays_starts_no_thread_and_leaks_none(cpu_backend):
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        arrays = [client.hold(np.full(3, float(value))) for value in range(2000)]
        step = client.grad(lambda w, *arrays: w * np.stack(arrays).max(), retrace=False)
        assert max(step(1.0, *arrays[start : start + 50]) for start in range(0, 2000, 50)) == 1999
        assert len(server.server.held.holdings.cache.keys_of("connection ")) == 2000
        threads = _thread._count()
        arrays.clear()
        assert _thread._count() <= threads
        wait_until(lambda: server.server.held.nbytes == 0)
