"""What the engine asks of a back end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from gradwire_graph.cost import Cost
from gradwire_proto.dtypes import Contents
from gradwire_proto.spec import Spec
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler.executable import Executable, Target

# The most that a batch's inputs add up to, and likewise its results, unless a single item is larger.
MAX_BATCH_BYTES = 32 << 20
# The most machine code that a back end keeps for reuse, unless it is told otherwise.
DEFAULT_CODE_CACHE_BYTES = 128 << 20


class HeldTensor:
    """A tensor that outlives its call. A back end may keep a copy on its device for as long as this exists."""

    __slots__ = "__weakref__", "on_host", "spec"

    def __init__(self, spec: Spec, on_host: Contents | None) -> None:
        self.spec = spec
        self.on_host = on_host  # None for a result that only a device has

    def contents(self) -> Contents:
        """It may wait for a device, so the event loop does not ask."""
        assert self.on_host is not None
        return self.on_host


Input: TypeAlias = Contents | HeldTensor


def contents_on_host(given: Input) -> Contents:
    return given.contents() if isinstance(given, HeldTensor) else given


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
    inputs: Sequence[Input]
    check: Callable[[], None]  # to call now and then; it raises if the results are no longer wanted
    stopwatch: Stopwatch | None = None  # if each launch is to be timed
    destinations: Sequence[memoryview] = ()  # aligned memory that the back end may write the results to
    items: int = 1  # the length of the stacks, for an executable of any length


class Runner(Protocol):
    """A back end as one worker thread uses it."""

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        """The contents of its outputs. It raises MemoryError if a shorter stack might fit, or DeviceLostError."""

    def run_and_hold(self, run: ProgramRun, hold: Sequence[int]) -> tuple[list[memoryview], dict[int, HeldTensor]]:
        """As `run_program`, but the outputs at these positions stay where they were made, and come apart."""


class Backend(Protocol):
    device: str  # "cpu" or "cuda:N"
    name: str
    # A job of at most this much work takes less time than a hop to another thread, and never blocks.
    trivial_work: int

    @property
    def target(self) -> Target:
        """What to compile for."""

    def leaves_to_cpu(self, cost: Cost) -> bool:
        """Whether it is plain, before compiling, that `place` will choose the CPU."""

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

    def trim(self) -> None:
        """Called about once a second. It frees the memory of dropped results that no call has reused."""


class DeviceError(Exception):
    """The device cannot be used, for the reason given."""


class DeviceLostError(DeviceError):
    """The device has failed in a way that only a new process recovers from."""
