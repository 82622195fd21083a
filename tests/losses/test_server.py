"""What the server does with a program: before it runs, and while it does."""

import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import json_format

import gradwire
from gradwire._functions.function import TracedFunction
from gradwire_graph.plans import plan_call
from gradwire_graph.wire.losses import program_key
from gradwire_proto.v1 import graph_pb2
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.backends.cpu.arenas import Arenas
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.compiler.executable import LibraryCall
from gradwire_server.engine.compiled import stack_of
from tests.support import wire
from tests.support.memory import OBJECT_BYTES, peak_bytes
from tests.support.servers import Gate, Watched, bare_stub, serving, wait_until

INVALID, UNSUPPORTED, TOO_LARGE = pb.REASON_INVALID_ARGUMENT, pb.REASON_UNSUPPORTED, pb.REASON_TOO_LARGE


def graph_step(op, *arguments, **attributes):
    return {"op": op, "arguments": arguments, "attributes": [{"name": k} | v for k, v in attributes.items()]}


def graph(*steps, outputs=None, **changes):
    fields = {"steps": steps, "outputs": [len(steps)] if outputs is None else outputs}
    return pb.Call(value_and_grad={"inputs": [wire.tensor(np.zeros(2))], "graph": fields, "wrt": [0]} | changes)


def encoded(**fields):
    return pb.Call(value_and_grad=fields)


def ints(*values):
    return {"integers": {"values": values}}


EXP, TOTAL = graph_step("exp", 0), graph_step("sum", 0, axes=ints(0))


@pytest.fixture(scope="module")
def backend(cpu_backend):
    return Watched(cpu_backend)


@pytest.fixture(scope="module")
def stub(backend):
    with serving(backend, max_program_steps=100) as server, bare_stub(server.address) as stub:
        yield stub


@pytest.fixture
def refusal(backend, stub):
    """A call's error. It must cost no compute, and do no harm to the next call of its message."""

    def error_of(call):
        backend.seen.clear()
        refused, after = wire.compute(stub, call, graph(EXP, graph_step("sum", 1, axes=ints(0))))
        assert [np.frombuffer(tensor.data).tolist() for tensor in after.tensors] == [[2], [1, 1]]
        assert len(backend.seen) == 1
        return refused.error

    return error_of


def total_after_broadcast(op, x, *dims):
    steps = graph_step("broadcast", 0, dims=ints(*dims, *x.shape)), graph_step(op, 1)
    return graph(*steps, graph_step("sum", 2, axes=ints(*range(len(dims) + x.ndim))), inputs=[wire.tensor(x)])


@pytest.mark.parametrize(
    ("call", "reason", "step", "words"),
    [
        (graph(graph_step("exp", 1)), INVALID, 1, "step 1 (exp): it refers to value 1, but only 1 come before"),
        (graph(TOTAL, graph_step("add", 1)), INVALID, 2, "it has 1 arguments; expected 2"),
        (graph(graph_step("")), INVALID, 1, "it has no op"),
        (graph(graph_step("airy", 0)), UNSUPPORTED, 1, "step 1 (airy): the server has no such op"),
        (graph(graph_step("lu", 0)), UNSUPPORTED, 1, "the server has no such op"),
        (graph(graph_step("a\nb", 0)), UNSUPPORTED, 1, "step 1 (unknown)"),
        (graph(graph_step("sum", 0)), INVALID, 1, "its attribute axes is missing"),
        (graph(graph_step("sum", 0, axes={"integer": 0})), INVALID, 1, "axes is given as integer; expected integers"),
        (graph(graph_step("exp", 0, base={"integer": 2})), UNSUPPORTED, 1, "an unknown attribute, base"),
        (graph(TOTAL | {"attributes": TOTAL["attributes"] * 2}), INVALID, 1, "it has the attribute axes twice"),
        (graph(graph_step("sum", 0, axes={"integers": {"values": [0] * 33}})), TOO_LARGE, 1, "axes has 33 values"),
        (graph(graph_step("cast", 0, dtype={"dtype": 99})), UNSUPPORTED, 1, "unknown dtype, number 99"),
        (graph(TOTAL, outputs=[]), INVALID, 0, "the graph has no outputs"),
        (graph(TOTAL, outputs=[2]), INVALID, 0, "an output is value 2"),
        (graph(EXP, graph_step("reshape", 1, dims=ints(3))), INVALID, 2, "shape (2,) cannot become (3,)"),
        (graph(EXP, graph_step("reshape", 1, dims=ints(-1, -2))), INVALID, 2, "cannot be negative"),
        (graph(EXP, graph_step("matmul", 0, 1)), INVALID, 2, "expected a matrix"),
        (graph(graph_step("slice", 0, starts=ints(1), steps=ints(1), dims=ints(2))), INVALID, 1, "do not fit"),
        (graph(EXP), INVALID, 0, "the loss has shape (2,)"),
        (graph(TOTAL, wrt=[1]), INVALID, 0, "wrt lists input 1"),
        (graph(TOTAL, wrt=[0, 0]), INVALID, 0, "wrt lists an input twice"),
        (graph(TOTAL, inputs=[wire.tensor(gradwire.Spec((2,), "d"))]), INVALID, 0, "input 0 has no data"),
        (total_after_broadcast("exp", np.zeros(2), 1 << 20, 1 << 20), TOO_LARGE, 0, "(--max-call-work)"),
        (total_after_broadcast("inverse", np.eye(32), 1 << 26), TOO_LARGE, 0, "(--max-call-bytes)"),
        (total_after_broadcast("exp", np.zeros(2), 1 << 40, 1 << 40), TOO_LARGE, 1, "too large"),
        (encoded(wrt=[0]), INVALID, 0, "value_and_grad: it has no graph"),
        (graph(*[TOTAL] * 101), TOO_LARGE, 0, "101 steps or inputs; the server's limit is 100 (--max-program-steps)"),
        (graph(graph_step("concatenate", *[0] * 500, axis={"integer": 0})), TOO_LARGE, 0, "125 steps or inputs"),
        (encoded(encoded_graph=b"\xff"), INVALID, 0, "encoded_graph is not a valid Graph"),
        (encoded(encoded_graph=b"\x18\x01"), UNSUPPORTED, 0, "the graph has an unknown field, number 3"),
        (encoded(graph_digest=b"short"), INVALID, 0, "graph_digest has 5 bytes; expected 32"),
    ],
)
def test_a_malformed_graph_is_refused_before_any_compute(refusal, call, reason, step, words):
    error = refusal(call)
    assert (error.reason, error.step) == (reason, step)
    assert words in error.message


def test_a_client_that_sends_steps_and_a_loss_is_told_to_upgrade(refusal):
    # What the client of commit c83598c sent for np.exp(x).sum().
    request = bytes.fromhex(
        "0a3e0900789ce187f6134062330a1708041201021a1000000000000000000000"
        "00000000000012070a010012020807120a0a01015a0508011201001802220100"
    )
    error = refusal(pb.ComputeRequest.FromString(request).calls[0])
    assert error.reason == UNSUPPORTED
    assert "no longer takes a loss as `steps` and `loss`; upgrade the client" in error.message


def test_the_programs_of_a_message_share_the_limit_on_steps(stub):
    first, second = wire.compute(stub, graph(*[TOTAL] * 60), graph(*[TOTAL] * 61))
    assert first.tensors
    assert "the server's limit is 100, for all the programs of a message" in second.error.message


def test_the_graph_in_the_docs_gives_its_sum_of_squares(stub):
    text, *_ = re.findall(r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/protocol.md").read_text(), re.DOTALL)
    (result,) = wire.compute(stub, json_format.Parse(text, pb.Call()))
    assert [np.frombuffer(tensor.data, "f").tolist() for tensor in result.tensors] == [[25], [6, 8]]


def test_describe_lists_each_op_with_its_arguments_and_attributes(stub):
    ops = {op.name: op for op in stub.Describe(pb.DescribeRequest()).graph_ops}
    assert (ops["exp"].arguments, ops["concatenate"].arguments) == (1, -1)
    assert ops["solve_triangular"].attributes == [
        graph_pb2.AttributeInfo(name="lower", type="flag", required=True),
        graph_pb2.AttributeInfo(name="adjoint", type="flag"),
    ]


@pytest.fixture
def run_of(cpu_backend):
    """Has a server compute a gradient, and gives the run that its back end was asked for."""
    with serving(backend := Watched(cpu_backend)) as server, gradwire.Client(server.address) as client:

        def run(loss, *arguments, argnums=0):
            client.grad(loss, argnums)(*arguments)
            return backend.seen[-1]

        yield run


def test_values_are_freed_after_their_last_use(run_of):
    def chain(x):
        for _ in range(100):
            x = (x - x.mean()) * 0.5  # the gradient reads none of these
        return x.sum()

    assert run_of(chain, x := np.ones(1 << 17)).program.peak_bytes <= 4 * x.nbytes


def views_of_large_values(x):
    """Only a corner of each product is needed later, but a view of it would keep all of it alive."""
    corners = [np.sin((x * scale) @ x)[:1, :1] for scale in np.linspace(0.5, 1, 10)]
    return np.concatenate(corners).prod()


@pytest.mark.parametrize(
    ("loss", "shape", "dtype"),
    [
        (lambda x: np.tanh(np.tanh(x @ x.T)).prod(0).sum(), (300, 300), "d"),
        (lambda x: np.linalg.det(x) + np.linalg.slogdet(x)[1] + np.linalg.inv(x).max(), (300, 300), "d"),
        (lambda x: np.linalg.solve(np.linalg.cholesky(x), x).sum(), (300, 300), "d"),
        (lambda x: np.linalg.qr(x, "complete").Q[:, :100].sum() + np.linalg.norm(x.astype("e")), (300, 100), "d"),
        (lambda x: np.linalg.qr(x).Q.sum(), (2000, 100), "f"),
        (lambda x: np.linalg.slogdet(x)[1].sum(), (100_000, 2, 2), "f"),
        (views_of_large_values, (300, 300), "d"),
    ],
    ids=["products", "lu", "cholesky", "complete qr", "float32 qr", "batched slogdet", "views"],
)
def test_the_budget_covers_what_a_program_takes(run_of, cpu_backend, monkeypatch, loss, shape, dtype):
    monkeypatch.setattr(cpu_backend._loader, "arenas", Arenas(0))  # memory kept from a run would go unseen
    run = run_of(loss, x := np.broadcast_to(np.eye(*shape[-2:]) + 1e-3, shape).astype(dtype))
    used = peak_bytes(lambda: run.program.run(run.inputs, lambda: None))
    assert x.nbytes < used <= run.program.peak_bytes + x.nbytes + OBJECT_BYTES


def test_only_the_gradients_that_are_needed_are_computed(run_of):
    def loss(w, data):
        return np.sum(np.linalg.inv(w) @ np.linalg.qr(data).Q) + np.linalg.det(data)

    def library_calls(argnums):
        stages = run_of(loss, np.eye(40), np.eye(40), argnums=argnums).program.executable.stages
        return sum(isinstance(launch, LibraryCall) for stage in stages for launch in stage.launches)

    neither, first, second, both = map(library_calls, [(), 0, 1, (0, 1)])
    assert neither < min(first, second) <= max(first, second) < both


def test_a_cancelled_program_stops_at_its_next_check(cpu_backend):
    checks, gate, backend = [], Gate(lambda count: count == 3), Watched(cpu_backend)

    def run_program(run):
        def check():
            checks.append(run.check.__self__)
            gate(len(checks))
            run.check()

        return cpu_backend.run_program(run._replace(check=check))

    backend.run_program = run_program
    with serving(backend) as server, gradwire.Client(server.address) as client:
        future = client.grad(lambda x: sum(np.linalg.inv(x * n).sum() for n in range(1, 9))).future(np.eye(50))
        assert gate.reached.wait(30)
        assert future.cancel()
        wait_until(lambda: checks[0].abandoned)
        gate.open()
        wait_until(lambda: server.server.admission.queued_bytes == 0)
    assert len(checks) == 3


@pytest.mark.cuda
def test_on_cuda_held_data_stays_on_the_device(emulated_device):
    backend, data = CudaBackend(emulated_device), np.arange(6.0).reshape(3, 2)
    with serving(backend) as server, gradwire.Client(server.address) as client:
        with client.hold(data) as held:
            gradient, uploads = client.grad(lambda w: np.sum(held @ np.linalg.inv(w))), []
            for _ in range(3):
                emulated_device.log.clear()
                np.testing.assert_allclose(gradient(np.eye(2)), -data.T @ np.ones((3, 2)))
                uploads.append(emulated_device.log.count("upload"))
            assert uploads[0] > uploads[1] == uploads[2] == 1
            assert backend.budget.copies == 1
        wait_until(lambda: not backend.budget.copies)


def test_plans_are_freed_without_the_collector():
    request = TracedFunction.of_loss(lambda x: np.linalg.solve(x, x).prod())(None, np.eye(2))
    single = plan_call.__wrapped__("det_grad", (("x", (2, 2), np.dtype("d")), ("out_grad", (), np.dtype("d"))), ())
    assert program_key(request.plan)
    assert stack_of(single)
    references = [weakref.ref(request.plan), weakref.ref(single)]
    del request, single
    assert [reference() for reference in references] == [None, None]
