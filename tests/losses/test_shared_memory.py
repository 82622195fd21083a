"""Large tensors between a client and a server on one host."""

import concurrent.futures
import fcntl
import gc
import mmap
import os
import sys
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire
from gradwire._transport import rpc, shared_memory
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.backends.cpu.backend import CpuBackend
from gradwire_server.rpc import shared_memory as server_side
from tests.support import wire
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import Gate, Watched, bare_stub, run_program, server_process, serving, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs memfd and /proc")

RNG = np.random.default_rng(0)
N = 300
SECRET = bytes(range(16))
Y = np.array([[2, 1], [0, 1]], np.float32)


def files_open():
    links = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    return {link for link in links if "memfd:gradwire-" in link}


@pytest.fixture
def streams(monkeypatch):
    """The ops of the calls that went in chunks."""
    ops, stream = [], rpc.stream
    monkeypatch.setattr(rpc, "stream", lambda *args: ops.append(args[2].plan.op) or stream(*args))
    return ops


@pytest.fixture(scope="module")
def near(target):
    with serving(target.backend, shared_memory=True) as running, gradwire.Client(running.address) as client:
        client.inverse_grad(Y, Y)  # so that it has heard from the server
        yield client


@pytest.fixture(scope="module")
def sharing(cpu_backend):
    with serving(cpu_backend, shared_memory=True) as running:
        yield running.address


def test_single_calls_in_any_layout_need_no_chunks(near, streams):
    y, g = RNG.standard_normal((2, N, N))
    assert_allclose(near.inverse_grad(y.T, g[::-1]), -y @ g[::-1] @ y, atol=1e-9)
    da, db = near.solve_grad.future(2 * np.eye(N), y, g).result()
    assert_allclose([da, db], [-g @ y.T / 2, g / 2], atol=1e-11)
    x = RNG.standard_normal((41, 43, 47))
    assert_array_equal(near.reduce_grad("amax", x, np.ones(43), axis=(0, 2)), x == x.max((0, 2), keepdims=True))
    narrow = np.ones((501, 501), ml_dtypes.bfloat16)
    assert_array_equal(near.fill_diagonal_grad(narrow), (1 - np.eye(501)).astype(narrow.dtype), strict=True)
    assert not streams


@pytest.mark.parametrize(("n", "dtype"), [(541, "float64"), (1043, "float32")])
def test_a_blocking_single_call_goes_over_the_lasting_stream(monkeypatch, n, dtype):
    backend = CpuBackend(threads=3)
    y, g = RNG.standard_normal((2, n, n)).astype(dtype)
    right = -y.T.astype("float64") @ g @ y.T
    with serving(backend, shared_memory=True) as running, gradwire.Client(running.address) as client:
        client.inverse_grad(y, g)
        monkeypatch.setattr(rpc, "share_or_stream", lambda *_: AssertionError("the call took an RPC of its own"))
        assert np.abs(client.inverse_grad(y, g) - right).max() < 32 * np.finfo(dtype).eps * np.abs(right).max()


def test_a_loss_uploads_only_its_held_data_in_chunks_and_each_result_is_the_callers_own(near, streams):
    data, ws = RNG.standard_normal(50_001), RNG.standard_normal((4, 50_001))
    step, held = near.value_and_grad(lambda w, x: np.sum((w - x) ** 2), retrace=False), near.hold(data)
    results = [step(ws[0], held), step(ws[1], held), step.future(ws[2], held).result(), step(ws[3], held)]
    assert_allclose([value for value, _ in results], ((ws - data) ** 2).sum(1))
    assert_allclose([gradient for _, gradient in results], 2 * (ws - data))
    assert step.explain(ws[0], held).peak_bytes > 0
    assert streams == ["value_and_grad"]


def test_a_large_result_is_not_copied_and_any_view_of_it_keeps_its_memory(sharing):
    with gradwire.Client(sharing) as client:
        step, ones = client.value_and_grad(lambda w: np.sum(w * w), retrace=False), np.ones(N * N)
        step(ones)
        value, gradient = step(ones)
        address, corner = gradient.ctypes.data, gradient.reshape(N, N)[1:, 1:]
        del gradient
        assert_array_equal(step(3 * ones)[1], 6 * ones)
        corner += 1
        assert (corner == 3).all()
        del corner
        assert address in [each.ctypes.data for _, each in [step(ones), step(ones)]]
    assert value == N * N


@pytest.mark.slow
def test_kept_results_outlive_their_clients_and_keep_only_a_few_files_open(sharing):
    gc.collect()
    before, kept = files_open(), []
    for value in range(12):
        with gradwire.Client(sharing) as client:
            kept.append(client.fill_diagonal_grad(np.full((600, 600), float(value))))
    wait_until(lambda: len(files_open() - before) <= shared_memory._MAX_LOANS)
    for value, each in enumerate(kept):
        assert_array_equal(each, value * (1 - np.eye(600)))


def test_an_error_comes_back_and_the_next_call_is_right(near, streams):
    step = near.grad(lambda a: np.linalg.inv(a).sum())
    for _ in range(2):
        assert_allclose(step(np.eye(N)), -np.ones((N, N)))
        with pytest.raises(gradwire.NotDifferentiableError, match="singular"):
            step(np.zeros((N, N)))
    assert not streams


def test_threads_never_get_one_anothers_results(sharing, streams):
    def cubes(value):
        return [client.inverse_grad(value * y, -value * y) for _ in range(3)]

    y = lopsided(N)
    with gradwire.Client(sharing) as client, concurrent.futures.ThreadPoolExecutor(12) as threads:
        client.inverse_grad(Y, Y)
        for value, results in enumerate(threads.map(cubes, range(24))):
            assert_array_equal(results, [value**3 * y.T @ y @ y.T] * 3)
    assert not streams


def test_the_memory_of_a_cancelled_call_is_never_used_again(cpu_backend):
    backend = Watched(cpu_backend, gate := Gate())
    with serving(backend, shared_memory=True) as running, gradwire.Client(running.address) as client:
        link, future = client._transport.get()._link, client.inverse_grad.future(np.eye(600), np.eye(600))
        assert gate.reached.wait(30)
        assert future.cancel()
        wait_until(lambda: not link.in_flight)
        assert not link.buffers._kept
        gate.open()
        assert is_inverse_grad(client.inverse_grad(y := lopsided(600), y), y)
        assert len(link.buffers._kept) == 1


def test_the_memory_of_a_failed_rpc_is_freed_with_no_collection(sharing, monkeypatch):
    monkeypatch.setattr(server_side, "_map", lambda file: 1 / 0)
    with gradwire.Client(sharing) as client:
        gc.collect()
        before = files_open()
        gc.disable()
        try:
            with pytest.raises(gradwire.InternalError):
                client.inverse_grad(np.eye(600), np.eye(600))
            wait_until(lambda: files_open() <= before)
        finally:
            gc.enable()


def _no_more_files(*_):
    raise OSError("too many open files")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (shared_memory, "MAX_BYTES", 1 << 20),
        (os, "memfd_create", _no_more_files),
        (server_side, "_map", _no_more_files),
    ],
    ids=["too large", "the client has no file", "the server cannot open it"],
)
def test_a_call_that_cannot_be_shared_goes_in_chunks(sharing, streams, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with gradwire.Client(sharing) as client:
        step = client.grad(lambda x: np.sum(x * x), retrace=False)
        for _ in range(3):
            assert_array_equal(step(x := RNG.standard_normal(N * 1000)), 2 * x)
    assert len(streams) == 3


def test_a_server_that_could_not_open_a_file_is_asked_again_after_a_pause(sharing, streams, monkeypatch, caplog):
    monkeypatch.setattr(rpc, "_SHARING_PAUSE", 0.1)
    with gradwire.Client(sharing) as client:
        with monkeypatch.context() as for_now:
            for_now.setattr(server_side, "_map", _no_more_files)
            client.inverse_grad(np.eye(600), np.eye(600))
        wait_until(lambda: client._transport.get()._link.replicas[0].shares_memory)
        assert is_inverse_grad(client.inverse_grad(y := lopsided(600), y), y)
    assert len(streams) == 1
    assert "refused" not in caplog.text


@pytest.mark.slow
def test_a_forked_child_has_memory_of_its_own_and_a_server_lets_go_of_what_is_idle():
    program = """
        client.inverse_grad(y := lopsided(600), y)
        once = -y.T @ y @ y.T
        value = 2 if (child := os.fork()) else 3
        assert ("memfd:gradwire-" in open("/proc/self/maps").read()) == bool(child)
        for _ in range(20):
            assert np.array_equal(client.inverse_grad(y, value * y), value * once)
        os._exit(os.wait()[1] != 0 if child else 0)
    """

    def files_mapped():
        with open(f"/proc/{server.pid}/maps") as maps:
            return maps.read().count("memfd:gradwire-")

    with server_process("--shared-memory", "yes") as server:
        result = run_program(server.address, program)
        assert result.returncode == 0, result.stderr
        assert files_mapped() == 2
        wait_until(lambda: not files_mapped())


@pytest.mark.slow
def test_after_a_fork_each_process_has_its_own_copy_of_a_large_result():
    program = """
        def times(value):
            return client.inverse_grad(y, value * y)

        y = lopsided(600)
        once = -y.T @ y @ y.T
        parents, childs, dropped = times(1), times(2), times(3)
        to_child, to_parent = os.pipe(), os.pipe()
        if not os.fork():
            childs[:] = 7
            os.write(to_parent[1], b".")
            os.read(to_child[0], 1)
            os._exit(not (np.array_equal(parents, once) and np.array_equal(dropped, 3 * once)))
        os.read(to_parent[0], 1)
        parents[:] = 9
        del dropped
        later = [times(value) for value in (4, 5, 6)]
        os.write(to_child[1], b".")
        assert os.wait()[1] == 0
        assert np.array_equal([childs, *later], [value * once for value in (2, 4, 5, 6)])
    """
    with server_process("--shared-memory", "yes") as server:
        result = run_program(server.address, program)
    assert result.returncode == 0, result.stderr


def by_hand(address, file, *calls, secret=SECRET):
    chunked = wire.tensor(Y, chunked=True)
    calls = calls or [pb.Call(inverse_grad={"out": chunked, "out_grad": chunked})]
    shared = pb.SharedMemory(process=os.getpid(), descriptor=file.fileno(), secret=secret)
    with bare_stub(address) as stub:
        return stub.Compute(pb.ComputeRequest(calls=calls, shared_memory=shared), timeout=60).results[0]


def file_in_memory(secret, *, size=192, seals=fcntl.F_SEAL_SHRINK if sys.platform == "linux" else 0):
    descriptor = os.memfd_create(f"gradwire-{secret.hex()}", os.MFD_ALLOW_SEALING)
    os.write(descriptor, (Y.tobytes().ljust(64, b"\0") * 3)[:size])
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return open(descriptor, "r+b")


def test_a_client_that_is_written_from_the_schema(sharing):
    with file_in_memory(SECRET) as file:
        assert by_hand(sharing, file).tensors[0] == wire.tensor(Y, chunked=True)
        assert_array_equal(np.ndarray((2, 2), np.float32, mmap.mmap(file.fileno(), 0), 128), -Y.T @ Y @ Y.T)


def test_only_a_sealed_file_whose_secret_is_known_is_opened(sharing, address, tmp_path):
    secrets = [os.urandom(16) for _ in range(5)]
    (on_disk := tmp_path / f"gradwire-{secrets[0].hex()}").write_bytes(bytes(192))
    cases = [
        (sharing, on_disk.open("r+b"), secrets[0]),
        (sharing, file_in_memory(SECRET), secrets[1]),
        (sharing, file_in_memory(secrets[2], seals=0), secrets[2]),
        (sharing, file_in_memory(secrets[3], size=0), secrets[3]),
        (sharing, file_in_memory(b""), b""),
        (address, file_in_memory(secrets[4]), secrets[4]),  # this server shares nothing
    ]
    for server, file, secret in cases:
        with file, pytest.raises(grpc.RpcError, match="cannot use that shared memory") as refusal:
            by_hand(server, file, secret=secret)
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    assert on_disk.read_bytes() == bytes(192)


def test_a_call_that_does_not_suit_its_file_is_refused(sharing):
    keyed, secret = wire.tensor(Y, chunked=True, cache_key=bytes(16)), os.urandom(16)
    with file_in_memory(secret, size=130) as file:
        assert "has 130 bytes; the call needs 192" in by_hand(sharing, file, secret=secret).error.message
        call = pb.Call(inverse_grad={"out": keyed, "out_grad": wire.tensor(Y)})
        assert "out has a cache_key" in by_hand(sharing, file, call, secret=secret).error.message
        with pytest.raises(grpc.RpcError, match="exactly one call"):
            by_hand(sharing, file, call, call, secret=secret)
