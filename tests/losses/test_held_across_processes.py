"""Held arrays that worker processes share, and those that stay in their files."""

import contextlib
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import gradwire
from tests.support.relay import relay
from tests.support.servers import run_program, serving, wait_until

# Spawned workers import their functions from a file.
WORKERS = """
import multiprocessing, sys
import numpy as np, gradwire

def mean(client, held):
    return float(client.grad(lambda w, x: w * x.mean())(1.0, held))

def holds_its_own(address, barrier, number):
    with gradwire.Client(address) as client:
        held = client.hold(np.full(1_000_000, 3.0))
        barrier.wait()
        assert mean(client, held) == 3
        barrier.wait()
        for turn in range(8):  # one after another, they close
            if turn == number:
                assert mean(client, held) == 3
                assert 8e6 < client.describe().usage["held_bytes"] < 9e6
                held.close()
            barrier.wait()

def eight_workers(address):
    barrier = spawn.Barrier(8, timeout=100)
    workers = [spawn.Process(target=holds_its_own, args=(address, barrier, number)) for number in range(8)]
    for worker in workers: worker.start()
    for worker in workers: worker.join()
    print([worker.exitcode for worker in workers] == [0] * 8)

def a_pool_that_is_terminated(address):
    client = gradwire.Client(address)
    with spawn.Pool(2) as pool:
        dropped = pool.apply_async(mean, (client, client.hold(np.full(200_000, 5.0))))
        means = pool.starmap(mean, [(client, client.hold(np.full(1_000_000, 3.0)))] * 20, 1)
        print(means == [3] * 20 and dropped.get() == 5)

spawn = multiprocessing.get_context("spawn")
if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
"""


@contextlib.contextmanager
def after_workers(scenario, backend, directory):
    (directory / "workers.py").write_text(WORKERS)
    with serving(backend) as running, relay(running.address) as (address, traffic):
        command = [sys.executable, directory / "workers.py", scenario, address]
        result = subprocess.run(command, capture_output=True, timeout=200)
        assert result.stdout == b"True\n", result.stderr.decode()
        yield running.server.held, traffic


@pytest.mark.slow
def test_eight_workers_share_one_copy_and_leave_nothing(cpu_backend, tmp_path):
    with after_workers("eight_workers", cpu_backend, tmp_path) as (tensors, traffic):
        assert 8e6 < traffic.nbytes < 9e6
        assert tensors.nbytes == 0


@pytest.mark.slow
def test_tasks_carry_no_copy_and_workers_that_are_killed_leave_nothing(cpu_backend, tmp_path):
    with after_workers("a_pool_that_is_terminated", cpu_backend, tmp_path) as (tensors, traffic):
        assert 9.6e6 < traffic.nbytes < 11e6
        wait_until(lambda: tensors.nbytes == 0)


@pytest.fixture
def mapped(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(600_000.0).reshape(1000, 600))
    return np.load(tmp_path / "x.npy", mmap_mode="r+")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[100:], lambda x: x.T, lambda x: x[::-2, 1:], np.array])
@pytest.mark.parametrize("copy", [False, True])
def test_any_view_is_sent_and_reaches_a_child_as_it_is(client, mapped, view, copy):
    held = client.hold(x := view(mapped), copy=copy)
    pickled = ForkingPickler.dumps(held)
    assert len(pickled) < 1000
    for each in ForkingPickler.loads(pickled), held:
        with each:
            np.testing.assert_array_equal(client.function(np.negative)(each), -x)
    assert x.flags.writeable


@pytest.mark.parametrize("change", ["edited", "cut short"])
def test_a_file_that_has_changed_is_an_error_when_it_must_be_sent_again(cpu_backend, mapped, change):
    with serving(cpu_backend, hold_seconds=0.1) as running, gradwire.Client(running.address) as client:
        held, step = client.hold(mapped, copy=False), client.grad(lambda w, x: w * x.max())
        assert step(1.0, held) == 599_999
        wait_until(lambda: running.server.held.nbytes == 0)
        with open(mapped.filename, "r+b") as file:
            file.seek(5000)
            file.write(b"1") if change == "edited" else file.truncate()
        with pytest.raises(gradwire.InvalidArgumentError, match="has changed"):
            step(1.0, held)
        assert running.server.held.nbytes == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
@pytest.mark.slow
def test_a_memmap_is_sent_in_constant_memory(address, tmp_path):
    np.ones(30_000_000).tofile(tmp_path / "x")
    program = f"""
        import re
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        step = client.grad(lambda w, x: w * x.sum())
        step(1.0, client.hold(np.ones(9)))
        before = peak()
        print(step(1.0, client.hold(np.memmap("{tmp_path}/x", float, "r"), copy=False)), peak() - before)
    """
    result = run_program(address, program)
    (tmp_path / "x").unlink()
    total, growth = map(float, result.stdout.split())
    assert total == 30_000_000
    assert growth < 30e6


def test_a_child_gets_the_held_contents_though_their_file_has_been_replaced(client, mapped, tmp_path):
    held = client.hold(mapped, copy=False)
    np.save(tmp_path / "new.npy", 0 * mapped)
    (tmp_path / "new.npy").replace(mapped.filename)
    np.testing.assert_array_equal(ForkingPickler.loads(ForkingPickler.dumps(held)), mapped)


def test_past_a_number_of_open_files_arrays_are_copied(client, monkeypatch):
    monkeypatch.setattr("gradwire._held.shared_files._MAX_FILES", 0)
    assert ForkingPickler.loads(ForkingPickler.dumps(held := client.hold(np.ones(200_000)))).sum() == 200_000
    assert held._file is None
