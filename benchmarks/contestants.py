"""gradwire's backward pass, ready to time on data that is already on the device."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire_graph.items import items_of
from gradwire_graph.plans import Plan, plan_call
from gradwire_proto.dtypes import contents_of
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.pointer import NULL, Pointer, room_for
from gradwire_server.backends.cuda.program import RunMemory
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.cache import Cache
from gradwire_server.compiler import compile_items
from gradwire_server.engine.compiled import compile_gradient
from gradwire_server.engine.engine import Engine
from gradwire_server.engine.job import Job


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
        self._engine = Engine(self.backend, Cache(0))

    def __call__(self, op: str, tensors: dict[str, np.ndarray], params: dict) -> Contestant:
        plan, contents = _prepare(op, tensors, params)
        compiled = compile_gradient(self.backend, plan)

        def run() -> memoryview:
            self._engine.submit([job := Job(plan, compiled, contents, lambda: None)])
            self._engine.run_trivial()
            if job.error:
                raise job.error
            return job.results[0]

        run()
        return Contestant(run, functools.partial(_as_result, plan))


class OnCuda:
    """What the back end does between a batch's upload and its download."""

    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self._slot = Slot(backend.gpu, 32 << 20, urgent=False)

    def __call__(self, op: str, tensors: dict[str, np.ndarray], params: dict) -> Contestant:
        plan, contents = _prepare(op, tensors, params)
        count, slot, budget = items_of(plan).count, self._slot, self.backend.budget
        program = self.backend.load(compile_items(items_of(plan).function(), self.backend.target))
        schedule, runs = program.schedule(count), 1 if program.executable.any_length else count
        results = [np.empty(count * spec.nbytes, np.uint8).data for spec in program.executable.outputs]
        uploads = Packing([*([contents[name]] for name in plan.read), [program.constants]])
        downloads = Packing([[each] for each in results])
        sizes = uploads.nbytes, downloads.nbytes, schedule.temporary_bytes
        lease = budget.lease(room_for(sizes), (), lambda: None)
        uploaded, computed, temporaries = lease.memory.split(sizes)
        *inputs, constants = uploads.views(uploaded)

        def parts(stacks: list[Pointer], number: int) -> list[Pointer]:
            """Large items run one after another."""
            return [each.part(number * each.nbytes // runs, each.nbytes // runs) for each in stacks]

        outputs = downloads.views(computed)
        memories = [RunMemory(parts(inputs, n), parts(outputs, n), constants, NULL, temporaries) for n in range(runs)]
        with slot.current():
            slot.upload(uploads, uploaded)

        def run() -> Pointer:
            with slot.current():
                for memory in memories:
                    schedule.queue(memory)
                self.backend.gpu.event()()
            return computed

        def to_numpy(computed: Pointer) -> np.ndarray:
            with slot.current():
                slot.download(downloads, computed)()
            return _as_result(plan, results[0])

        weakref.finalize(run, budget.release, lease).atexit = False
        run()
        return Contestant(run, to_numpy)
