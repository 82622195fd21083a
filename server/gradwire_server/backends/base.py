"""What the engine asks of a back end."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gradwire_proto.dtypes import Array
from gradwire_server.ops.layout import Signature

# The most that a batch's inputs add up to, and likewise its results, unless a single item is larger.
MAX_BATCH_BYTES = 32 << 20


class Launch(NamedTuple):
    """A batch of items in host memory. Every array is C-contiguous."""

    signature: Signature
    items: int
    inputs: list[list[Array]]  # for each input, the stacks to join; none if it is absent
    outputs: list[Array]  # for each result, the stack to fill


# Waits until a launch's outputs are filled, and returns its faults if the op can have any.
Wait = Callable[[], Array | None]


class Runner(Protocol):
    """A back end as one worker thread uses it."""

    # How many launches may be started and not yet waited for. They are waited for in order.
    depth: int

    def start(self, launch: Launch) -> Wait:
        """Either step raises MemoryError if a smaller launch might fit, or DeviceLostError."""


class Backend(Protocol):
    device: str  # "cpu" or "cuda:N"
    name: str
    # A job of at most this much work takes less time than a hop to another thread, and never blocks.
    trivial_work: int
    launches: Counter[str]  # by path: "fused" or "formula"

    def runner(self, *, urgent: bool) -> Runner:
        """A runner, for one thread to use. An urgent one's work goes first, where the device can tell."""


class DeviceError(Exception):
    """The device cannot be used, for the reason given."""


class DeviceLostError(DeviceError):
    """The device has failed in a way that only a new process recovers from."""
