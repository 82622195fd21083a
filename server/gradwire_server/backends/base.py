"""What the engine asks of a back end."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gradwire_graph.cost import Cost
from gradwire_graph.plans import Plan
from gradwire_proto.dtypes import Array, Contents, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler.executable import Executable, Target
from gradwire_server.ops import layout_of
from gradwire_server.ops.layout import Signature

# The most that a batch's inputs add up to, and likewise its results, unless a single item is larger.
MAX_BATCH_BYTES = 32 << 20
# The most machine code that a back end keeps for reuse, unless it is told otherwise.
DEFAULT_CODE_CACHE_BYTES = 128 << 20


class Launch(NamedTuple):
    """A batch of items in host memory."""

    signature: Signature
    items: int
    inputs: list[list[Contents]]  # for each input, the stacks to join; none if it is absent
    outputs: list[memoryview]  # for each result, the stack to fill


@dataclass(frozen=True, eq=False)
class HeldTensor:
    """A tensor that outlives its call. A back end may keep a copy on its device for as long as this exists."""

    spec: Spec
    contents: Contents


class Program(Protocol):
    """An executable that a back end has loaded. Several threads may run it at once."""

    @property
    def executable(self) -> Executable: ...

    @property
    def peak_bytes(self) -> int:
        """An upper bound on the memory that a run takes, beyond its inputs and outputs."""

    def peak_bytes_for(self, items: int) -> int:
        """The share of that to charge a call of so many items."""

    @property
    def nbytes(self) -> int:
        """The memory that keeping it takes, with its executable and its machine code."""


class ProgramRun(NamedTuple):
    program: Program
    inputs: Sequence[Contents]  # of every input
    held: Mapping[int, HeldTensor]  # of some, by position
    check: Callable[[], None]  # to call now and then; it raises if the results are no longer wanted
    stopwatch: Stopwatch | None = None  # if each launch is to be timed
    destinations: Sequence[memoryview] = ()  # aligned memory that the back end may write the results to
    items: int = 1  # the length of the stacks, for an executable of any length


def new_stacks(signature: Signature, items: int) -> list[memoryview]:
    """Room for the results of so many items."""
    return [np.empty(items * spec.nbytes, np.uint8).data for spec in signature.results]


# Waits until a launch's outputs are filled, and returns its faults if the op can have any.
Wait = Callable[[], Array | None]


class Runner(Protocol):
    """A back end as one worker thread uses it."""

    # How many launches may be started and not yet waited for. They are waited for in order.
    depth: int

    def start(self, launch: Launch) -> Wait:
        """Either step raises MemoryError if a smaller launch might fit, or DeviceLostError."""

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        """The contents of its outputs. No launch may be running."""


class Backend(Protocol):
    device: str  # "cpu" or "cuda:N"
    name: str
    # A job of at most this much work takes less time than a hop to another thread, and never blocks.
    trivial_work: int
    launches: Counter[str]  # by path: "fused" or "formula"

    @property
    def target(self) -> Target:
        """What to compile for."""

    def place(self, cost: Cost, compile_for: Callable[[Target], Executable]) -> tuple["Backend", Executable]:
        """Where a function of this cost should run, and its executable for there. It may be compiled twice.

        That is here, or on a back end whose programs our runners also take.
        """

    def load(self, executable: Executable) -> Program:
        """Generates its machine code, on any thread. Raises TooLargeError if there would be too much."""

    def runner(self, *, urgent: bool) -> Runner:
        """A runner, for one thread to use. An urgent one's work goes first, where the device can tell."""

    def memory(self) -> tuple[int, int]:
        """The device's bytes in use, and in all. From any thread."""


def run_alone(runner: Runner, plan: Plan, arrays: Mapping[str, Array]) -> tuple[list[Array], Array | None]:
    """One call's results and faults, on this thread and with no engine."""
    layout = layout_of(plan)
    stacks = layout.to_items({name: contents_of(array) for name, array in arrays.items()})
    inputs = [[stacks[name]] if name in stacks else [] for name in layout.names]
    launch = Launch(layout.signature, layout.count, inputs, new_stacks(layout.signature, layout.count))
    faults = runner.start(launch)()
    results = zip(launch.outputs, plan.results, strict=True)
    return [np.ndarray(spec.shape, spec.dtype, layout.from_items(stack, spec)) for stack, spec in results], faults


class DeviceError(Exception):
    """The device cannot be used, for the reason given."""


class DeviceLostError(DeviceError):
    """The device has failed in a way that only a new process recovers from."""
