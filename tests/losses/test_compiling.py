"""How a graph reaches the server, what compiling it may take, and how long it is kept."""

import contextlib
import functools
import gc
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import gradwire
from gradwire_graph.graph import watching
from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.losses import digest_of
from gradwire_graph.wire.reading import read_call
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission import compiling, program_cache
from gradwire_server.compiler import compile_loss
from gradwire_server.config import Config
from tests.support import wire
from tests.support.servers import Gate, bare_stub, memory_of, server_process, serving, wait_until

X = np.array([1.0, 2, 3])
MIB = 1 << 20


def squares(x):
    return np.sum(x * x)


def repeated(function, times):
    def loss(x):
        for _ in range(times):
            x = function(x)
        return x.sum().real

    return loss


def by_rows(x):
    return sum(np.sum(row * row) for row in x)


def times_its_determinant(x):
    return x * np.linalg.det(x)


@pytest.fixture
def graphs_sent(monkeypatch):
    """For each loss that reaches a server of this process, whether it brought its graph."""
    sent, find = [], program_cache.ProgramCache.find
    monkeypatch.setattr(
        program_cache.ProgramCache,
        "find",
        lambda self, call, client: sent.append(call.form.source.graph is not None) or find(self, call, client),
    )
    return sent


@pytest.fixture
def compilations(monkeypatch):
    """The functions that servers of this process have compiled. Its `gate` may hold some of them up."""

    class Compilations(list):
        gate = Gate(lambda function: False)

    def record(function, *rest, **options):
        seen.append(function)
        seen.gate(function)
        return compile_loss(function, *rest, **options)

    seen = Compilations()
    monkeypatch.setattr(compiling, "compile_loss", record)
    return seen


@pytest.fixture
def two_tokens(tmp_path):
    (tmp_path / "tokens").write_text("mine\ntheirs\n")
    return tmp_path / "tokens"


def test_a_known_graph_travels_as_its_digest_and_is_sent_again_on_a_miss(cpu_backend, graphs_sent, compilations):
    with serving(cpu_backend) as first:
        client = gradwire.Client(first.address)
        step = client.grad(lambda x, scale: squares(x) * scale)
        for scale in 0.5, 1.0, 3.0:
            np.testing.assert_array_equal(step(X, scale), 2 * scale * X)
        np.testing.assert_array_equal(step.future(X, 0.0).result(), 0 * X)
        assert (graphs_sent, len(compilations)) == ([True, False, False, False], 1)
    graphs_sent.clear()
    with serving(cpu_backend, listen=first.address), client:
        for _ in range(2):
            np.testing.assert_array_equal(step.future(X, 0.5).result(), X)
    assert (graphs_sent, len(compilations)) == ([False, True, False], 2)


@pytest.mark.parametrize("settings", [{"max_cache_bytes": 1}, {"hold_seconds": 0.01}], ids=["no room", "expired"])
def test_a_program_that_is_not_kept_still_runs(cpu_backend, settings):
    with serving(cpu_backend, **settings) as server, gradwire.Client(server.address) as client:
        for _ in range(2):
            wait_until(lambda: server.server.programs.cache.nbytes == 0)
            np.testing.assert_array_equal(client.grad(squares)(X), 2 * X)


def test_a_digest_is_good_only_for_its_own_token_and_shapes(cpu_backend, two_tokens):
    whole = wire.traced_call(squares, X)
    digest = digest_of(whole.value_and_grad.encoded_graph)
    with serving(cpu_backend, token_file=two_tokens) as server, bare_stub(server.address) as stub:

        def ask(token, call):
            request = pb.ComputeRequest(calls=[call])
            return stub.Compute(request, metadata=[("authorization", f"Bearer {token}")]).results[0]

        def by_digest(x):
            return pb.Call(value_and_grad={"inputs": [wire.tensor(x)], "wrt": [0], "graph_digest": digest})

        assert ask("mine", whole).tensors == ask("mine", by_digest(X)).tensors != []
        for missed in ask("theirs", by_digest(X)), ask("mine", by_digest(X[:2])):
            assert (missed.error.reason, missed.error.cache_keys) == (pb.REASON_NOT_HELD, [digest])


def test_a_client_that_is_compiling_holds_up_only_its_own_new_losses(cpu_backend, two_tokens, compilations):
    compilations.gate = gate = Gate(lambda function: function.inputs[0].shape == (5,))
    with (
        serving(cpu_backend, token_file=two_tokens) as server,
        gradwire.Client(server.address, token="mine") as mine,
        gradwire.Client(server.address, token="theirs") as theirs,
    ):
        mine.grad(squares)(X)
        futures = [mine.grad(squares).future(np.ones(5)) for _ in range(8)]
        assert gate.reached.wait(30)
        assert server.server.admission.queued_bytes > 0
        for client in mine, theirs:
            np.testing.assert_array_equal(client.grad(squares)(X), 2 * X)
        with pytest.raises(gradwire.DeadlineExceededError):
            mine.with_options(timeout=0.1).grad(squares)(X[:2])
        gate.open()
        np.testing.assert_array_equal([future.result() for future in futures], np.full((8, 5), 2))
    assert [function.inputs[0].shape for function in compilations].count((5,)) == 1


def test_compiling_stops_when_its_call_is_cancelled(cpu_backend, monkeypatch):
    lengths, midway, check = [], threading.Event(), program_cache._check_progress

    def pause_midway(abandoned, max_nodes, nodes):
        lengths.append(nodes)
        if nodes > 500:
            midway.set()
            assert abandoned.wait(30)
        check(abandoned, max_nodes, nodes)

    monkeypatch.setattr(program_cache, "_check_progress", pause_midway)
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        future = client.grad(repeated(np.sin, 2000)).future(X)
        assert midway.wait(30)
        assert future.cancel()
        wait_until(lambda: server.server.admission.queued_bytes == 0)
    assert max(lengths) < 1000


def compile_call(call, target):
    checked = read_call(call, StepAllowance(Config.max_program_steps)).form.source.check()
    return compile_loss(checked.function, checked.wrt, target)


def lines_run(function):
    """A measure of time that is the same on every run."""
    count = 0

    def count_line(frame, event, argument):
        nonlocal count
        count += 1
        return count_line

    before = sys.gettrace()
    sys.settrace(count_line)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("loss", [by_rows, lambda x: np.stack([np.sin(row) for row in x]).sum()], ids=["sum", "stack"])
def test_a_loop_over_rows_costs_in_proportion_to_them(cpu_backend, loss):
    def costs(rows):
        x, made = np.ones((rows, 4)), []
        lines = lines_run(lambda: made.append(compile_call(wire.traced_call(loss, x), cpu_backend.target)))
        return np.array([lines, made[0].peak_bytes, sum(stage.work for stage in made[0].stages)])

    assert (costs(400) <= 4.4 * costs(100)).all()


@pytest.mark.parametrize(
    ("function", "times", "x"),
    [
        (np.tanh, 400, np.ones((8, 8), complex)),
        (lambda x: x @ x, 300, np.ones((8, 8), complex)),
        (times_its_determinant, 15, np.ones((4, 4))),
    ],
    ids=["tanh", "matmul", "det"],
)
def test_compiling_takes_no_more_memory_than_is_counted(cpu_backend, function, times, x):
    lengths, call = [], wire.traced_call(repeated(function, times), x)
    compile_call(wire.traced_call(repeated(function, 3), x), cpu_backend.target)  # fills the caches of shapes
    tracemalloc.start()
    try:
        with watching(lengths.append):
            compile_call(call, cpu_backend.target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= (max(lengths) + 256) * program_cache._NODE_BYTES


@pytest.mark.parametrize("max_nodes", [100, 400, 10**6], ids=["stopped in checking", "stopped later", "finished"])
@pytest.mark.slow
def test_compiling_leaves_little_for_the_collector(cpu_backend, max_nodes):
    """A busy server seldom collects old cycles, so they would pile up outside every budget."""
    call = wire.traced_call(repeated(lambda x: np.sin(x) * x, 200), np.ones(30))
    watch = functools.partial(program_cache._check_progress, threading.Event(), max_nodes)
    gc.collect()
    gc.disable()
    try:
        with contextlib.suppress(program_cache._OutgrownError), watching(watch):
            compile_call(call, cpu_backend.target)
        assert gc.collect(0) < 200  # only what was made since: earlier tests may still be letting go of theirs
    finally:
        gc.enable()


def test_a_program_that_grows_as_it_compiles_gets_more_memory_up_to_the_limit(cpu_backend, monkeypatch):
    monkeypatch.setattr(program_cache, "_SPARE_BYTES", MIB // 4)
    settings = {"max_call_bytes": 8 * MIB, "max_program_steps": 200}
    with serving(cpu_backend, **settings) as server, gradwire.Client(server.address) as client:

        def gradient(determinants):
            return client.grad(lambda x: sum(np.linalg.det(each) for each in x))(
                np.tile(np.eye(2), (determinants, 1, 1))
            )

        np.testing.assert_allclose(gradient(20), np.tile(np.eye(2), (20, 1, 1)), atol=1e-15)
        with pytest.raises(
            gradwire.TooLargeError, match=r"too many bytes to compile; .*8,388,608 \(--max-call-bytes\)"
        ):
            client.grad(repeated(times_its_determinant, 90))(np.eye(4))
        wait_until(lambda: server.server.admission.queued_bytes == 0)


@pytest.mark.parametrize(("with_numbers", "steps_each"), [(False, 1), (True, 3)])
def test_a_loss_past_the_limit_on_steps_hears_so_as_it_gets_there(cpu_backend, with_numbers, steps_each):
    done = []

    def endless(x):
        while True:
            x = x * (len(done) + 0.5) if with_numbers else np.sin(x)
            done.append(None)

    with (
        serving(cpu_backend, max_program_steps=3000) as server,
        gradwire.Client(server.address) as client,
        pytest.raises(gradwire.TooLargeError, match=r"limit is 3,000 \(--max-program-steps\)\n  at .*np.sin\(x\)"),
    ):
        client.grad(endless)(X)
    assert len(done) == 3000 // steps_each


@pytest.mark.slow
def test_a_loss_of_200_000_steps_runs_under_the_default_limit():
    with server_process() as server, gradwire.Client(server.address) as client:
        value, gradient = client.value_and_grad(repeated(np.sin, 199_999))(X)
    x, slope = X, np.ones(3)
    for _ in range(199_999):
        x, slope = np.sin(x), slope * np.cos(x)
    np.testing.assert_allclose([value, *gradient], [x.sum(), *slope], rtol=1e-9)


def test_a_gradients_stacks_of_every_length_share_one_program(cpu_backend):
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        for count in range(1, 65):
            a = np.arange(1.0, count + 1).reshape(count, 1, 1)
            np.testing.assert_allclose(client.slogdet_grad(a, None, np.ones(count)), 1 / a, rtol=1e-15)
        assert server.server.programs.compiles == 1


def test_a_new_batch_size_compiles_no_machine_code(client, cpu_backend):
    step, counts = client.grad(lambda w, x: np.tanh(x @ w).mean(), retrace=False), []
    for rows in 1000, 1001, 777, 1500:
        np.testing.assert_allclose(step(0 * X, np.ones((rows, 3))), np.ones(3))
        counts.append(cpu_backend._loader.code.compiled)
    assert len(set(counts)) == 1


@pytest.mark.parametrize("loss", [repeated(lambda x: np.sin(x) * x, 150), by_rows], ids=["chain", "rows"])
@pytest.mark.slow
def test_a_kept_program_takes_no_more_memory_than_is_counted(cpu_backend, loss):
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        cache, x = server.server.programs.cache, np.ones((60, 20))
        client.grad(loss)(x)  # fills the caches of shapes and of machine code
        counted = cache.nbytes
        tracemalloc.start()
        try:
            client.grad(lambda x, unused: loss(x), (0, 1))(x, 1.0)
            gc.collect()
            kept = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert kept <= cache.nbytes - counted


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="it reads the server's memory from /proc")
def test_memory_levels_off_when_a_long_loss_has_a_new_batch_size_on_each_call():
    loss = repeated(lambda x: np.sin(x) * x, 1995)
    with server_process("--max-cache-bytes", "8MiB") as server, gradwire.Client(server.address) as client:
        sizes = []
        for rows in range(20, 48):
            client.grad(loss)(np.ones(rows))
            sizes.append(memory_of(server, "VmRSS"))
    assert max(sizes) <= sizes[7] + 8 * MIB
