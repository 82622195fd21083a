"""A call on its way through the engine."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gradwire_graph.plans import Plan, once_per_plan
from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import DeadlineExceededError, GradwireError
from gradwire_server.backends.base import HeldTensor
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.engine.compiled import Compiled, LossPlan, stack_of

# Calls of a loss share a launch only if what each one adds to it is this small, since that is copied.
_MAX_STACKED_BYTES = 256 << 10
# A batch of a loss's calls has at most so many, and takes no longer than a few tenths of a second.
_MAX_BATCHED_CALLS, _MAX_BATCHED_WORK = 128, 1 << 33

NONE_HELD: Mapping[str, HeldTensor] = MappingProxyType({})


class Notice(NamedTuple):
    """What a caller is told beside its results."""

    message: str
    step: int = 0


class Batching(NamedTuple):
    signature: Hashable  # jobs with equal ones can share a launch
    max_items: int  # of that launch


def batching_of(plan: Plan, compiled: Compiled, held: Mapping[str, HeldTensor]) -> Batching:
    """Calls of a loss must share its large held inputs, which are not copied."""
    if not isinstance(plan, LossPlan):
        return Batching(compiled.key, stack_of(plan).max_items if compiled.program.executable.any_length else 1)
    large = tuple([(name, held[name]) for name in _large_inputs(plan) if name in held])
    stacked = plan.input_bytes + plan.result_bytes - sum([tensor.spec.nbytes for _, tensor in large])
    can_batch = plan.function is not None and stacked <= _MAX_STACKED_BYTES
    max_calls = max(1, min(_MAX_BATCHED_CALLS, _MAX_BATCHED_WORK // max(1, plan.work)))
    return Batching((compiled.key, large), max_calls if can_batch else 1)


@once_per_plan
def _large_inputs(plan: Plan) -> list[str]:
    return [name for name, spec in plan.specs.items() if spec.nbytes > _MAX_STACKED_BYTES // 4]


def last_seconds(plan: Plan) -> float:
    """How long the last successful call of a plan took to compute."""
    return float(plan.notes.get(last_seconds, math.inf))


class Job:
    """A call to compute. Once submitted, only the worker that runs it changes it."""

    stopwatch: Stopwatch | None = None
    destinations: Sequence[memoryview] = ()  # where its results must end up, if that matters
    hold: tuple[int, ...] = ()  # the positions of the results that stay on the server, and so are not in `results`
    flagged = False  # whether its program has found a derivative that is not finite
    notice: Notice | None = None
    error: GradwireError | None = None
    batch_calls = 0  # in its first launch
    done = False

    def __init__(
        self,
        plan: Plan,
        compiled: Compiled | None,
        contents: Mapping[str, Contents],
        on_done: Callable[[], None],
        deadline: float = math.inf,
        client: str = "",
        held: Mapping[str, HeldTensor] = NONE_HELD,
        previous: "Job | None" = None,
    ) -> None:
        """A fetch has no program, nor has a call with no items. The job before it is usually batched alike."""
        self.plan, self.compiled, self.contents, self.client = plan, compiled, contents, client
        self.held = held  # those of its inputs that the server keeps, which are not in `contents`
        self.deadline = deadline  # by time.monotonic, like the next three
        self.created = self.started = self.ended = time.monotonic()
        self.results: list[memoryview] = []
        self.held_results: dict[int, HeldTensor] = {}
        self._on_done = on_done
        if previous and previous.plan is plan and previous.held is held and not previous.stopwatch:
            self.items: int = previous.items
            self.batching: Batching = previous.batching
        else:
            self.items = stack_of(plan).items
            self.batching = batching_of(plan, compiled, held) if compiled else Batching(None, 0)
        self._items_left = self.items

    def profile(self) -> None:
        """Has each of a program's launches timed. For that it must run alone."""
        self.stopwatch, self.batching = Stopwatch(), Batching(object(), 1)

    def keep_state(self, hold: tuple[int, ...]) -> None:
        """For a loss that holds results or reads some. It runs alone.

        In a batch its sums would have another order, so a replay would differ, and its state would leave the device.
        """
        self.hold, self.batching = hold, Batching(object(), 1)

    def contents_on_host(self) -> Mapping[str, Contents]:
        """Of all its inputs."""
        return {**self.contents, **{name: tensor.contents() for name, tensor in self.held.items()}}

    def abandon(self) -> None:
        """Say, from any thread, that nobody waits for the result. The job still ends through `on_done`."""
        self.deadline = -math.inf

    @property
    def abandoned(self) -> bool:
        return self.deadline == -math.inf

    def check(self) -> None:
        if self.deadline < time.monotonic():
            raise DeadlineExceededError(f"{self.plan.op}: the call's time ran out")

    def room_for_results(self) -> list[memoryview]:
        if not self.results:
            specs = self.plan.results
            self.results = list(self.destinations) or [np.empty(spec.nbytes, np.uint8).data for spec in specs]
        return self.results

    def advance(self, items: int) -> None:
        """Count so many items of `room_for_results` as computed."""
        self._items_left -= items
        if not self._items_left:
            self.succeed(self.results)

    def succeed(self, results: list[memoryview]) -> None:
        if self.destinations:
            for destination, result in zip(self.destinations, results, strict=True):
                if result is not destination:  # usually it was computed in place
                    np.copyto(np.frombuffer(destination, np.uint8), np.frombuffer(result, np.uint8))
            results = list(self.destinations)
        self._end(results)

    def take_outcome(self, later: "Job") -> None:
        """That of another run of the same call, once both have ended."""
        self.results, self.held_results = later.results, later.held_results
        self.error, self.flagged = later.error, later.flagged
        self.ended, self.batch_calls, self.stopwatch = later.ended, later.batch_calls or 1, later.stopwatch

    def fail(self, error: GradwireError) -> None:
        if not self.done:
            self.error, self.held_results = error, {}
            self._end([])

    def _end(self, results: list[memoryview]) -> None:
        self.results, self.contents, self.done, self.ended = results, {}, True, time.monotonic()
        if not self.error:
            self.plan.notes[last_seconds] = self.ended - self.started
        self._on_done()


class Part(NamedTuple):
    """A run of one job's items."""

    job: Job
    start: int
    stop: int

    @property
    def items(self) -> int:
        return self.stop - self.start

    def cut(self, items: int) -> tuple["Part", "Part"]:
        return Part(self.job, self.start, self.start + items), Part(self.job, self.start + items, self.stop)

    def share_of(self, contents: Contents) -> memoryview:
        """Its items of one of the job's tensors."""
        item_bytes = len(contents) // self.job.items
        return memoryview(contents)[self.start * item_bytes : self.stop * item_bytes]
