"""Before a GPU serves, it must agree with the CPU on every hand-written kernel, every library routine, and each kind
of generated kernel."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire_graph import reference
from gradwire_graph.graph import Node
from gradwire_graph.items import items_of
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import plan_call
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.base import Backend, DeviceError, HeldTensor, ProgramRun, Runner
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda.backend import CudaBackend
from gradwire_server.backends.cuda.selfcheck import calls, generated, maths, routines, unrolled
from gradwire_server.backends.cuda.selfcheck.inputs import Inputs
from gradwire_server.compiler import compile_function, compile_items
from gradwire_server.compiler.executable import Target


def self_check(backend: CudaBackend, checked: Sequence[DType] = dtypes.INEXACT) -> None:
    """Raise DeviceError, naming the sample, if the back end gets any wrong."""
    gpu, cpu = backend.runner(urgent=False), CpuBackend(threads=1)
    for dtype in checked:
        for call in calls.cases(Inputs(dtype)):
            for got, right in zip(_run_call(backend, gpu, call), _run_call(cpu, cpu, call), strict=True):
                _compare(backend, str(call), got, right, dtype)
        if dtype in dtypes.COMPUTE:
            inputs = Inputs(dtype)
            nodes = dict([*generated.cases(inputs), *maths.cases(inputs), *routines.cases(inputs, backend.gpu)])
            # Unrolling would take some of these cases away from the kernels and routines that they are meant for.
            _check_program(backend, gpu, dataclasses.replace(backend.target, gpu=None), inputs, nodes)
        if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            check_unrolled(backend, gpu, dtype)


def check_unrolled(backend: Backend, gpu: Runner, dtype: DType) -> None:
    inputs = Inputs(dtype)
    _check_program(backend, gpu, backend.target, inputs, dict(unrolled.cases(inputs)))


def _run_call(backend: Backend, runner: Runner, call: calls.Call) -> list[Array]:
    tensors = [(name, call.arrays[name]) for name in GRADIENTS[call.op].tensors if name in call.arrays]
    plan = plan_call(call.op, tuple((name, array.shape, array.dtype) for name, array in tensors), call.params)
    items = items_of(plan)
    program = backend.load(compile_items(items.function(), backend.target))
    count = items.count if program.executable.any_length else 1
    stacks = [call.arrays[name].reshape(items.count, -1)[:count] for name in plan.read]
    outputs = runner.run_program(
        ProgramRun(program, list(map(dtypes.contents_of, stacks)), {}, lambda: None, items=count)
    )
    return [np.frombuffer(each, spec.dtype) for each, spec in zip(outputs, program.executable.outputs, strict=True)]


def _check_program(backend: Backend, gpu: Runner, target: Target, inputs: Inputs, nodes: Mapping[str, Node]) -> None:
    """All are outputs of one function, so that one build serves. The first input goes as a held one."""
    function, contents = inputs.graph.finish(list(nodes.values())), list(map(dtypes.contents_of, inputs.arrays))
    program = backend.load(compile_function(function, target))
    held = {0: HeldTensor(function.inputs[0].spec, contents[0])}
    results = gpu.run_program(ProgramRun(program, contents, held, lambda: None))
    expected = reference.evaluate(function, inputs.arrays, {**maths.ON_HOST, **routines.ON_HOST})
    for name, got, right in zip(nodes, results, expected, strict=True):
        _compare(backend, f"{name} in {inputs.dtype}", np.frombuffer(got, right.dtype), right, inputs.dtype)


def _compare(backend: Backend, name: str, got: Array, right: Array, dtype: DType) -> None:
    # Loose enough for any order of summation, and tight enough to catch TF32.
    tolerance = max(2 * dtypes.epsilon(dtype), 500 * dtypes.epsilon(dtypes.compute_dtype(dtype)))
    got, right = (array.ravel().astype(np.complex128) for array in (got, right))
    error, scale = np.abs(got - right).max(), np.abs(right).max()
    if not error <= tolerance * scale:
        raise DeviceError(
            f"{backend.device} failed its self-check: {name} differs from the CPU's result by "
            f"{error:.3g}, in values up to {scale:.3g}"
        )
