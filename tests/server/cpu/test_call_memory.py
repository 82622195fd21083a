"""A `*_grad` call takes no more memory than it is charged, and a huge one is charged little beyond its arrays."""

import itertools
import math

import numpy as np
import pytest

import gradwire
from gradwire_proto.dtypes import BFLOAT16, COMPLEX64, FLOAT16, FLOAT32, FLOAT64, contents_of
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cpu.arenas import Arenas
from gradwire_server.engine.compiled import compile_gradient, workspace_bytes
from gradwire_server.engine.job import Job, Part
from gradwire_server.engine.launches import run_alone
from tests.support.local import request_of
from tests.support.memory import OBJECT_BYTES, peak_bytes
from tests.support.oracle import Problem
from tests.support.servers import serving
from tests.support.table import TABLE

MIB = 1 << 20
# How many matrices, and their shorter side.
SIZES = [(3000, 3), (1, 130), (33, 3), (20_000, 1), (10, 40), (1, 400)]


@pytest.fixture(scope="module")
def backend():
    backend = CpuBackend(threads=3)
    backend._loader.arenas = Arenas(0)  # memory that was kept from an earlier run would go unseen
    return backend


def charged_workspace(backend, op, arguments):
    """It asserts that the call stays within that. A few items take the scratch memory of a whole tile too."""
    request = request_of(op, arguments)
    plan, compiled = request.plan, compile_gradient(backend, request.plan)
    contents = {name: contents_of(np.ascontiguousarray(array)) for name, array in request.arrays.items()}
    runner, workspace = backend.runner(urgent=False), workspace_bytes(plan, compiled)

    def run():
        job = Job(plan, compiled, contents, lambda: None)
        for start in range(0, job.items, job.batching.max_items):
            run_alone(runner, Part(job, start, min(start + job.batching.max_items, job.items)))
        assert (job.done, job.error) == (True, None)

    run()  # starts the threads, and imports what the library needs
    one_tile = sum(stage.scratch_bytes for stage in compiled.program.executable.stages if stage.any_length)
    assert peak_bytes(run) <= plan.result_bytes + workspace + one_tile + OBJECT_BYTES, (plan.specs, plan.params)
    return workspace


def calls(op, dtype, count, n):
    """The arguments of each form of the call on tall matrices, and of its first on square and wide ones."""
    tall, square, wide = (TABLE[op].forms((count,), *sides) for sides in [(2 * n, n), (n, n), (n, 2 * n)])
    samples = [*tall, square[0], *wide[: tall[0].shape[-2] != n]]
    for sample in {sample.name: sample for sample in samples if dtype in sample.dtypes}.values():
        yield Problem(sample, dtype).arguments()


def cases():
    """Every size in single precision. The other dtypes take the sizes in turn."""
    others = itertools.cycle([FLOAT16, FLOAT64, COMPLEX64])
    for index, size in enumerate(SIZES):
        yield pytest.param(FLOAT32, *size, marks=[pytest.mark.slow] * (index >= 2))
        yield pytest.param(next(others), *size, marks=pytest.mark.slow)


@pytest.mark.parametrize("op", TABLE)
@pytest.mark.parametrize(("dtype", "count", "n"), list(cases()), ids=str)
def test_every_call_stays_within_its_charge(backend, op, dtype, count, n):
    for arguments in calls(op, dtype, count, n):
        charged_workspace(backend, op, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("op", TABLE)
def test_rounding_doubles_to_bfloat16_is_charged(backend, op):
    for arguments in calls(op, FLOAT64, 1, 200):
        narrowed = [name for name, each in arguments.items() if isinstance(each, np.ndarray) and "grad" not in name]
        if op in ("eigh_grad", "svd_grad"):  # 16 bits would blur the gaps between their values
            arguments["w" if op == "eigh_grad" else "s"][:] = np.arange(arguments[narrowed[1]].shape[-1], 0, -1)
        charged_workspace(backend, op, arguments | {name: arguments[name].astype(BFLOAT16) for name in narrowed})


@pytest.mark.parametrize(("count", "n"), SIZES[:2])
def test_a_complete_svd_stays_within_its_charge(backend, count, n):
    u, s, vh = np.linalg.svd(np.random.default_rng(0).standard_normal((count, 2 * n, n)))
    charged_workspace(backend, "svd_grad", {"u": u, "s": s, "vh": vh, "u_grad": u, "s_grad": s, "vh_grad": vh})


@pytest.mark.parametrize("shape", [(3000, 3000), (500_000, 1), (1, 500_000), (80, 80, 80)])
def test_a_mask_stores_no_indices(backend, shape):
    """A stack of items may share one stored mask, at a byte an element. A large item stores nothing."""
    most = OBJECT_BYTES + (math.prod(shape) if math.prod(shape) < MIB else 0)
    assert charged_workspace(backend, "fill_diagonal_grad", {"out_grad": np.ones(shape, np.uint8), "wrap": True}) < most
    if len(shape) == 2:
        factors = {"l_grad": np.ones((shape[0], min(shape)), "e"), "u_grad": np.ones((min(shape), shape[1]), "e")}
        assert charged_workspace(backend, "lu_unpack_grad", factors) < most


def test_a_huge_reduction_runs_in_little_more_than_its_input_and_result(backend):
    x = np.zeros(9_000_000, np.float32)
    x[5] = 1
    with serving(backend, max_call_bytes=2 * x.nbytes + MIB) as running, gradwire.Client(running.address) as client:
        np.testing.assert_array_equal(client.reduce_grad("amax", x, np.float32(1)), x)
