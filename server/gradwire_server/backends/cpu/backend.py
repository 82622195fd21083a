"""Runs a launch on the CPU: in pieces that fit the cache, each by its fused kernel or its formula."""

import functools
from collections import Counter

import numpy as np
from threadpoolctl import threadpool_limits

from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, Contents, DType
from gradwire_proto.spec import Spec
from gradwire_server import host
from gradwire_server.backends.base import Launch, ProgramRun, Wait
from gradwire_server.backends.cpu.kernels import Kernel, KernelCache
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.primitives import CpuPrimitives
from gradwire_server.ops import OPS
from gradwire_server.ops.layout import Signature
from gradwire_server.programs import storage_dtype

# The temporaries for a piece this large stay in cache.
_PIECE_BYTES = 1 << 19


class CpuBackend:
    device = "cpu"
    depth = 1
    trivial_work = 1 << 20

    def __init__(self, *, fused: bool = True, threads: int | None = None) -> None:
        threadpool_limits(1, user_api="blas")
        self._pool = Pool(threads)
        self.primitives = CpuPrimitives(self._pool)
        self.kernels = KernelCache() if fused else None
        self.name = f"{host.processor_name()}, {self._pool.threads} threads"
        self.launches: Counter[str] = Counter()

    def runner(self, *, urgent: bool) -> "CpuBackend":
        return self

    def memory(self) -> tuple[int, int]:
        return host.resident_memory(), host.usable_memory()

    def start(self, launch: Launch) -> Wait:
        signature, items = launch.signature, launch.items
        inputs = [
            _stack(spec, items, each[0] if len(each) == 1 else b"".join(each)) if spec else None
            for spec, each in zip(signature.inputs, launch.inputs, strict=True)
        ]
        outputs = [_stack(spec, items, each) for spec, each in zip(signature.results, launch.outputs, strict=True)]
        faults = self._compute(signature, items, inputs, outputs)
        return lambda: faults

    def run_program(self, program: ProgramRun) -> list[memoryview]:
        plan = program.schedule.plan

        def load(name: str) -> Array:
            spec = plan.specs[name]
            array: Array = np.ndarray(spec.shape, spec.dtype, program.contents[name])
            return array.astype(storage_dtype(spec.dtype), copy=False)

        with np.errstate(all="ignore"):
            arrays = program.schedule.run(self, load, program.check)
            program.schedule.explain(arrays[len(plan.results) :])
            results = zip(arrays, plan.results, strict=False)
            return [dtypes.contents_of(_rounded(array, spec.dtype)) for array, spec in results]

    def gradient(self, signature: Signature, count: int, inputs: list[Array | None]) -> list[Array]:
        outputs = [np.empty((count, *item.shape), item.dtype) for item in signature.results]
        faults = self._compute(signature, count, inputs, outputs)
        return outputs if faults is None else [*outputs, faults]

    def rounded(self, a: Array, dtype: DType) -> Array:
        return _rounded(a, dtype).astype(dtypes.FLOAT32)

    def catch_up(self) -> None:
        """Nothing is ever queued."""

    def _compute(
        self, signature: Signature, items: int, inputs: list[Array | None], outputs: list[Array]
    ) -> Array | None:
        faults = np.zeros(items, np.int32) if OPS[signature.op].explain else None
        kernel = self.kernels.ready_for(signature) if self.kernels else None
        self.launches["fused" if kernel else "formula"] += 1

        if kernel and not signature.bytes_cast:
            # It has no temporaries to keep in cache, and shares out the whole batch itself.
            kernel(self._pool, signature, *inputs, *outputs, *(() if faults is None else (faults,)))
        else:
            run = functools.partial(self._run_piece, signature, kernel, inputs, outputs, faults)
            # A kernel's only temporaries are its casts, which may be no more than a reduction's small cotangent.
            temporary_bytes = signature.bytes_cast if kernel else signature.bytes_moved
            self._pool.split(items, max(1, _PIECE_BYTES // temporary_bytes), run)
        return faults

    def _run_piece(
        self,
        signature: Signature,
        kernel: Kernel | None,
        inputs: list[Array | None],
        outputs: list[Array],
        faults: Array | None,
        start: int,
        stop: int,
    ) -> None:
        with np.errstate(all="ignore"):
            inputs = [None if a is None else a[start:stop].astype(signature.compute, copy=False) for a in inputs]
            outputs = [stack[start:stop] for stack in outputs]
            if kernel is None:
                results, found = OPS[signature.op].formula(self.primitives, signature, *inputs)
                if faults is not None:
                    faults[start:stop] = found
            else:
                results = tuple(
                    stack if stack.dtype == signature.compute else np.empty(stack.shape, signature.compute)
                    for stack in outputs
                )
                kernel(self._pool, signature, *inputs, *results, *(() if faults is None else (faults[start:stop],)))
            for stack, result in zip(outputs, results, strict=True):
                if result is not stack:
                    dtypes.round_into(stack, result)


def _stack(item: Spec, items: int, contents: Contents) -> Array:
    return np.ndarray((items, *item.shape), item.dtype, contents)


def _rounded(a: Array, dtype: DType) -> Array:
    if a.dtype == dtype:
        return a
    dtypes.round_into(out := np.empty(a.shape, dtype), a)
    return out
