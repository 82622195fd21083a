"""Before a GPU serves, every kernel and cuBLAS routine must agree with the CPU back end's formulas."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.rules import RULES, plan_call
from gradwire_proto.rules.reductions import KINDS
from gradwire_server.backends.base import Backend, DeviceError, Runner, run_alone
from gradwire_server.backends.cpu import CpuBackend

_LARGE = 80  # a matrix of this order is too large for any kernel that works in shared memory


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
    tensors = [(name, sample.arrays[name]) for name in RULES[sample.op].tensors if name in sample.arrays]
    plan = plan_call(sample.op, tuple((name, array.shape, array.dtype) for name, array in tensors), sample.params)
    result, faults = run_alone(runner, plan, sample.arrays)
    return result.astype(np.complex128), [] if faults is None else list(faults)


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
