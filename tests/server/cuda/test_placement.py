"""Whether a program runs on the GPU or on the server's CPU, given a card of 132 multiprocessors."""

import contextlib
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradwire
from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import apply
from gradwire_graph.loss import estimated_cost
from gradwire_graph.ops.decompositions import Eigh
from gradwire_graph.ops.matrix_functions import Expm
from gradwire_graph.plans import plan_call
from gradwire_proto.dtypes import FLOAT64
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda import CudaBackend, estimate
from gradwire_server.backends.cuda.loops import Grid
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import Repeat
from gradwire_server.engine.compiled import compile_gradient
from loss_service import NUMPY
from loss_transforms import kalman_scan
from tests.support.emulator import EmulatedDevice
from tests.support.graphs import traced
from tests.support.servers import Queue, serving

pytestmark = pytest.mark.cuda


@pytest.fixture
def backend(cpu_backend):
    with contextlib.closing(EmulatedDevice(capacity=64 << 30)) as device:
        device.multiprocessors = 132
        backend = CudaBackend(device)
        backend.cpu = cpu_backend
        yield backend


def function_of(build, *shapes):
    return traced(build, [Spec(shape, FLOAT64) for shape in shapes])


def waves(x):
    return apply("sin", x).reduce("sum", 0)


def recurrence(rows, a):
    """Each turn needs the last, and its product is a call of cuBLAS."""
    loop = Loop(rows.graph, rows.shape[0])
    state = loop.carry(rows.part(0, 0, 1).reshape(rows.shape[1:]))
    return loop.finish([apply("tanh", state @ loop.share(a)) + loop.row_of(rows)], [])


def fusable(x):
    """The graph's estimate has far less work for each step than a launch is worth. But all are a few kernels."""
    for _ in range(40):
        x = apply("sin", x) * x + x
    return x


def tiny_steps(x):
    for _ in range(300):
        x = x - x.reduce("max", 0)
    return x


# The function, its inputs' shapes, and the devices that it is compiled for. The last is where it runs.
CASES = {
    "a small sum": (waves, [(10,)], ["cpu"]),
    "many tiny steps": (tiny_steps, [(10,)], ["cpu"]),
    "a large sum": (waves, [(10**7,)], ["cuda:0"]),
    "steps that fuse": (fusable, [(3000,)], ["cuda:0"]),
    "a loop of small products": (recurrence, [(2000, 2, 80), (80, 80)], ["cuda:0", "cpu"]),
    "a loop of large products": (recurrence, [(2000, 512, 512), (512, 512)], ["cuda:0"]),
    "eigenvalues of many small matrices": (Eigh().results, [(5000, 12, 12)], ["cuda:0"]),
    "eigenvalues that cuSOLVER takes one by one": (Eigh().results, [(500, 40, 40)], ["cuda:0", "cpu"]),
    "work for the host": (Expm(), [(300, 300)], ["cuda:0", "cpu"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_program_runs_where_it_would_end_sooner(backend, case):
    build, shapes, devices = CASES[case]
    function, compiled = function_of(build, *shapes), []

    def compile_for(target):
        compiled.append(("cuda:0" if target is backend.target else "cpu", compile_function(function, target)))
        return compiled[-1][1]

    chosen, executable = backend.place(estimated_cost(function, ()), compile_for)
    assert [device for device, _ in compiled] == devices
    assert (chosen.device, executable) == compiled[-1]
    assert not backend.gpu.built, "choosing must not wait for NVRTC"


@pytest.mark.parametrize(
    ("op", "tensors", "shape", "device"),
    [
        ("inverse_grad", ("out", "out_grad"), (10, 4, 4), "cpu"),
        ("inverse_grad", ("out", "out_grad"), (100_000, 4, 4), "cuda:0"),
        ("inverse_grad", ("out", "out_grad"), (40, 40, 40), "cuda:0"),
        ("inverse_grad", ("out", "out_grad"), (2048, 2048), "cuda:0"),
        ("lu_unpack_grad", ("l_grad", "u_grad"), (64, 256, 256), "cuda:0"),
        ("qr_grad", ("r", "r_grad", "x"), (500, 70, 70), "cpu"),  # cuSOLVER would factorise them one by one
    ],
)
def test_a_gradient_runs_on_the_gpu_if_its_stack_is_long(backend, monkeypatch, op, tensors, shape, device):
    for each in backend, backend.cpu:
        monkeypatch.setattr(each, "load", lambda executable, each=each: each.device)
    plan = plan_call(op, tuple((name, shape, FLOAT64) for name in tensors), ())
    assert compile_gradient(backend, plan).program == device


def test_few_threads_take_longer_over_the_same_work():
    lone, some, all_ = (estimate.kernel_seconds(1e9, Grid(1, threads=threads), 132) for threads in (1, 256, 1 << 20))
    assert lone == pytest.approx(256 * some)
    assert some > all_ == estimate.kernel_seconds(1e9, Grid(1 << 20), 132)


def test_256_kalman_filters_are_not_launched_turn_by_turn_on_the_gpu(backend, monkeypatch):
    def refuse(chosen, executable):
        placed.append((chosen, executable))
        raise gradwire.TooLargeError("it need not run")

    placed, place = [], backend.place
    monkeypatch.setattr(backend, "place", lambda *arguments: refuse(*place(*arguments)))
    with serving(backend) as running, gradwire.Client(running.address) as client:
        filters = client.function(lambda theta, all_: gradwire.vmap(functools.partial(kalman_scan, NUMPY, theta))(all_))
        with pytest.raises(gradwire.TooLargeError, match="it need not run"):
            filters(np.ones((2, 4, 4)), np.ones((256, 2000, 4)))
    ((chosen, executable),) = placed
    assert chosen is backend.cpu or not any(isinstance(launch, Repeat) for launch in executable.launches())


def test_a_batch_goes_to_the_gpu_though_each_of_its_calls_is_too_small(backend):
    x = np.linspace(0, 1, 2000)
    with serving(backend) as running, contextlib.ExitStack() as stack:
        clients, queue = [stack.enter_context(gradwire.Client(running.address)) for _ in range(32)], Queue(running)
        steps = [client.grad(lambda x: np.sum(np.sin(x))) for client in clients]
        for launches, on_gpu in ([1] * 32, False), ([32], True):  # the first time, the batch is yet to be compiled
            for future in queue.run([functools.partial(step.future, x) for step in steps]):
                assert_allclose(future.result(), np.cos(x))
            assert (queue.launches, bool(backend.gpu.launches)) == (launches, on_gpu)
