"""Fourier transforms over cuFFT, with our own work areas and a bounded set of plans.

A plan belongs to one stream. It holds tables in device memory that cuFFT allocates itself, and that no call measures.
So each is charged an estimate, `Transform.plan_bytes`.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire_proto.dtypes import COMPLEX64, DType
from gradwire_server.backends.cuda.launching.recording import Recordable, for_each_run
from gradwire_server.cache import Cache

MAX_RANK = 3
# Plans are kept between runs up to this size in all, which a device must leave out of its capacity.
KEPT_PLAN_BYTES = 256 << 20
_PLAN_CODE_BYTES = 2 << 20  # the least that a plan is charged, which also bounds how many are kept
_MOST_WORK_PER_ELEMENT = 8  # in complex numbers; the worst case in cuFFT's guide

# From cufft.h.
_TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
_FORWARD, _INVERSE = -1, 1
_INT, _LONG, _ADDRESS = ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p
_LAYOUT = _ADDRESS, _LONG, _LONG
_PARAMETERS = {
    "cufftCreate": [_ADDRESS],
    "cufftDestroy": [_INT],
    "cufftSetAutoAllocation": [_INT, _INT],
    "cufftMakePlanMany64": [_INT, _INT, _ADDRESS, *_LAYOUT, *_LAYOUT, _INT, _LONG, _ADDRESS],
    "cufftSetStream": [_INT, _ADDRESS],
    "cufftSetWorkArea": [_INT, _ADDRESS],
    **{f"cufftExec{name}": [_INT, _ADDRESS, _ADDRESS, _INT] for name in ("C2C", "Z2Z")},
    **{f"cufftExec{name}": [_INT, _ADDRESS, _ADDRESS] for name in ("R2C", "C2R", "D2Z", "Z2D")},
}


class CufftBinding:
    """cuFFT's C functions. CuPy wraps few of them, and its own plans keep their work areas."""

    def __init__(self, module: Any) -> None:
        """`module` is `cupy.cuda.cufft`. It links to the library, so its file resolves the library's symbols too."""
        self._module = module
        self.check_status = module.check_result

    def __getattr__(self, name: str) -> Any:
        if name not in _PARAMETERS:
            raise AttributeError(name)
        function = getattr(ctypes.CDLL(self._module.__file__), name)
        function.argtypes = _PARAMETERS[name]
        function.errcheck = lambda status, *_: self.check_status(status)
        setattr(self, name, function)
        return function


class Transform(NamedTuple):
    """Of a contiguous stack, over up to MAX_RANK axes. `dims` are the lengths of the signal, not of a half spectrum."""

    kind: str  # "C2C", "R2C" or "C2R", whatever the precision
    dtype: DType  # of the complex side
    batch: int
    dims: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kind if self.dtype == COMPLEX64 else self.kind.replace("C", "Z").replace("R", "D")

    @property
    def plan_bytes(self) -> int:
        return _PLAN_CODE_BYTES + sum(map(_table_elements, self.dims)) * self.dtype.itemsize


class _Plan(int):
    """cuFFT's handle. The plan is destroyed once neither the cache nor a run refers to this."""

    destroy: Callable[[int], None]
    work_bytes: int

    def __del__(self) -> None:
        self.destroy(int(self))


@dataclass(frozen=True)
class _PlanFor:
    """Gives the current stream's plan. Equal transforms give equal functions, as `for_each_run` asks."""

    get: Callable[[Transform], _Plan]
    transform: Transform

    def __call__(self) -> int:
        return self.get(self.transform)


class Cufft:
    def __init__(
        self, binding: Any, stream: Callable[[], int], idle: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """`stream` gives the current stream. `idle` makes one current for the compiler, when it asks for sizes."""
        self.plans: Cache[tuple[int, Transform], _Plan] = Cache(KEPT_PLAN_BYTES)
        self.work_bytes = functools.lru_cache(maxsize=4096)(self._ask_work_bytes)
        self._binding = binding
        self._stream = stream
        self._idle = idle

    def execute(self, transform: Transform, source: int, target: int, work: int, *, inverse: bool = False) -> None:
        """Both sides must be aligned like complex numbers, and C2R overwrites its source. Only C2C has a direction."""
        plan, binding = for_each_run(_PlanFor(self._plan, transform)), Recordable(self._binding)
        direction = [_INVERSE if inverse else _FORWARD] if transform.kind == "C2C" else []
        binding.cufftSetWorkArea(plan, work)
        getattr(binding, f"cufftExec{transform.name}")(plan, source, target, *direction)

    def _plan(self, transform: Transform) -> _Plan:
        stream = self._stream()
        if (plan := self.plans.get((stream, transform))) is None:
            plan = self._new_plan(transform)
            if plan.work_bytes > self.work_bytes(transform):
                raise MemoryError(f"cuFFT now asks for a larger work area for {transform}")
            self._binding.cufftSetStream(plan, stream)
            self.plans.put((stream, transform), plan, transform.plan_bytes)
        return plan

    def _ask_work_bytes(self, transform: Transform) -> int:
        """Only a real plan tells the size exactly. But there is no room for a large one until a run has its lease."""
        if transform.plan_bytes > KEPT_PLAN_BYTES:
            return _MOST_WORK_PER_ELEMENT * transform.batch * math.prod(transform.dims) * transform.dtype.itemsize
        with self._idle():
            return self._new_plan(transform).work_bytes

    def _new_plan(self, transform: Transform) -> _Plan:
        handle, work_bytes = _INT(), ctypes.c_size_t()
        self._binding.cufftCreate(ctypes.addressof(handle))
        plan = _Plan(handle.value)
        plan.destroy = self._binding.cufftDestroy
        self._binding.cufftSetAutoAllocation(plan, 0)
        dims, contiguous = (_LONG * len(transform.dims))(*transform.dims), (0, 1, 0)
        layout = len(dims), ctypes.addressof(dims), *contiguous, *contiguous
        kind = _TYPES[transform.name]
        self._binding.cufftMakePlanMany64(plan, *layout, kind, transform.batch, ctypes.addressof(work_bytes))
        plan.work_bytes = work_bytes.value
        return plan


def _table_elements(length: int) -> int:
    """A root of unity for each place. A length with a large prime factor goes by Bluestein's method instead.

    That is a convolution of at least twice the length, so it also has a chirp and the chirp's spectrum.
    """
    has_small_factors = (2 * 3 * 5 * 7) ** length.bit_length() % length == 0
    return length if has_small_factors else 3 << (2 * length - 1).bit_length()
