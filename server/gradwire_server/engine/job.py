"""A call on its way through the engine."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gradwire_graph.graph import Function
from gradwire_graph.guards import Guards
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire.losses import LossCall
from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import DeadlineExceededError, GradwireError
from gradwire_server.backends.base import MAX_BATCH_BYTES, HeldTensor, Program, new_stacks
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.ops import layout_of

# Calls of a program share a launch only if what each one adds to it is this small, since that is copied.
_MAX_STACKED_BYTES = 256 << 10
# A batch of a program's calls has at most so many, and takes no longer than a few tenths of a second.
_MAX_BATCHED_CALLS, _MAX_BATCHED_WORK = 128, 1 << 33


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedPlan(Plan):
    """A loss that is ready to run."""

    program: Program
    step_names: Sequence[str]  # for errors
    key: bytes  # equal for the same program, whichever client sent it
    # What it was compiled from, if it is small enough for its calls to be batched.
    function: Function | None
    wrt: tuple[int, ...]
    source: LossCall  # to compile it again with guards
    has_flag: bool  # whether its program has one more output, which says if a derivative is not finite
    second_runs: tuple[Guards, ...]  # to try in turn while that flag is set


class Notice(NamedTuple):
    """What a caller is told beside its results."""

    message: str
    step: int = 0


@once_per_plan
def workspace_bytes(plan: Plan) -> int:
    """An upper bound on the memory that a call takes while it runs, beyond its inputs and results."""
    if isinstance(plan, LoadedPlan):
        return plan.program.peak_bytes
    layout = layout_of(plan)
    items_at_once = min(layout.count, max(1, MAX_BATCH_BYTES // layout.item_bytes))
    return layout.copied_bytes + items_at_once * layout.item_workspace


@once_per_plan
def _large_inputs(plan: Plan) -> list[str]:
    return [name for name, spec in plan.specs.items() if spec.nbytes > _MAX_STACKED_BYTES // 4]


def last_seconds(plan: Plan) -> float:
    """How long the last successful call of a plan took to compute."""
    return float(plan.notes.get(last_seconds, math.inf))


class Job:
    """A call to compute. Once submitted, only its lane's worker changes it."""

    held: Mapping[str, HeldTensor] = MappingProxyType({})  # those of its inputs that the server keeps
    max_items: float = math.inf  # of a launch that it is in
    stopwatch: Stopwatch | None = None
    destinations: Sequence[memoryview] = ()  # where its results must end up, if that matters
    flagged = False  # whether its program has found a derivative that is not finite
    notice: Notice | None = None

    def __init__(
        self,
        plan: Plan,
        contents: Mapping[str, Contents],
        on_done: Callable[[], None],
        deadline: float = math.inf,
        client: str = "",
    ) -> None:
        self.plan = plan
        self.client = client
        self.layout = layout = layout_of(plan)
        self.signature: Hashable = layout.signature  # jobs with equal ones can share a launch
        self.deadline = deadline  # by time.monotonic, like the next three
        self.created = self.started = self.ended = time.monotonic()
        self.batch_calls = 0  # in its first launch
        self.done = False
        self.results: list[memoryview] = []
        self.error: GradwireError | None = None
        self._on_done = on_done
        self._inputs = contents
        self._arranged = not layout.rearranges
        self._items_left = layout.count

    def hold(self, held: Mapping[str, HeldTensor], previous: "Job | None" = None) -> None:
        """Gives it the inputs that the server keeps. A program needs this, since a batch must share the large ones.

        The job before it in a message has usually worked out the same things already.
        """
        self.held, plan = held, self.plan
        if previous and previous.plan is plan and previous.held is held and not previous.stopwatch:
            self.signature, self.max_items = previous.signature, previous.max_items
        elif isinstance(plan, LoadedPlan):
            large = tuple([(name, held[name]) for name in _large_inputs(plan) if name in held])
            stacked = plan.input_bytes + plan.result_bytes - sum([len(tensor.contents) for _, tensor in large])
            can_batch = plan.function is not None and stacked <= _MAX_STACKED_BYTES
            self.signature = plan.key, large
            self.max_items = min(_MAX_BATCHED_CALLS, _MAX_BATCHED_WORK // max(1, plan.work)) if can_batch else 1

    def profile(self) -> None:
        """Has each of a program's launches timed. For that it must run alone."""
        self.stopwatch, self.signature, self.max_items = Stopwatch(), object(), 1

    def abandon(self) -> None:
        """Say, from any thread, that nobody waits for the result. The job still ends through `on_done`."""
        self.deadline = -math.inf

    @property
    def abandoned(self) -> bool:
        return self.deadline == -math.inf

    def check(self) -> None:
        if self.deadline < time.monotonic():
            raise DeadlineExceededError(f"{self.plan.op}: the call's time ran out")

    def inputs(self) -> Mapping[str, Contents]:
        if not self._arranged:
            self._inputs, self._arranged = self.layout.to_items(self._inputs), True
        return self._inputs

    def outputs(self) -> list[memoryview]:
        if not self.results:
            in_place = self.destinations if self.layout.order is None else ()
            self.results = list(in_place) or new_stacks(self.layout.signature, self.layout.count)
        return self.results

    def advance(self, items: int) -> None:
        """Count so many items of `outputs` as computed."""
        if items < self._items_left:
            self._items_left -= items
        else:
            self.succeed(self.results)

    def succeed(self, stacks: list[memoryview]) -> None:
        if self.done:
            return
        if self.layout.order is not None:
            stacks = list(map(self.layout.from_items, stacks, self.plan.results))
        if self.destinations:
            for destination, stack in zip(self.destinations, stacks, strict=True):
                # Usually the result was computed in place.
                if stack is not destination:
                    np.copyto(np.frombuffer(destination, np.uint8), np.frombuffer(stack, np.uint8))
            stacks = list(self.destinations)
        self.plan.notes[last_seconds] = time.monotonic() - self.started
        self._end(stacks)

    def finish_program(self, outputs: list[memoryview]) -> None:
        """As `succeed`, given all the outputs of its program."""
        if len(outputs) > len(self.plan.results):
            self.flagged = bool(outputs.pop()[0])
        self.succeed(outputs)

    def take_outcome(self, later: "Job") -> None:
        """That of another run of the same call, once both have ended."""
        self.results, self.error, self.flagged = later.results, later.error, later.flagged
        self.ended, self.batch_calls, self.stopwatch = later.ended, later.batch_calls or 1, later.stopwatch

    def fail(self, error: GradwireError) -> None:
        if not self.done:
            self.error = error
            self._end([])

    def _end(self, results: list[memoryview]) -> None:
        self.results, self._inputs, self.done, self.ended = results, {}, True, time.monotonic()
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
