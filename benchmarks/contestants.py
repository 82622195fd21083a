"""gradwire's backward pass, ready to time on data that is already on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire_graph.plans import Plan, plan_call
from gradwire_proto.dtypes import contents_of
from gradwire_server.backends.base import new_stacks
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.engine import Engine
from gradwire_server.job import Job
from gradwire_server.ops import OPS, layout_of


class Contestant(NamedTuple):
    run: Callable[[], Any]  # returns once the whole result is in the device's memory
    to_numpy: Callable[[Any], np.ndarray] = np.asarray


def _prepare(op: str, tensors: dict[str, np.ndarray], params: dict) -> tuple[Plan, dict[str, memoryview]]:
    plan = plan_call(op, tuple((name, a.shape, a.dtype) for name, a in tensors.items()), tuple(params.items()))
    return plan, {name: contents_of(array) for name, array in tensors.items()}


def _as_result(plan: Plan, contents: memoryview) -> np.ndarray:
    return np.ndarray(plan.results[0].shape, plan.results[0].dtype, contents)


class OnCpu:
    """A job through the engine: queue, batch, result allocation and all.

    It runs on the calling thread, as PyTorch's backward does. The hop to a worker is in the service benchmark.
    """

    def __init__(self) -> None:
        self.backend = CpuBackend()
        self.backend.trivial_work = 1 << 60
        self._engine = Engine(self.backend)

    def __call__(self, op: str, tensors: dict[str, np.ndarray], params: dict) -> Contestant:
        plan, contents = _prepare(op, tensors, params)

        def run() -> memoryview:
            self._engine.submit([job := Job(plan, contents, lambda: None)])
            self._engine.run_trivial()
            if job.error:
                raise job.error
            return job.results[0]

        run()
        self.backend.kernels.wait()
        return Contestant(run, functools.partial(_as_result, plan))


class OnCuda:
    """What the back end does between a batch's upload and its download."""

    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self._slot = Slot(backend.gpu, 32 << 20, urgent=False)

    def __call__(self, op: str, tensors: dict[str, np.ndarray], params: dict) -> Contestant:
        plan, contents = _prepare(op, tensors, params)
        layout, slot, gpu = layout_of(plan), self._slot, self.backend.gpu
        stacks, (result,) = layout.to_items(contents), new_stacks(layout.signature, layout.count)
        going = Packing([[stacks[name]] if name in stacks else [] for name in layout.names])
        coming = Packing([[result]] + [[contents_of(np.empty(layout.count, np.int32))]] * bool(OPS[op].explain))
        with slot.current():
            inputs = going.views(slot.upload(going))

        def run() -> Any:
            with slot.current():
                memory = gpu.xp.empty(coming.nbytes, np.uint8)
                self.backend.compute(layout.signature, layout.count, inputs, coming.views(memory))
                gpu.event()()
            return memory

        def to_numpy(memory: Any) -> np.ndarray:
            with slot.current():
                slot.download(coming, memory)()
            return _as_result(plan, layout.from_items(result, plan.results[0]))

        return Contestant(run, to_numpy)
