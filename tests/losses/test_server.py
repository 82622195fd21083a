"""What the server does with a program: before it runs, and while it does."""

import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from gradwire_graph.rules.program import plan_program
from gradwire_server.programs import compile_program

import gradwire
from gradwire._losses import Loss
from gradwire_graph.plans import plan_call
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.job import bytes_needed
from tests.support import wire
from tests.support.servers import Watched, bare_stub, serving, wait_until

INVALID, UNSUPPORTED, TOO_LARGE = pb.REASON_INVALID_ARGUMENT, pb.REASON_UNSUPPORTED, pb.REASON_TOO_LARGE
EXP = {"arguments": [0], "elementwise": {"function": "FUNCTION_EXP"}}
SUM = {"arguments": [1], "reduce": {"kind": "REDUCTION_SUM", "axes": [0]}}


def program(*steps, **changes):
    fields = {"inputs": [wire.tensor(np.zeros(2))], "steps": steps, "loss": len(steps), "wrt": [0]}
    return pb.Call(value_and_grad=fields | changes)


def spread(*dims):
    """The sum of an exponential, after a broadcast."""
    steps = {"arguments": [0], "broadcast": {"dims": [*dims, 2]}}, EXP | {"arguments": [1]}
    return program(*steps, {"arguments": [2], "reduce": {"kind": "REDUCTION_SUM", "axes": range(len(dims) + 1)}})


@pytest.mark.parametrize(
    ("call", "reason", "step", "words"),
    [
        (
            program(EXP | {"arguments": [2]}, SUM),
            INVALID,
            1,
            "step 1 (exp): it refers to value 2, but only 1 come before",
        ),
        (program(EXP, SUM | {"arguments": [2]}), INVALID, 2, "it refers to value 2"),
        (program(EXP | {"arguments": [-1]}, SUM), INVALID, 1, "it refers to value -1"),
        (program(EXP | {"arguments": [0, 0]}, SUM), INVALID, 1, "it has 2 arguments; expected 1"),
        (program(EXP, {"arguments": [1], "reshape": {"dims": [3]}}), INVALID, 2, "shape (2,) cannot become (3,)"),
        (program(EXP, {"arguments": [1], "reshape": {"dims": [-1, -2]}}), INVALID, 2, "cannot be negative"),
        (program(EXP, {"arguments": [0, 1], "matmul": {}}), INVALID, 2, "expected a matrix"),
        (program({"arguments": [0], "slice": {"starts": [1], "steps": [1], "dims": [2]}}), INVALID, 1, "do not fit"),
        (program({"arguments": [0]}), INVALID, 1, "it has no op"),
        (program(EXP | {"elementwise": {"function": 99}}), UNSUPPORTED, 1, "function has an unknown value, number 99"),
        (program(EXP), INVALID, 0, "the loss has shape (2,)"),
        (program(EXP, SUM, loss=3), INVALID, 0, "the loss is value 3"),
        (program(EXP, SUM, wrt=[1]), INVALID, 0, "wrt lists input 1"),
        (program(EXP, SUM, wrt=[0, 0]), INVALID, 0, "wrt lists an input twice"),
        (program(EXP, SUM, inputs=[wire.tensor(gradwire.Spec((2,), "d"))]), INVALID, 0, "input 0 has no data"),
        (
            program(*[EXP] * 4096, SUM),
            TOO_LARGE,
            0,
            "4,097 steps or inputs; the server's limit is 4,096 (--max-program-steps)",
        ),
        (spread(1 << 20, 1 << 20), TOO_LARGE, 0, "(--max-call-bytes)"),
        (spread(1 << 40, 1 << 40), TOO_LARGE, 1, "too large"),
    ],
)
def test_a_malformed_program_is_refused_before_any_compute(formula_backend, call, reason, step, words):
    with serving(backend := Watched(formula_backend)) as server, bare_stub(server.address) as stub:
        refused, after = wire.compute(stub, call, program(EXP, SUM))
    assert (refused.error.reason, refused.error.step) == (reason, step)
    assert words in refused.error.message
    assert [np.frombuffer(tensor.data).tolist() for tensor in after.tensors] == [[2], [1, 1]]
    assert len(backend.seen) == 1


def run(backend, loss, *arguments, argnums=0):
    request = Loss(loss, argnums, with_value=True)(None, *arguments)
    contents = {name: array.tobytes() for name, array in request.arrays.items()}
    tracemalloc.start()
    try:
        backend.run_program(ProgramRun(compile_program(request.plan), contents, {}, lambda: None))
        return tracemalloc.get_traced_memory()[1] + request.plan.input_bytes, bytes_needed(request.plan)
    finally:
        tracemalloc.stop()


def test_values_are_freed_after_their_last_use(formula_backend):
    def chain(x):
        for _ in range(100):
            x = (x + 1) * 0.5  # the gradient reads none of these
        return x.sum()

    used, budgeted = run(formula_backend, chain, x := np.ones(1 << 17))
    assert used <= budgeted <= 6 * x.nbytes


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: np.tanh(np.tanh(x @ x.T)).prod(0).sum(),
        lambda x: np.linalg.det(x) + np.linalg.slogdet(x)[1] + np.linalg.inv(x).max(),
        lambda x: np.linalg.solve(np.linalg.cholesky(x), x).sum(),
        lambda x: np.linalg.qr(x[:, :100], "complete").Q[:, :100].sum() + np.linalg.norm(x.astype("e")),
    ],
)
def test_the_budget_covers_what_a_program_takes(formula_backend, loss):
    used, budgeted = run(formula_backend, loss, np.eye(300) + 1e-3)
    assert used <= budgeted


def test_only_the_gradients_that_are_needed_are_computed(formula_backend):
    def loss(w, data):
        return np.sum(np.linalg.inv(w) @ np.linalg.qr(data).Q) + np.linalg.det(data)

    for argnums, launches in ((), 0), (0, 1), (1, 2), ((0, 1), 3):
        before = formula_backend.launches.total()
        run(formula_backend, loss, np.eye(2), np.eye(2), argnums=argnums)
        assert formula_backend.launches.total() - before == launches


def test_a_cancelled_program_stops_at_its_next_step(formula_backend):
    checks, started, backend = [], threading.Event(), Watched(formula_backend)

    def run_program(program):
        def check():
            checks.append(len(checks))
            if len(checks) == 5:
                started.set()
                wait_until(lambda: program.check.__self__.abandoned)
            program.check()

        return formula_backend.run_program(program._replace(check=check))

    backend.run_program = run_program
    with serving(backend) as server, gradwire.Client(server.address) as client:
        future = client.grad(lambda x: sum(np.sin(x * index) for index in range(50))).future(1.0)
        assert started.wait(30)
        assert future.cancel()
        wait_until(lambda: server.server.admission.queued_bytes == 0)
    assert len(checks) == 5


def test_on_cuda_held_data_stays_on_the_device_and_the_gradient_kernels_run(emulated_device):
    backend, data = CudaBackend(emulated_device), np.arange(6.0).reshape(3, 2)
    with serving(backend) as server, gradwire.Client(server.address) as client:
        with client.hold(data) as held:
            gradient = client.grad(lambda w: np.sum(held @ np.linalg.inv(w)))
            for uploads in 2, 1, 1:
                emulated_device.log.clear()
                np.testing.assert_allclose(gradient(np.eye(2)), -data.T @ np.ones((3, 2)))
                assert [emulated_device.log.count(each) for each in ("upload", "inverse_grad", "download")] == [
                    uploads,
                    1,
                    1,
                ]
            assert backend.budget.copies == 1
        wait_until(lambda: not backend.budget.copies)


def test_a_plan_is_freed_without_the_collector():
    traced = Loss(lambda x: np.linalg.solve(x, x).prod(), 0, with_value=True)(None, np.eye(2)).plan
    plans = [
        plan_program.__wrapped__(traced.params["program"]),
        plan_call.__wrapped__("det_grad", (("x", (2, 2), np.dtype("d")), ("out_grad", (), np.dtype("d"))), ()),
    ]
    assert all(map(bytes_needed, plans))
    references = list(map(weakref.ref, plans))
    del plans
    assert [reference() for reference in references] == [None, None]
