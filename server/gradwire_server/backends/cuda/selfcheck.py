"""Before a GPU serves, it must agree with the CPU on every hand-written kernel, every library routine, and each kind
of generated kernel."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph import reference
from gradwire_graph.graph import Graph, Node, apply, where
from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse, LuSolve, Substitute
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.ops.gradients.reductions import KINDS
from gradwire_graph.ops.indexing import Gather, Scatter
from gradwire_graph.ops.linalg import Qr
from gradwire_graph.ops.sources import indices
from gradwire_graph.plans import plan_call
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import Backend, DeviceError, HeldTensor, ProgramRun, Runner, run_alone
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.compiler import compile_function

_ORDER = 20  # too large for the compiler to unroll, so it calls the libraries
_LARGE = 80  # too large for any kernel that works in shared memory
_LONG = 20_001  # a reduction this long is cut into segments, and does not end on a whole pack


class _Call(NamedTuple):
    op: str
    arrays: dict[str, Array]
    params: tuple[tuple[str, Hashable], ...] = ()

    def __str__(self) -> str:
        arrays = [f"{name}={array.dtype}{list(array.shape)}" for name, array in self.arrays.items()]
        return f"{self.op}({', '.join(arrays + [f'{name}={value}' for name, value in self.params])})"


class _Inputs:
    """Random arrays of one dtype, and a graph that takes some of them."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.graph = dtype, Graph()
        self.arrays: list[Array] = []
        self._generator = np.random.default_rng(0)

    def random(self, *shape: int) -> Array:
        real, imag = self._generator.standard_normal((2, *shape))
        return np.asarray(real + 1j * imag if self.dtype in dtypes.COMPLEX else real).astype(self.dtype)

    def well_conditioned(self, count: int, m: int, n: int) -> Array:
        return np.asarray(self.random(count, m, n) / max(m, n) ** 0.5 + 4 * np.eye(m, n)).astype(self.dtype)

    def node(self, array: Array) -> Node:
        self.arrays.append(array)
        return self.graph.input(Spec(array.shape, array.dtype))


def self_check(backend: Backend, checked: Sequence[DType] = dtypes.INEXACT) -> None:
    """Raise DeviceError, naming the sample, if the back end gets any wrong."""
    gpu, cpu = backend.runner(urgent=False), CpuBackend(fused=False, threads=1).runner(urgent=False)
    for dtype in checked:
        # Loose enough for any order of summation, and tight enough to catch TF32.
        tolerance = max(2 * dtypes.epsilon(dtype), 500 * dtypes.epsilon(dtypes.compute_dtype(dtype)))
        for call in _calls(_Inputs(dtype)):
            for got, right in zip(_run_call(gpu, call), _run_call(cpu, call), strict=True):
                _compare(backend, str(call), got, right, tolerance)
        if dtype in dtypes.COMPUTE:
            inputs = _Inputs(dtype)
            _check_program(backend, gpu, inputs, dict([*_kernels(inputs), *_routines(inputs)]), tolerance)


def _run_call(runner: Runner, call: _Call) -> list[Array]:
    tensors = [(name, call.arrays[name]) for name in GRADIENTS[call.op].tensors if name in call.arrays]
    plan = plan_call(call.op, tuple((name, array.shape, array.dtype) for name, array in tensors), call.params)
    results, faults = run_alone(runner, plan, call.arrays)
    return results if faults is None else [*results, faults]


def _check_program(backend: Backend, gpu: Runner, inputs: _Inputs, nodes: Mapping[str, Node], tolerance: float) -> None:
    """All are outputs of one function, so that one build serves. The first input goes as a held one."""
    function, contents = inputs.graph.finish(list(nodes.values())), list(map(dtypes.contents_of, inputs.arrays))
    program = backend.load(compile_function(function, backend.target))
    held = {0: HeldTensor(function.inputs[0].spec, contents[0])}
    results = gpu.run_program(ProgramRun(program, contents, held, lambda: None))
    for name, got, right in zip(nodes, results, reference.evaluate(function, inputs.arrays), strict=True):
        _compare(backend, f"{name} in {inputs.dtype}", np.frombuffer(got, right.dtype), right, tolerance)


def _compare(backend: Backend, name: str, got: Array, right: Array, tolerance: float) -> None:
    got, right = (array.ravel().astype(np.complex128) for array in (got, right))
    error, scale = np.abs(got - right).max(), np.abs(right).max()
    if not error <= tolerance * scale:
        raise DeviceError(
            f"{backend.device} failed its self-check: {name} differs from the CPU's result by "
            f"{error:.3g}, in values up to {scale:.3g}"
        )


def _kernels(inputs: _Inputs) -> Iterator[tuple[str, Node]]:
    wide, tall = inputs.node(1 + inputs.random(2, _LONG)), inputs.node(1 + inputs.random(_LONG, 6))
    yield "a sum of long rows", wide.reduce("sum", 1)
    yield "a sum of long columns", tall.reduce("sum", 0)
    x = inputs.node(inputs.random(70, 37))
    yield "a maximum of short rows", x.real.reduce("max", 1)
    yield "a minimum of short columns", x.real.reduce("min", 0)
    yield "an elementwise function", where(x.real > 0, apply("exp", x), x.part(0, 0, 1) * x)
    picks = inputs.node((np.arange(500, dtype=np.int32) ** 2) % 70)
    yield "a gather", (rows := Gather()(x, picks))
    yield "a scatter", Scatter(70)(rows, picks)
    yield "a scatter of maxima", Scatter(70, largest=True)(indices(inputs.graph, (500,))[0], picks)
    tiny = inputs.node(inputs.random(9) * np.finfo(inputs.dtype).tiny / 16)
    yield "a sum of subnormals", tiny + tiny


def _routines(inputs: _Inputs) -> Iterator[tuple[str, Node]]:
    for count, kind in (1, "one matrix"), (3, "a batch"):
        array = inputs.well_conditioned(count, _ORDER, _ORDER)
        a, b = inputs.node(array[:, ::-1].copy()), inputs.node(inputs.random(count, _ORDER, _ORDER + 1))
        packed, order, sign, _ = Lu().results(a)
        factor, _ = CholeskyFactor().results(inputs.node(array @ array.conj().swapaxes(1, 2)))
        results = {
            "a product": a.mT @ b,
            "LU's sign": sign,
            "an inverse": LuInverse()(packed, order),
            "a solve": LuSolve(adjoint=False)(packed, order, b),
            "an adjoint solve": LuSolve(adjoint=True)(packed, order, b),
            "an inverse from Cholesky's factor": CholeskyInverse()(factor),
            "a triangular solve": Substitute(lower=True, adjoint=True, unit=False)(factor, b),
        }
        yield from ((f"{name} of {kind}", node) for name, node in results.items())
    yield "a product with a long sum", inputs.node(inputs.random(2, _LONG)) @ inputs.node(inputs.random(_LONG, _ORDER))
    for count, m, n in (9, 5, 3), (2, _LARGE + 1, _LARGE):
        q, r = Qr(complete=True).results(inputs.node(inputs.well_conditioned(count, m, n)))
        yield from ((f"Q of {m}×{n}", q), (f"R of {m}×{n}", r))


def _calls(inputs: _Inputs) -> Iterator[_Call]:
    dtype, random = inputs.dtype, inputs.random
    yield _Call("inverse_grad", {"out": random(70, 4, 4), "out_grad": random(70, 4, 4)})
    # The second is too large for its kernel, so it runs as a formula.
    for shape in (70, 4, 4), (2, _LARGE, _LARGE):
        yield _Call("inverse_grad", {"out": random(*shape), "out_grad": random(*shape).real.astype(np.float16)})

    for m, n in (5, 3), (3, 5):
        factors = np.linalg.qr(inputs.well_conditioned(9, m, n).astype(dtypes.compute_dtype(dtype)))
        q, r = (factor.astype(dtype) for factor in factors)
        yield _Call("qr_grad", {"q": q, "r": r, "q_grad": random(*q.shape), "r_grad": random(*r.shape)})

    yield _Call("lu_unpack_grad", {"l_grad": random(3, 7, 5), "u_grad": random(3, 5, 5)})
    diagonal = (("offset", 1), ("wrap", True), ("batch_dims", 1))
    yield _Call("fill_diagonal_grad", {"out_grad": random(3, 9, 3)}, diagonal)

    for kind, allowed in KINDS.items():
        if dtype in allowed and kind not in ("max", "min"):
            for axis, kept in (1, 5), (2, 9):
                arrays = {"x": random(3, 9, 5), "out_grad": random(3, kept)}
                yield _Call("reduce_grad", arrays, (("kind", kind), ("axes", (axis,))))

    # A slice long enough to be cut into segments, and one that flushing subnormals would turn to zeros.
    norm = (("kind", "frobenius_norm"), ("axes", (0,)))
    tiny = np.finfo(dtypes.compute_dtype(dtype)).tiny / 16
    for x in (random(_LONG), (random(8) * tiny).astype(dtype)):
        yield _Call("reduce_grad", {"x": x, "out_grad": np.ones((), dtype)}, norm)
