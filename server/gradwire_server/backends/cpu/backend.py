"""Runs a launch on the CPU: in pieces that fit the cache, each by its fused kernel or its formula."""

from collections import Counter

import numpy as np
from threadpoolctl import threadpool_limits

from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_server import host
from gradwire_server.backends.base import Launch, Wait
from gradwire_server.backends.cpu.kernels import Kernel, KernelCache
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.primitives import CpuPrimitives
from gradwire_server.ops import OPS
from gradwire_server.ops.layout import Signature

# A formula's temporaries for a piece this large stay in cache. A kernel makes none, and takes longer pieces.
_FORMULA_PIECE_BYTES = 1 << 19
_KERNEL_PIECE_BYTES = 1 << 21


class CpuBackend:
    device = "cpu"
    depth = 1
    trivial_work = 1 << 20

    def __init__(self, *, fused: bool = True, threads: int | None = None) -> None:
        threadpool_limits(1, user_api="blas")
        self._pool = Pool(threads)
        self._primitives = CpuPrimitives(self._pool)
        self.kernels = KernelCache() if fused else None
        self.name = f"{host.processor_name()}, {self._pool.threads} threads"
        self.launches: Counter[str] = Counter()

    def runner(self, *, urgent: bool) -> "CpuBackend":
        return self

    def start(self, launch: Launch) -> Wait:
        signature = launch.signature
        inputs = [None if not each else each[0] if len(each) == 1 else np.concatenate(each) for each in launch.inputs]
        faults = np.zeros(launch.items, np.int32) if OPS[signature.op].explain else None
        kernel = self.kernels.ready_for(signature) if self.kernels else None
        self.launches["fused" if kernel else "formula"] += 1

        def run_piece(start: int, stop: int) -> None:
            with np.errstate(all="ignore"):
                self._run(
                    signature,
                    kernel,
                    [None if a is None else a[start:stop].astype(signature.compute, copy=False) for a in inputs],
                    [stack[start:stop] for stack in launch.outputs],
                    None if faults is None else faults[start:stop],
                )

        piece_bytes = _KERNEL_PIECE_BYTES if kernel else _FORMULA_PIECE_BYTES
        self._pool.split(launch.items, max(1, piece_bytes // signature.bytes_moved), run_piece)
        return lambda: faults

    def _run(
        self,
        signature: Signature,
        kernel: Kernel | None,
        inputs: list[Array | None],
        outputs: list[Array],
        faults: Array | None,
    ) -> None:
        if kernel is None:
            results, found = OPS[signature.op].formula(self._primitives, signature, *inputs)
            if faults is not None:
                faults[:] = found
        else:
            results = tuple(
                stack if stack.dtype == signature.compute else np.empty(stack.shape, signature.compute)
                for stack in outputs
            )
            kernel(self._pool, signature, *inputs, *results, *(() if faults is None else (faults,)))
        for stack, result in zip(outputs, results, strict=True):
            if result is not stack:
                dtypes.round_into(stack, result)
