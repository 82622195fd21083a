"""Before a GPU serves, every kernel and library routine must agree with the CPU back end's formulas."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gradwire_graph.rules import RULES, plan_call
from gradwire_graph.rules.program import OP, Program, Step, plan_program
from gradwire_graph.rules.reductions import KINDS
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import Backend, DeviceError, HeldTensor, ProgramRun, Runner, run_alone
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.programs import compile_program

_LARGE = 80  # a matrix of this order is too large for any kernel that works in shared memory
_UNBATCHED = 257


class _Sample(NamedTuple):
    op: str
    arrays: dict[str, Array]
    params: tuple[tuple[str, Hashable], ...] = ()

    def __str__(self) -> str:
        arrays = [f"{name}={array.dtype}{list(array.shape)}" for name, array in self.arrays.items()]
        return f"{self.op}({', '.join(arrays + [f'{name}={value}' for name, value in self.params])})"


def self_check(backend: Backend) -> None:
    """Raise DeviceError, naming the call, if the back end gets any sample wrong."""
    gpu, cpu = backend.runner(urgent=False), CpuBackend(fused=False, threads=1)
    for dtype in dtypes.INEXACT:
        # Loose enough for any order of summation, and tight enough to catch TF32.
        tolerance = max(2 * dtypes.epsilon(dtype), 500 * dtypes.epsilon(dtypes.compute_dtype(dtype)))
        for sample in _samples(dtype):
            (got, got_faults), (right, right_faults) = _run(gpu, sample), _run(cpu, sample)
            error, scale = np.abs(got - right).max(), np.abs(right).max()
            if not error <= tolerance * scale or got_faults != right_faults:
                raise DeviceError(
                    f"{backend.device} failed its self-check: {sample} differs from the CPU's result by "
                    f"{error:.3g}, in values up to {scale:.3g}"
                )


def _run(runner: Runner, sample: _Sample) -> tuple[Array, list[int]]:
    if sample.op == OP:
        return _run_program(runner, sample.arrays["a"]), []
    tensors = [(name, sample.arrays[name]) for name in RULES[sample.op].tensors if name in sample.arrays]
    plan = plan_call(sample.op, tuple((name, array.shape, array.dtype) for name, array in tensors), sample.params)
    results, faults = run_alone(runner, plan, sample.arrays)
    return _joined(results), [] if faults is None else list(faults)


def _run_program(runner: Runner, a: Array) -> Array:
    """log |det(cholesky(a))|, which takes the steps that no gradient call does. The array goes as a held one."""
    steps = Step("cholesky", (0,), ()), Step("slogdet", (1,), ())
    plan = plan_program(Program((Spec(a.shape, a.dtype),), steps, 3, (0,)))
    held = {name: HeldTensor(spec, dtypes.contents_of(a)) for name, spec in plan.specs.items()}
    contents = {name: tensor.contents for name, tensor in held.items()}
    results = runner.run_program(ProgramRun(compile_program(plan), contents, held, lambda: None))
    return _joined([np.frombuffer(result, spec.dtype) for result, spec in zip(results, plan.results, strict=True)])


def _joined(results: list[Array]) -> Array:
    return np.concatenate([result.ravel().astype(np.complex128) for result in results])


def _samples(dtype: DType) -> Iterator[_Sample]:
    generator = np.random.default_rng(0)

    def random(*shape: int) -> Array:
        real, imag = generator.standard_normal((2, *shape))
        return np.asarray(real + 1j * imag if dtype in dtypes.COMPLEX else real).astype(dtype)

    for shape in (70, 4, 4), (2, _LARGE, _LARGE):
        yield _Sample("inverse_grad", {"out": random(*shape), "out_grad": random(*shape)})
        yield _Sample("inverse_grad", {"out": random(*shape), "out_grad": random(*shape).real.astype(np.float16)})

    for count, m, n, complete in ((9, 5, 3, False), (9, 3, 5, False), (9, 5, 3, True), (1, _LARGE, _LARGE, False)):
        x = (random(count, m, n) + 4 * max(m, n) ** 0.5 * np.eye(m, n)).astype(dtype)  # well conditioned
        factors = np.linalg.qr(x.astype(dtypes.compute_dtype(dtype)), "complete" if complete else "reduced")
        q, r = (factor.astype(dtype) for factor in factors)
        yield _Sample("qr_grad", {"q": q, "r": r, "q_grad": random(*q.shape), "r_grad": random(*r.shape)})
        if not complete:
            yield _Sample("qr_grad", {"r": r, "r_grad": random(*r.shape), "x": x})

    # The batched factorisations, and then those for one large matrix.
    for count, n in [(9, 5), (1, _UNBATCHED)] if dtype in dtypes.COMPUTE else []:
        x = (random(count, n, n) / n**0.5 + 4 * np.eye(n)).astype(dtype)
        b = random(count, n, 3)
        yield _Sample("solve_grad", {"a": x[:, ::-1], "out": b, "out_grad": b})
        yield _Sample(OP, {"a": x[0] @ x[0].conj().T / 16})
        if count > 1:
            yield _Sample("det_grad", {"x": x * (np.arange(n) != 2), "out_grad": random(count)})

    yield _Sample("lu_unpack_grad", {"l_grad": random(3, 7, 5), "u_grad": random(3, 5, 5)})
    diagonal = (("offset", 1), ("wrap", True), ("batch_dims", 1))
    yield _Sample("fill_diagonal_grad", {"out_grad": random(3, 9, 3)}, diagonal)

    for kind, allowed in KINDS.items():
        if dtype in allowed and kind not in ("max", "min"):
            x = random(3, 9, 5)
            yield _Sample("reduce_grad", {"x": x, "out_grad": random(3, 5)}, (("kind", kind), ("axes", (1,))))

    # A slice long enough to be cut into segments, and one that flushing subnormals would turn to zeros.
    norm = (("kind", "frobenius_norm"), ("axes", (0,)))
    tiny = np.finfo(dtypes.compute_dtype(dtype)).tiny / 16
    for x in (random(20_000), (random(8) * tiny).astype(dtype)):
        yield _Sample("reduce_grad", {"x": x, "out_grad": np.ones((), dtype)}, norm)
