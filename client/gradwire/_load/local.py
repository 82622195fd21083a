"""The same gradients on this machine, to check results by and to race. It borrows the server's CPU back end."""

import numpy as np

from gradwire._request import Request, build_request
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import run_alone
from gradwire_server.backends.cpu import CpuBackend


class Local:
    def __init__(self) -> None:
        self._fastest, self._formulas = CpuBackend(), CpuBackend(fused=False)
        self._references: dict[int, tuple[Request, Array]] = {}  # keeping a request keeps its id its own

    def warm_up(self, request: Request) -> None:
        self.compute(request)
        assert self._fastest.kernels is not None
        self._fastest.kernels.wait()

    def compute(self, request: Request) -> None:
        run_alone(self._fastest.runner(urgent=False), request.plan, request.arrays)

    def is_right(self, request: Request, result: Array) -> bool:
        """Whether `result` is, within rounding, what the plain formula gives in double precision."""
        if id(request) not in self._references:
            self._references[id(request)] = request, self._reference(request)
        right = self._references[id(request)][1]
        if result.dtype in dtypes.EXACT:
            return np.array_equal(result, right)
        relative = max(4 * dtypes.epsilon(result.dtype), 1000 * dtypes.epsilon(request.plan.compute))
        floor = 2.0**-24 if result.dtype == dtypes.FLOAT16 else 0  # a mean of millions underflows there
        allowed = relative * np.abs(right).max() + floor
        return bool(np.abs(result.astype(right.dtype) - right).max() <= allowed)

    def _reference(self, request: Request) -> Array:
        plan = request.plan
        # 16-bit factors stay as they are, since QR reads from their dtype how far to trust them.
        if plan.results[0].dtype in dtypes.COMPUTE:
            wide = dtypes.compute_dtype(plan.compute, dtypes.FLOAT64)
            tensors: dict[str, Array | Spec] = {name: Spec(spec.shape, wide) for name, spec in plan.specs.items()}
            tensors |= {name: array.astype(wide) for name, array in request.arrays.items()}
            request = build_request(plan.op, tensors, **plan.params)
        right: Array = run_alone(self._formulas.runner(urgent=False), request.plan, request.arrays)[0][0]
        return right.astype(np.float64) if right.dtype in dtypes.REAL else right
