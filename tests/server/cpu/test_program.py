"""The CPU's runtime, on executables that are built by hand."""

import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire_graph.ops.factorisations import Checked, CholeskyFactor
from gradwire_graph.ops.linalg import Matmul
from gradwire_proto.dtypes import COMPUTE, FLOAT32, FLOAT64, INT32, contents_of
from gradwire_proto.errors import NotDifferentiableError, TooLargeError
from gradwire_proto.spec import Spec
from gradwire_server import host
from gradwire_server.backends.cpu import pauses, program
from gradwire_server.backends.cpu.arenas import Arenas, ResultMemory, address_of
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.compiler.emit import combining
from gradwire_server.compiler.executable import (
    Address,
    ArrayRef,
    Buffer,
    Check,
    Executable,
    KernelLaunch,
    LibraryCall,
    Memory,
    Rows,
    Stage,
)
from gradwire_server.compiler.kernel import Element, Instruction, Kernel, Operand, Output
from tests.support.kernels import PROCESSORS

POOL = Pool(3)
LOADER = program.Loader(POOL, 1 << 26)


def block(number, nbytes=0):
    """An input's or an output's, counting from the first input."""
    return Buffer(len(Memory) + number, nbytes)


def executable_of(inputs, outputs, *stages, checks=(), arena=0, faults=0):
    scratch = max(stage.parts * stage.scratch_bytes for stage in stages)
    inputs = [Spec(each.shape, each.dtype) for each in inputs]
    return Executable(inputs, outputs, stages, b"", checks, arena, scratch, 0, faults)


def run(loaded, *inputs, check=lambda: None):
    results = loaded.run([contents_of(each) for each in inputs], check)
    specs = loaded.executable.outputs
    return [np.ndarray(spec.shape, spec.dtype, each) for spec, each in zip(specs, results, strict=True)]


def filling(bits, dtype=FLOAT64):
    body = (Instruction("constant", dtype, (), bits),)
    return Kernel((1,), (Operand(dtype, (1,)),), 0, body, (Output(Element(0), 0),))


TILE_ROWS = Rows(inside=1)
# Adds each element times its row's number to a total.
WEIGHTED_SUM = Kernel(
    (None,),
    (Operand(FLOAT64, (1,)), Operand(FLOAT64, (0,))),
    1,
    (
        Instruction("load", FLOAT64, (), Element(0)),
        Instruction("index", np.dtype(np.int64), (), 0),
        Instruction("integer", np.dtype(np.int64), (), 0),
        Instruction("add", np.dtype(np.int64), (1, 2)),
        Instruction("cast", FLOAT64, (3,)),
        Instruction("multiply", FLOAT64, (0, 4)),
    ),
    (Output(Element(1), 5, "add", accumulate=True),),
)


def weighted_sum(x, tile, parts, work=0, repeats=1):
    total = block(1, 8)
    share = Buffer(Memory.SCRATCH, 8, 64) if parts > 1 else total
    launch = KernelLaunch(WEIGHTED_SUM, (TILE_ROWS, Address(block(0), 0, 8), Address(share), Rows(before=1)))
    setup = [KernelLaunch(filling(0), (Address(share),))]
    stage = Stage([launch] * repeats, len(x), tile, setup, parts, 128, work)
    afterwards = Stage([combining(stage, share, total, FLOAT64, "add")] if parts > 1 else [])
    return LOADER.load(executable_of([x], [Spec((), FLOAT64)], stage, afterwards))


@pytest.mark.parametrize("work", [0, 1 << 31, 1 << 40])
@pytest.mark.parametrize(("tile", "parts"), [(1000, 1), (64, 1), (64, 2), (7, 5), (300, 4)])
def test_every_row_is_run_once_by_every_launch(tile, parts, work):
    x = np.arange(1000.0) % 7
    assert run(weighted_sum(x, tile, parts, work, repeats=3), x)[0] == 3 * x @ np.arange(1000)


def test_concurrent_runs_give_the_same_bits_as_lone_ones():
    inputs = list(np.random.default_rng(0).standard_normal((40, 20_000)))
    loaded = weighted_sum(inputs[0], 128, 4)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda x: run(loaded, x), inputs)) == [run(loaded, x) for x in inputs]


@pytest.mark.parametrize(("tile", "parts", "repeats"), [(10, 1, 1), (10, 3, 1), (1000, 1, 100)])
def test_a_run_stops_midway(tile, parts, repeats):
    x, looks = np.ones(1000), itertools.count(1)
    loaded = weighted_sum(x, tile, parts, 1 << 40, repeats)

    def check():
        if next(looks) >= 10:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        run(loaded, x, check=check)
    assert next(looks) <= 10 + parts
    assert run(loaded, x)[0] == repeats * 499_500


@pytest.mark.parametrize(("step_seconds", "expected"), [(1e-7, 0), (45e-6, 22), (1e-3, 0)])
def test_only_a_long_run_of_short_steps_pauses_for_other_threads(monkeypatch, step_seconds, expected):
    x, steps, slept = np.ones(1000), [], []
    clock = types.SimpleNamespace(monotonic=lambda: len(steps) * step_seconds, sleep=slept.append)
    monkeypatch.setattr(pauses, "time", clock)
    assert run(weighted_sum(x, 1, 1, 1 << 40), x, check=lambda: steps.append(None))[0] == 499_500
    assert (len(steps), len(slept)) == (1000, expected)


def test_a_short_input_is_refused():
    with pytest.raises(ValueError, match="smaller"):
        run(weighted_sum(np.ones(100), 100, 1), np.ones(99))


def matrix(number, dtype, shape, sizes, transposed, tiled_axis):
    """A reference to a block that holds a matrix, or its transpose."""
    strides = (1, shape[0]) if transposed else (shape[1], 1)
    per_row = 0 if tiled_axis is None else strides[tiled_axis] * dtype.itemsize
    return ArrayRef(Address(block(number), 0, per_row), dtype, (1, *sizes), (0, *strides))


def check_product(loader, dtype, tile, m, k, n, flips):
    """`flips` says which of the two operands and the result are column-major."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in [(m, k), (k, n)])
    a, b = ((each if dtype.kind == "c" else each.real).astype(dtype) for each in (a, b))
    rows, axis = (TILE_ROWS, 0) if tile else (m, None)
    left, right = matrix(0, dtype, (m, k), (rows, k), flips[0], axis), matrix(1, dtype, (k, n), (k, n), flips[1], None)
    call = LibraryCall(Matmul(), (left, right), (matrix(2, dtype, (m, n), (rows, n), flips[2], axis),))
    stored = [each.T if flip else each for each, flip in zip((a, b, a @ b), flips, strict=True)]
    loaded = loader.load(
        executable_of(stored[:2], [Spec(stored[2].shape, dtype)], Stage([call], m if tile else 0, tile))
    )
    assert_allclose(run(loaded, *stored[:2])[0], stored[2], atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", COMPUTE, ids=str)
@pytest.mark.parametrize("tile", [0, 1, 3])
def test_products_in_every_layout(dtype, tile):
    for m, k, n, *flips in itertools.product([1, 7], [1, 4], [1, 5], *[[False, True]] * 3):
        check_product(LOADER, dtype, tile, m, k, n, flips)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_products_whose_sides_are_not_whole_blocks(dtype, processor):
    loader = program.Loader(POOL, 1 << 26, PROCESSORS[processor])
    for m, n, *flips in itertools.product([10, 67], [3, 10, 47, 64], *[[False, True]] * 3):
        check_product(loader, dtype, 0, m, 9, n, flips)


@pytest.mark.parametrize("dtype", COMPUTE, ids=str)
@pytest.mark.parametrize("tile", [0, 17])
def test_products_that_copy_their_right_matrix(dtype, tile):
    for flips in itertools.product([False, True], repeat=3):
        check_product(LOADER, dtype, tile, 37, 9 if dtype.kind == "c" else 65, 37, flips)


def test_a_library_call_reads_unaligned_input_and_its_faults_are_raised():
    codes = Buffer(Memory.FAULTS, 4)
    a, factor = (ArrayRef(Address(block(number)), FLOAT64, (1, 20, 20), (400, 20, 1)) for number in range(2))
    call = LibraryCall(CholeskyFactor(), (a,), (factor, ArrayRef(Address(codes), INT32, (1,), (1,))))
    checks = [Check(Checked("indefinite"), (), codes, 6)]
    good = np.eye(20) + 1
    loaded = LOADER.load(executable_of([good], [Spec((20, 20), FLOAT64)], Stage([call]), checks=checks, faults=4))
    with pytest.raises(NotDifferentiableError) as raised:
        run(loaded, -good)
    assert raised.value._step == 7
    (result,) = loaded.run([memoryview(b"?" + good.tobytes())[1:]], lambda: None)
    assert_allclose(np.ndarray((20, 20), FLOAT64, result), np.linalg.cholesky(good))


def constants(*values):
    stage = Stage([KernelLaunch(filling(each, INT32), (Address(block(0), 4 * at),)) for at, each in enumerate(values)])
    return executable_of([], [Spec(len(values), INT32)], stage)


def test_equal_kernels_are_compiled_once():
    loader = program.Loader(POOL, 1 << 20)
    assert_array_equal(run(loader.load(constants(1, 2, 1)))[0], [1, 2, 1])
    assert_array_equal(run(loader.load(constants(3, 2)))[0], [3, 2])
    assert loader.code.compiled == 3


def test_evicted_code_is_freed_once_no_program_uses_it():
    loader = program.Loader(POOL, 1 << 18)
    first = loader.load(constants(0))
    for value in range(1, 50):
        loader.load(constants(value))
    before = host.resident_memory()
    for value in range(50, 350):
        loader.load(constants(value))
        assert 0 < loader.code.nbytes <= 1 << 18
    assert host.resident_memory() - before < 1 << 20
    assert run(first)[0] == 0
    loader.load(constants(0))
    assert loader.code.compiled == 351


def test_too_much_code_is_refused_before_any_is_compiled(monkeypatch):
    monkeypatch.setattr(program, "MAX_INSTRUCTIONS", 10)
    loader = program.Loader(POOL, 1 << 20)
    with pytest.raises(TooLargeError, match="the limit is 10"):
        loader.load(constants(1, 2, 3))
    assert loader.code.compiled == 0


def test_idle_arenas_are_reused_and_bounded():
    arenas = Arenas(250_000)
    taken = [arenas.take(100_000) for _ in range(3)]
    for arena in *taken, arenas.take(300_000):
        arenas.give_back(arena)
    assert arenas.idle_bytes == 200_000
    assert arenas.take(1000) not in taken
    assert arenas.take(99_000) is taken[-1]


def test_a_results_memory_is_reused_only_after_its_last_view_has_gone():
    memory, nbytes = ResultMemory(), 1 << 20
    (first,) = memory.take([nbytes])
    address, view = address_of(first, nbytes), np.frombuffer(first[64:], np.uint8)
    del first
    (second,) = memory.take([nbytes])
    assert address_of(second, nbytes) != address
    del view
    assert address_of(memory.take([nbytes])[0], nbytes) == address
