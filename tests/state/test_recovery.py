"""A job goes on from where it was, whatever becomes of its server."""

import contextlib
import gc
import itertools
import time
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwire
from gradwire._held import snapshots
from gradwire._transport import fetches
from gradwire_server.backends.cpu import CpuBackend
from tests.support.cluster import loopback_hosts, name_server
from tests.support.relay import Traffic, relay
from tests.support.servers import Gate, Watched, run_program, serving, unused_address, wait_until
from tests.support.training import assert_close, batches, bits_of, drop_all, first_state, train, train_step

MIB = 1 << 20


@pytest.fixture
def server(cpu_backend):
    with serving(Watched(cpu_backend)) as running:
        yield running


@pytest.fixture
def client(server):
    with gradwire.Client(server.address) as client:
        yield client


@pytest.fixture
def no_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots.Snapshots, "take_if_due", lambda *_: None)


def undisturbed(address, steps):
    with gradwire.Client(address) as client:
        return bits_of(train(client, steps))


def counter(client):
    return client.function(lambda total, x: total + x, retrace=False, hold=True)


def launches(running):
    return len(running.server.engine.backend.seen)


def test_after_an_eviction_a_job_has_the_same_bits(client, server, frequent_snapshots):
    job = train(client, 30, lambda number: number in (1, 21) and drop_all(server))
    assert bits_of(job) == undisturbed(server.address, 30)


@pytest.mark.slow
def test_after_a_restart_that_the_client_slept_through_too(cpu_backend, address):
    with contextlib.ExitStack() as servers:
        first = servers.enter_context(serving(cpu_backend))

        def restart(number):
            if number == 5:
                servers.close()
                servers.enter_context(serving(cpu_backend, listen=first.address))

        with warnings.catch_warnings(action="error"), gradwire.Client(first.address) as client:
            job = train(client, 10, restart)
    assert bits_of(job) == undisturbed(address, 10)


def test_calls_follow_their_state_and_move_with_it_to_an_unlike_replica(target):
    backends = [Watched(CpuBackend(threads=1)), target.backend]
    with contextlib.ExitStack() as first, serving(backends[1]) as second:
        addresses = [first.enter_context(serving(backends[0])).address, second.address]
        with gradwire.Client(addresses[0]) as alone:
            expected = alone.fetch(train(alone, 8)[0])
        with gradwire.Client(addresses) as client:
            link, step = client._transport.get()._link, client.function(train_step, retrace=False, hold=0)
            wait_until(lambda: link.reachable() and len(link.replicas_up()) == 2)
            link._turn, state = 0, first_state()
            for number, x in enumerate(batches(8)):
                if number == 5:
                    assert (len(backends[0].seen), second.server.held.nbytes) == (8 + 5, 0)
                    first.close()
                state, _ = step(state, x)
    assert_close(state, expected)


def test_behind_one_name_calls_find_the_server_that_has_their_state(cpu_backend, address):
    hosts, port = loopback_hosts(3), unused_address().partition(":")[2]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(Watched(cpu_backend), listen=f"{host}:{port}")) for host in hosts]
        names = stack.enter_context(name_server(hosts))
        with gradwire.Client(f"dns://{names}/gradwire.test:{port}") as client:
            step, total = counter(client), 0.0
            for number in range(20):
                total = step.future(total, 1.0).result()
                if number % 4 == 0:  # as when another of the servers stops
                    link = client._transport.get()._link
                    link.mark_down(link.replicas[0], "stopping")
        assert float(total) == 20
        assert sorted(map(launches, replicas)) == [0, 0, 20]
        assert not any(each.server.held.nbytes for each in replicas)


class ByConnection(Traffic):
    """A proxy that takes each new connection to the next server."""

    def __init__(self, addresses):
        super().__init__()
        self._addresses = itertools.cycle(addresses)

    def carry(self, near, _):
        super().carry(near, next(self._addresses))


@pytest.mark.slow
def test_behind_a_proxy_that_parts_a_clients_connections_nothing_is_sent_twice_or_left(cpu_backend):
    with (
        serving(cpu_backend) as first,
        serving(cpu_backend) as second,
        relay("", ByConnection([first.address, second.address])) as (address, traffic),
        gradwire.Client(address) as client,
    ):
        step, total, batch = (
            client.function(lambda total, x: total + x.max(), hold=True),
            client.hold(0.0),
            np.ones(12_500),
        )
        for _ in range(20):
            total = step(total, batch)
        assert float(total) == 20
        assert traffic.nbytes < 24 * batch.nbytes
        del total
        wait_until(
            lambda: (
                not any(
                    key.startswith(b"result") for x in (first, second) for key in x.server.held.holdings.cache.keys_of()
                )
            )
        )


@pytest.mark.slow
def test_a_long_chain_is_replayed_without_recursion_in_the_room_of_two_states(cpu_backend, no_snapshots):
    with serving(cpu_backend, max_held_bytes=4096) as running, gradwire.Client(running.address) as client:
        step, total = counter(client), 0.0
        for _ in range(1200):
            total = step(total, 1.0)
        drop_all(running)
        assert float(total) == 1200
        assert client.describe().usage["held_evictions"] == 0


def test_branches_and_joins_are_each_replayed_once(client, server, no_snapshots):
    add = counter(client)
    root = add(1.0, 1.0)
    joined = add(add(root, 1.0), add(root, root))
    drop_all(server)
    assert [float(each) for each in (joined, root)] == [7, 2]
    assert launches(server) == 2 * 4


def test_a_recipe_keeps_a_held_array_that_has_been_closed(client, server):
    with client.hold(np.arange(3.0)) as data:
        total = counter(client)(np.ones(3), data)
    drop_all(server)
    assert_array_equal(total, [1, 2, 3])


@pytest.mark.slow
def test_a_replay_has_the_whole_timeout_for_each_step(server, no_snapshots):
    with gradwire.Client(server.address) as client:
        step, total = counter(client), 0.0
        for _ in range(15):
            total = step(total, 1.0)
        drop_all(server)
        server.server.engine.backend.before = lambda _: time.sleep(0.1)
        negated = client.with_options(timeout=1).function(np.negative)
        assert [each.result() for each in (negated.future(total), negated.future(total))] == [-15, -15]


def test_one_loss_of_many_results_is_one_eviction(client, server, no_snapshots):
    step, totals = counter(client), [0.0]
    for _ in range(10):
        totals.append(step(totals[-1], 1.0))
    drop_all(server)
    with warnings.catch_warnings(action="error"):
        assert float(step(step(totals[-1], 1.0), 1.0)) == 12
    assert launches(server) == 2 * 10 + 2


def test_a_snapshot_that_cannot_be_taken_is_told_of(client, server, monkeypatch, frequent_snapshots):
    def failing(*_, **__):
        raise gradwire.InternalError("no room on the wire")

    step, total = counter(client), 0.0
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="snapshot.*no room"):  # noqa: PT031
        patch.setattr(fetches, "fetch", failing)
        for _ in range(40):
            total = step.future(total, 1.0).result()
    assert float(total) == 40


def test_results_that_are_too_many_for_one_call_are_fetched_in_parts(cpu_backend):
    with serving(cpu_backend, max_call_bytes=4 * MIB) as running, gradwire.Client(running.address) as client:
        results = [counter(client)(np.zeros(MIB // 8), float(number)) for number in range(6)]
    assert [each[0] for each in results] == [*range(6)]


@pytest.mark.slow
def test_a_signals_handler_can_fetch_a_checkpoint(address):
    program = """
        import signal
        step, state, seen = client.function(lambda s: [x + 1 for x in s], retrace=False, hold=True), [0.0] * 50, []
        def save(*_):
            seen.append(len({float(x) for x in client.with_options(timeout=10).fetch(state)}))
            signal.setitimer(signal.ITIMER_REAL, np.random.uniform(1e-4, 3e-3) * (len(seen) < 150))
        state = step(client.hold([np.zeros(())] * 50))
        signal.signal(signal.SIGALRM, save)
        save()
        while len(seen) < 150:
            state = step(state)
        print(set(seen))
    """
    finished = run_program(address, program)
    assert finished.stdout == b"{1}\n", finished.stderr


def test_a_job_that_is_always_evicted_goes_on_and_is_warned(client, server, monkeypatch):
    monkeypatch.setattr(server.server.held.results, "store", lambda *_: None)
    with pytest.warns(gradwire.EvictionWarning, match="--max-held-bytes") as caught:
        job = bits_of(client.fetch(train(client, 5)))
    assert (len(caught), caught[0].filename.endswith("training.py")) == (1, True)
    monkeypatch.undo()
    assert job == undisturbed(server.address, 5)


@pytest.mark.parametrize("batches_are", ["sent", "held", "closed"])
def test_the_clients_memory_and_its_replays_stay_bounded(client, server, monkeypatch, batches_are):
    monkeypatch.setattr(snapshots, "MAX_RECIPE_BYTES", 2 * MIB)
    monkeypatch.setattr(snapshots, "_TIME_FACTOR", 1e9)
    step, total = client.function(lambda total, x: total + x.max(), retrace=False, hold=True), 0.0
    batch, history, closed = np.zeros(MIB // 32), [], []
    server.server.engine.backend.before = lambda _: server.server.engine.backend.seen.clear()
    tracemalloc.start()
    try:
        for number in range(100):
            batch[0] = number
            total = step(total, x := batch if batches_are == "sent" else client.hold(batch))
            if batches_are == "closed":
                x.close()
                closed.append(x)
            history.append(total)  # a kept result must not keep all that led to it
        gc.collect()
        in_client = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/client/gradwire/*")])
    finally:
        tracemalloc.stop()
    assert 0 < sum(each.size for each in in_client.traces) < 6 * MIB
    drop_all(server)
    replayed = []
    server.server.engine.backend.before = replayed.append
    assert client.fetch(history) == np.cumsum(range(100)).tolist()
    assert 0 < len(replayed) <= 16


def test_slow_steps_bring_a_snapshot_before_their_replay_would_be_long(client, server, monkeypatch):
    monkeypatch.setattr(snapshots, "_REPLAY_SECONDS", 0.1)
    server.server.engine.backend.before = lambda _: time.sleep(0.11)
    first = counter(client)(0.0, 1.0)
    counter(client)(first, 1.0)
    wait_until(lambda: first._handle.result.recipe is None)


def test_closing_fetches_what_is_still_in_use_even_after_an_error_and_a_loss(server):
    with contextlib.suppress(KeyboardInterrupt), gradwire.Client(server.address) as client:
        state, _ = train(client, 3)
        drop_all(server)
        raise KeyboardInterrupt
    launched = launches(server)
    assert bits_of(client.fetch(state)) == undisturbed(server.address, 3)[:-3]
    assert launched == 2 * 3


def test_a_result_that_cannot_be_had_says_from_which_step_the_job_can_go_on(cpu_backend, address, no_snapshots):
    def step(state):
        return {"total": state["total"] + 1}, state["total"]

    with serving(cpu_backend) as running:
        client, state = gradwire.Client(running.address, connect_timeout=0.2), {"total": 0.0}
        for number in range(1, 8):
            state, _ = client.function(step, hold=0)(state)
            if number == 4:
                client.fetch(state)
    with pytest.warns(RuntimeWarning, match="result of step 7 cannot be had"):
        client.close()
    with pytest.raises(gradwire.ResultUnavailableError, match=r"step 7 cannot be had.*from step 4.*closed") as caught:
        np.asarray(state["total"])
    assert (caught.value.step, caught.value.snapshot) == (4, 4)
    with gradwire.Client(address) as other:
        assert other.fetch(state) == {"total": 7}


def test_the_errors_snapshot_is_an_earlier_version_of_what_was_read_and_of_nothing_else(cpu_backend, no_snapshots):
    with serving(cpu_backend) as running:
        client = gradwire.Client(running.address, timeout=30, connect_timeout=0.2)
        gradient = client.grad(lambda p: 7 * p["w"], hold=True)
        update = client.function(lambda p, g: {"w": p["w"] - g["w"], "steps": p["steps"] + 1}, hold=True)
        mix = client.function(lambda mine, other: 2 * mine + other, hold=True)
        p, pair = {"w": 0.0, "steps": 0.0}, (mix(1.0, 0.0), mix(0.0, 1.0))
        for number in range(6):
            g = gradient(p)
            if number == 3:
                client.fetch((p, g, pair))
            p, pair = update(p, g), (mix(*pair), mix(*pair[::-1]))
        assert p["steps"] == 6
    with pytest.warns(RuntimeWarning, match="cannot be had"):
        client.close()
    for tree, step, snapshot in (["p", p], 6, ["p", {"w": -21, "steps": 3}]), (pair[0], 4, None):
        with pytest.raises(gradwire.ResultUnavailableError, match=f"from step {step}") as caught:
            client.fetch(tree)
        assert (caught.value.step, caught.value.snapshot) == (step, snapshot)


def test_a_replay_that_fails_says_so_and_spares_the_other_results(server):
    data = np.ones(3)
    with pytest.warns(RuntimeWarning, match="cannot be had"), gradwire.Client(server.address) as client:  # noqa: PT031
        add = counter(client)
        sound, spoilt = add(1.0, 1.0), add(1.0, client.hold(data, copy=False))
        data[0] = 2
        drop_all(server)
        with pytest.raises(gradwire.ResultUnavailableError, match=r"Only step 0.*replay of step 1 failed.*changed"):
            add(spoilt, 1.0)
    assert float(sound) == 2


def test_a_cancelled_step_leaves_the_last_state_and_nothing_else(client, server):
    step = counter(client)
    state = step(np.zeros(MIB // 8), 1.0)
    server.server.engine.backend.before = gate = Gate()
    future = step.future(state, 1.0)
    assert gate.reached.wait(30)
    future.cancel()
    gate.open()
    state = step(state, 2.0)
    wait_until(lambda: server.server.held.nbytes // MIB == 1)
    assert_array_equal(state, 3)


@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_step_leaves_the_last_state_usable(cpu_backend):
    program = """
        import contextlib, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        step, rng = client.function(lambda s: (s[0] + 1, 2 * s[0]), retrace=False, hold=True), np.random.default_rng(0)
        last = step(step((np.zeros(1000), np.zeros(1000)))), 2
        for _ in range(150):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 8e-3), 0.5)
                while True:
                    last = step(last[0]), last[1] + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
        deadline = time.monotonic() + 20
        while client.describe().usage["held_bytes"] > 20_000 and time.monotonic() < deadline:
            time.sleep(0.05)
        print(last[1] > 20, last[0][0][0] == last[1], last[0][1][0] == 2 * last[1] - 2, time.monotonic() < deadline)
    """
    with serving(cpu_backend) as running:
        finished = run_program(running.address, program)
    assert finished.stdout.decode().split() == ["True"] * 4, finished.stderr
