"""One program runs a stack of any length, with its library calls, and builds nothing for a new length."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gradwire_graph import reference
from gradwire_graph.graph import apply
from gradwire_graph.ops.decompositions import Eigh
from gradwire_graph.ops.gradients import InverseGrad, QrGrad
from gradwire_graph.ops.matrix_functions import Expm
from gradwire_graph.ops.sequences import Cumsum
from gradwire_proto.dtypes import INT32, contents_of
from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.compiler import compile_function, compile_items
from tests.support.graphs import traced

pytestmark = pytest.mark.cuda


def attention(q, k, v):
    scores = q @ k.mT * 0.1
    return apply("exp", scores - scores.reduce("logsumexp", -1, keepdims=True)) @ v


def near_pairs(x):
    apart = x.reshape((*x.shape, 1)) - x
    return apply("exp", -apart * apart).reduce("sum", 1)


# The function of one item, and its inputs' shapes.
CASES = {
    "short rows": (lambda x: x / x.reduce("frobenius_norm", 0), [(3,)]),
    "long rows": (lambda x: x - x.reduce("logsumexp", 0), [(2100,)]),
    "pairs": (near_pairs, [(90,)]),
    "attention": (attention, [(40, 36)] * 3),
    "a gradient's routine": (InverseGrad(), [(12, 12)] * 2),
    "an inverse": (lambda a: apply("inverse", a @ a.mT), [(10, 30)]),
    "eigenvalues": (lambda a: Eigh().results(a + a.mT)[0], [(6, 6)]),
    "running totals": (lambda x: Cumsum()(x * x), [(100,)]),
    "work for the host": (lambda a: Expm()(a * 0.1), [(5, 5)]),
}


def run(backend, program, stacks):
    run = ProgramRun(program, list(map(contents_of, stacks)), lambda: None, items=len(stacks[0]))
    return backend.runner(urgent=False).run_program(run)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "short rows")) for x in CASES])
def test_a_stack_of_any_length_needs_no_new_build(cuda_device, monkeypatch, name):
    (build, shapes), backend = CASES[name], CudaBackend(cuda_device)
    stacks = [np.random.default_rng(seed).standard_normal((11, *shape)) for seed, shape in enumerate(shapes)]
    function = traced(build, [stack[0] for stack in stacks])
    expected = np.stack([reference.evaluate(function, item)[0] for item in zip(*stacks, strict=True)])
    executable = compile_items(function, backend.target)
    *earlier, stage = executable.stages
    assert stage.any_length
    # With tiles of four items, these lengths end inside the first tile, at its end, and inside a later one.
    program = backend.load(dataclasses.replace(executable, stages=[*earlier, stage._replace(tile=4)]))
    monkeypatch.setattr(backend.loader.generated, "get", None)
    for items in 1, 3, 4, 9, 11, 3:
        found = run(backend, program, [stack[:items] for stack in stacks])[0]
        assert_allclose(np.frombuffer(found), expected[:items].ravel(), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n"), [(3, 3), (7, 5), (70, 70)], ids=["generated", "routine", "cuBLAS"])
def test_each_item_has_its_own_fault(backend, m, n):
    q, r = np.linalg.qr(np.random.default_rng(0).standard_normal((6, m, n)))
    r[2, 1, 1] = r[5, 0, 0] = 0
    function = traced(QrGrad(given=("q", "r", "q_grad")), [q[0], r[0], q[0]])
    result, codes = run(backend, backend.load(compile_items(function, backend.target)), [q, r, q[::-1].copy()])
    assert np.frombuffer(codes, INT32).tolist() == [0, 0, 2, 0, 0, 1]
    expected = reference.evaluate(function, [q[3], r[3], q[2]])[0]
    assert_allclose(np.ndarray(q.shape, float, result)[3], expected, atol=1e-9)


def test_a_short_stack_takes_little_memory_and_few_blocks(emulated_device, monkeypatch):
    backend, x = CudaBackend(emulated_device, native=False), np.ones((600, 3))
    program = backend.load(compile_items(traced(CASES["short rows"][0], [x[0]]), backend.target))
    leases, grids, lease, launch = [], [], backend.budget.lease, emulated_device.launch
    monkeypatch.setattr(backend.budget, "lease", lambda *given: (leases.append(given[0]), lease(*given))[1])
    monkeypatch.setattr(emulated_device, "launch", lambda *given: (grids.append(given[1]), launch(*given)))
    for items in 2, 600:
        run(backend, program, [x[:items]])
    assert leases[0] <= 2048 < 2 * x.nbytes <= leases[1] <= 2 * x.nbytes + 2048
    assert grids == [1, 3]


def test_the_schedules_of_many_lengths_stay_within_the_size_of_their_program(emulated_device):
    backend, y = CudaBackend(emulated_device), np.ones((12, 12))
    program = backend.load(compile_items(traced(InverseGrad(), [y, y]), backend.target))
    first = {items: program.schedule(items) for items in range(2, 100)}
    kept = [schedule for items, schedule in reversed(first.items()) if program.schedule(items) is schedule]
    assert 8 <= len(kept) < len(first)
    assert sum(schedule.nbytes for schedule in kept) < program.nbytes


@pytest.mark.slow
def test_batched_products_run_in_tiles(backend):
    arrays = list(np.random.default_rng(0).standard_normal((3, 2, 150, 20)))
    function = traced(attention, arrays)
    executable = compile_function(function, dataclasses.replace(backend.target, tile_bytes=100_000))
    assert any(hasattr(x, "op") for stage in executable.stages if stage.tile < stage.rows for x in stage.launches)
    (found,) = run(backend, backend.load(executable), arrays)
    assert_allclose(np.frombuffer(found), reference.evaluate(function, arrays)[0].ravel(), atol=1e-12)
