"""A run with guards is a run like any other: it shares launches, and keeps to the budgets and to its call's time."""

import asyncio
import contextlib

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire._functions.function import TracedFunction
from gradwire_graph.guards import Guards
from gradwire_graph.wire.losses import write_loss
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_proto.v1 import service_pb2_grpc
from gradwire_server.admission import compiling
from gradwire_server.admission.budget import Budget
from gradwire_server.compiler import compile_loss
from tests.support.runs import recorded_runs
from tests.support.servers import Gate, Queue, Watched, serving, wait_until

pytestmark = pytest.mark.filterwarnings("error::gradwire.NonFiniteGradientWarning")

X = np.array([-1.0, 4])


def masked(x):
    return np.where(x >= 0, np.sqrt(x), 0).sum()


def slopes(x):
    with np.errstate(all="ignore"):
        return np.where(x >= 0, 0.5 / np.sqrt(x), 0)


def products(x):
    """Its guards take several times the memory that it does."""
    roots = np.sqrt(x)
    return np.where(x[:, :1] > 0, roots @ x[1:].T, 0).sum()


@pytest.fixture
def guarded_compilations(monkeypatch):
    """A gate in front of them."""

    def gated(*arguments, guards, **options):
        gate(guards)
        return compile_loss(*arguments, guards=guards, **options)

    gate = Gate(lambda guards: guards == Guards.ON)
    monkeypatch.setattr(compiling, "compile_loss", gated)
    yield gate
    gate.open()


def test_calls_share_their_second_launch_and_each_has_its_own_flag(cpu_backend):
    xs = np.arange(1.0, 17).reshape(8, 2)
    xs[:5, 0], xs[4, 1] = -1, 0
    plan = TracedFunction.of_loss(masked, retrace=False)(None, X).plan
    calls = [pb.Call.FromString(write_loss(plan, {"input 0": x}, {}, {}, chunked=False, with_graph=True)) for x in xs]
    with serving(cpu_backend) as running, grpc.insecure_channel(running.address) as channel:
        queue, stub = Queue(running), service_pb2_grpc.GradientServiceStub(channel)
        for _ in range(3):  # until both programs for batches have been compiled
            queue.launches.clear()
            results = stub.Compute(pb.ComputeRequest(calls=calls), timeout=60).results
            queue.engine.batched_programs.wait()
    assert queue.launches == [8, 5, 1]
    assert_allclose([np.frombuffer(result.tensors[1].data) for result in results], slopes(xs))
    assert [result.notice.step > 0 for result in results] == [at == 4 for at in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [False, True])
def test_large_tensors_are_mended_and_warned_of(cpu_backend, shared_memory):
    x = np.linspace(-1, 1, 300_000)
    with serving(cpu_backend, shared_memory=shared_memory) as running:
        for way in lambda step: step(x), lambda step: step.future(x).result():
            with gradwire.Client(running.address) as client:
                step, x[7] = client.grad(masked, retrace=False), -1
                for _ in range(2):
                    assert_allclose(way(step), slopes(x))
                x[7] = 0
                with pytest.warns(gradwire.NonFiniteGradientWarning, match=r"\[7\]"), recorded_runs() as runs:
                    assert_allclose(way(step), slopes(x))
                assert runs == ["OFF", "ON", "STRICT"]


def test_compiling_guards_holds_up_no_other_call(cpu_backend, guarded_compilations):
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        step = client.grad(masked, retrace=False)
        waiting = step.future(X)
        assert guarded_compilations.reached.wait(60)
        assert_allclose(step(abs(X)), [0.5, 0.25])
        assert_allclose(client.grad(np.sum)(X), [1, 1])
        guarded_compilations.open()
        assert_allclose(waiting.result(), [0, 0.25])


@pytest.mark.parametrize("ending", [pytest.param("timeout", marks=pytest.mark.slow), "cancel"])
def test_a_call_that_ends_meanwhile_runs_no_more_and_keeps_no_memory(cpu_backend, guarded_compilations, ending):
    x = np.linspace(-1, 1, 300_000)
    with serving(cpu_backend) as running, gradwire.Client(running.address) as client:
        client.grad(masked)(abs(x))
        admission = running.server.admission
        with recorded_runs() as runs:
            future = client.with_options(timeout=2 if ending == "timeout" else 60).grad(masked).future(x)
            assert guarded_compilations.reached.wait(60)
            assert future.cancel() if ending == "cancel" else isinstance(future.exception(), TimeoutError)
            wait_until(lambda: admission.queued_bytes < x.nbytes, 30)
            guarded_compilations.open()
            wait_until(lambda: not admission.busy, 30)
        assert runs == ["OFF"]


def test_a_second_run_takes_its_memory_from_the_budget_or_the_caller_is_told(cpu_backend):
    x = np.ones((400, 400))
    x[0] = -1
    seen = []

    def note(run):
        seen.append((run.program.peak_bytes + 2 * x.nbytes, running.server.admission.queued_bytes))

    with serving(Watched(cpu_backend, note)) as running, gradwire.Client(running.address) as client:
        assert np.isfinite(client.grad(products)(x)).all()
    (first, granted), (second, then_granted) = seen
    assert then_granted - granted == second - first > x.nbytes
    with (
        serving(cpu_backend, max_call_bytes=(first + second) // 2) as running,
        gradwire.Client(running.address) as client,
        pytest.warns(gradwire.NonFiniteGradientWarning, match="too large to guard.*--max-call-bytes"),
    ):
        assert np.isnan(client.grad(products)(x)).any()


def test_more_memory_goes_first_to_requests_under_way_and_they_cannot_all_wait():
    async def main():
        budget = Budget(10, 5, 9)
        await budget.take("a", 5)
        await budget.take("b", 4)
        new, first = map(asyncio.create_task, [budget.take("c", 3), budget.extend("a", 4, holding=5)])
        await asyncio.sleep(0)
        with pytest.raises(gradwire.UnavailableError):
            await budget.extend("b", 2, holding=4)
        budget.give("b", 4)
        await first
        assert (budget.used, new.done()) == (9, False)

        cancelled = asyncio.create_task(budget.extend("a", 2, holding=5))
        await asyncio.sleep(0)
        cancelled.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await cancelled
        budget.give("a", 9)
        await new
        assert budget.used == 3

    asyncio.run(main())
