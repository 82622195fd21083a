"""The walker makes the calls that Python would, and Python's work does not grow with them."""

import contextlib
import dataclasses
import gc
import logging
import math
import sys
import threading
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire_graph import reference
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import apply
from gradwire_graph.ops.decompositions import Eigh
from gradwire_graph.ops.factorisations import CholeskyFactor
from gradwire_graph.ops.matrix_functions import Expm
from gradwire_graph.ops.sources import indices
from gradwire_graph.subgraph import subgraph_of
from gradwire_proto.dtypes import contents_of
from gradwire_server.backends import cuda
from gradwire_server.backends.base import DeviceError, ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.launching import script, table
from gradwire_server.backends.cuda.launching.recording import Registers, split
from gradwire_server.backends.cuda.selfcheck.launching import check_launching
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import Executable, NestedCall, Repeat, Stage
from tests.support.emulator import EmulatedDevice
from tests.support.graphs import traced

pytestmark = pytest.mark.cuda
both_ways = pytest.mark.parametrize("native", [True, False], ids=["walker", "one-by-one"])

N = 80  # products this large stay with cuBLAS, and are worth a branch
TILE_BYTES = 64 << 10


def repeated(turns, body, state, *stacks, reverse=False):
    loop = Loop(state.graph, turns, reverse)
    return loop.finish([body(loop.carry(state), *map(loop.row_of, stacks))], [])[0]


def powers(turns):
    return lambda a: repeated(turns, lambda a: apply("tanh", a @ a), a)


def chain(links):
    def build(a):
        for _ in range(links):
            a = apply("tanh", a @ a)
        return a

    return build


def in_tiles(x, a):
    """Each row also takes its own number, which moves with the tile as its address does."""
    numbers = indices(x.graph, x.shape)[0].astype(x.dtype)
    return (apply("tanh", x @ a + numbers / len(ROWS)) @ a).reduce("sum", 1)


def tiles_in_nested_loops(stacks, a):
    def inner(a, x):
        return a + (x.mT @ apply("tanh", x @ a)) / len(ROWS)

    return repeated(2, lambda a, xs: repeated(3, inner, a, xs, reverse=True), a, stacks)


def branches(signs, a):
    def turn(a, sign):
        ways = subgraph_of(lambda a: [apply("tanh", a @ a)], [a]), subgraph_of(lambda a: [powers(2)(a.mT)], [a])
        return Cond(*ways)(sign > 0, a)

    return repeated(signs.shape[0], turn, a, signs)


def routines_and_python(stack, a):
    def turn(a, b):
        return Expm()(a / 4) @ CholeskyFactor().results((b @ b.mT).reshape((1, 20, 20)))[0].reshape((20, 20))

    return repeated(stack.shape[0], turn, a, stack)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape) / shape[-1] ** 0.5


ROWS = random(250, N)
PROGRAMS = {
    in_tiles: [ROWS, random(N, N)],
    tiles_in_nested_loops: [random(2, 3, len(ROWS), N), random(N, N)],
    branches: [np.array([1.0, -1, -1, 1, 1]), random(N, N)],
    routines_and_python: [random(3, 20, 40), random(20, 20)],
}


def loaded(backend, build, arrays):
    target = dataclasses.replace(backend.target, tile_bytes=TILE_BYTES)
    return backend.load(compile_function(traced(build, arrays), target))


def run(backend, program, arrays, check=lambda: None, stopwatch=None):
    run = ProgramRun(program, list(map(contents_of, arrays)), check, stopwatch)
    return np.frombuffer(backend.runner(urgent=False).run_program(run)[0])


@both_ways
@pytest.mark.parametrize("build", PROGRAMS)
def test_tiles_loops_and_branches_agree_with_the_reference(cuda_device, build, native):
    backend, arrays = CudaBackend(cuda_device, native=native), PROGRAMS[build]
    (expected,) = reference.evaluate(traced(build, arrays), arrays)
    assert_allclose(run(backend, loaded(backend, build, arrays), arrays), expected.ravel(), atol=1e-10)


@pytest.mark.parametrize("build", PROGRAMS)
def test_the_walker_gives_each_kernel_the_buffers_that_python_would(emulated_device, monkeypatch, build):
    launch, seen = emulated_device.launch, {True: [], False: []}

    def note(function, blocks, arguments, shared_bytes):
        shapes = [each if isinstance(each, int) else each[1:] for each in arguments]
        seen[native].append((function.name, blocks, shapes, shared_bytes))
        launch(function, blocks, arguments, shared_bytes)

    monkeypatch.setattr(emulated_device, "launch", note)
    for native in seen:
        backend = CudaBackend(emulated_device, native=native)
        run(backend, loaded(backend, build, PROGRAMS[build]), PROGRAMS[build])
    assert seen[True] == seen[False] != []


@contextlib.contextmanager
def counting_python():
    """Lists each line of the server's that this thread runs, except for the test device's sake."""
    lines, before = [], sys.gettrace()

    def trace(frame, event, _):
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        if "gradwire_server" not in files[0] or any("support/emulator" in file for file in files):
            return None
        lines.append(event)
        return trace

    gc.disable()  # or the finalizers of other tests' objects could be counted
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)
        gc.enable()


GROWING = {
    "launches": lambda size: (chain(size), [random(N, N)]),
    "turns": lambda size: (powers(size), [random(N, N)]),
    "tiles": lambda size: (in_tiles, [random(size * 110, N), random(N, N)]),
    "branches": lambda size: (branches, [np.cos(np.arange(size)), random(N, N)]),
}


@pytest.mark.parametrize("what", GROWING)
def test_pythons_work_for_a_call_does_not_grow(cuda_device, monkeypatch, what):
    """It only wakes now and then, to see whether the call should stop. That goes by the clock, so it is put off."""
    monkeypatch.setattr(table, "_SECONDS_PER_CHECK", 600)

    def lines_run(size, native):
        backend, (build, arrays) = CudaBackend(cuda_device, native=native), GROWING[what](size)
        program = loaded(backend, build, arrays)
        with counting_python() as lines:
            run(backend, program, arrays)
        return len(lines)

    assert 0 < lines_run(3, native=True) == lines_run(12, native=True)
    assert lines_run(3, native=False) < lines_run(4, native=False)


def test_loading_does_not_grow_with_the_turns(backend):
    def cost(turns):
        executable = compile_function(traced(powers(turns), [random(N, N)]), backend.target)
        backend.load(executable)  # builds its kernels
        with counting_python() as lines:
            program = backend.load(executable)
        return len(lines), program.nbytes

    assert cost(3) == cost(2**31 - 1)


def test_loops_that_launch_nothing_take_no_turns(backend):
    executable = Executable([], [], [], b"", (), 0, 0, 0, 0)
    for _ in range(2):
        executable = dataclasses.replace(executable, stages=[Stage([Repeat(2**31 - 1, [NestedCall(executable, [])])])])
    assert backend.load(executable).schedule().script == []


@both_ways
def test_a_long_call_stops_and_gives_its_memory_back(cuda_device, native):
    def check():
        checks.append(None)
        if len(checks) == 3:
            raise gradwire.DeadlineExceededError("no longer wanted")

    backend, arrays, checks = CudaBackend(cuda_device, native=native), [random(N, N)], []
    with pytest.raises(gradwire.DeadlineExceededError):
        run(backend, loaded(backend, powers(2**31 - 1), arrays), arrays, check)
    assert backend.budget.nbytes == 0


@both_ways
@pytest.mark.parametrize("build", [powers(30), chain(30)], ids=["turns", "launches"])
def test_only_so_much_work_is_queued_ahead_of_the_gpu(emulated_device, monkeypatch, build, native):
    """Each launch is given 3 ms, so there is a mark after every fourth or so, and a wait for the mark before it."""
    monkeypatch.setattr(script.estimate, "_LAUNCH_SECONDS", 0.3 * script.SECONDS_PER_WAIT)
    launch, ahead = emulated_device.launch, []

    def note(*arguments):
        stream = emulated_device.current_stream()
        stream.deferred.append(ahead_now.pop)
        ahead_now.append(None)
        ahead.append(len(ahead_now))
        launch(*arguments)

    monkeypatch.setattr(emulated_device, "launch", note)
    backend, arrays, ahead_now = CudaBackend(emulated_device, native=native), [random(N, N)], []
    run(backend, loaded(backend, build, arrays), arrays)
    assert len(ahead) >= 30
    assert max(ahead) <= 8
    assert min(ahead[8:]) > 1, "the GPU was left with nothing to do"


@both_ways
@pytest.mark.slow
def test_a_routine_that_takes_its_matrices_one_by_one_keeps_pace_between_them(emulated_device, native):
    backend, arrays = CudaBackend(emulated_device, native=native), [random(60, 40, 40)]
    program = loaded(backend, lambda stack: Eigh().results(stack)[0], arrays)
    emulated_device.log.clear()
    run(backend, program, arrays)
    stretches = [each.count("dsyevd") for each in " ".join(emulated_device.log).split("wait")]
    assert sum(stretches) == 60
    assert max(stretches) < 40


@both_ways
def test_a_call_that_fails_ends_the_run_with_its_own_error(emulated_device, monkeypatch, native):
    def fail(*_):
        raise ArithmeticError("CUBLAS_STATUS_EXECUTION_FAILED")

    backend, arrays = CudaBackend(emulated_device, native=native), [random(N, N)]
    program = loaded(backend, powers(3), arrays)
    monkeypatch.setitem(vars(emulated_device.binding), "dgemm", fail)
    emulated_device.log.clear()
    with pytest.raises(ArithmeticError, match="EXECUTION_FAILED"):
        run(backend, program, arrays)
    assert len(emulated_device.launches) == 1  # the copy of the carry, before the loop
    assert backend.budget.nbytes == 0


def test_threads_walk_one_table_side_by_side(backend):
    signs, a = PROGRAMS[branches]
    program, found = loaded(backend, branches, [signs, a]), {}

    def call(sign):
        found[sign] = run(backend, program, [sign * signs, a])

    threads = [threading.Thread(target=call, args=(sign,)) for sign in (1, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for sign in 1, -1:
        (expected,) = reference.evaluate(traced(branches, [signs, a]), [sign * signs, a])
        assert_allclose(found[sign], expected.ravel(), atol=1e-10)


def test_a_stopwatch_times_the_launches_inside_a_loop(backend):
    arrays, stopwatch = [random(N, N)], Stopwatch()
    program = loaded(backend, powers(3), arrays)
    assert_allclose(run(backend, program, arrays, stopwatch=stopwatch), run(backend, program, arrays))
    timed = {origins for origins, _ in stopwatch.costliest(99)}
    assert timed == {each.origins for each in program.executable.launches() if hasattr(each, "origins")}


@pytest.mark.parametrize("offset", [0, 1, -1, 2**63 - 1, -(2**63)])
def test_a_placeholder_comes_apart_into_its_register_and_offset(offset):
    registers = Registers()
    assert [split(each + offset) for each in (0, registers.new(), registers.new())] == [(n, offset) for n in range(3)]


def test_the_self_check_has_each_kind_of_step(backend, monkeypatch):
    programs, load = [], backend.load
    monkeypatch.setattr(backend, "load", lambda executable: programs.append(load(executable)) or programs[-1])
    check_launching(backend)
    loops = [step for step in programs[0].schedule().script if isinstance(step, script.Loop)]
    assert sorted(any(isinstance(step, script.Choice) for step in loop.body) for loop in loops) == [False, True]
    assert all(loop.turns > 1 and loop.cursors for loop in loops)


@pytest.fixture
def device(monkeypatch):
    """One of the test's own, on which only the launching is checked."""
    monkeypatch.setattr(cuda, "self_check", lambda backend: None)
    monkeypatch.setattr("gradwire_server.backends.cuda.code.MODULES", [])
    with contextlib.closing(EmulatedDevice()) as device:
        yield device


FAULTS = {
    "nothing": (None, None),
    "a lost wait": ("cuEventSynchronize", lambda event: None),
    "a lost launch": ("cuLaunchKernel", lambda a, b, c, d, e, f, g, h, i, j, k: None),
    "a missing symbol": ("function", lambda name: getattr(math, name)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_walker_that_fails_its_self_check_gives_way_to_python(device, caplog, fault):
    name, broken = FAULTS[fault]
    if name:
        setattr(device.driver, name, broken)
    with caplog.at_level(logging.WARNING):
        backend, arrays = cuda.checked_backend(device), PROGRAMS[branches]
    assert ("will launch one by one from Python" in caplog.text) == bool(name)
    (expected,) = reference.evaluate(traced(branches, arrays), arrays)
    assert_allclose(run(backend, loaded(backend, branches, arrays), arrays), expected.ravel(), atol=1e-10)


def test_a_gpu_that_fails_both_ways_is_refused(device, caplog):
    device.binding.dgemm = lambda *_: None
    with pytest.raises(DeviceError, match="self-check: the carry of a loop with a branch differs"):
        cuda.checked_backend(device)
    assert "one by one" not in caplog.text
