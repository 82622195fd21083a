"""A call on its way through the engine."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from gradwire_graph.plans import Plan, once_per_plan
from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import DeadlineExceededError, GradwireError
from gradwire_server.backends.base import MAX_BATCH_BYTES, HeldTensor, Program, new_stacks
from gradwire_server.ops import layout_of


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedPlan(Plan):
    """A loss that is ready to run."""

    program: Program
    step_names: Sequence[str]  # for errors


@once_per_plan
def workspace_bytes(plan: Plan) -> int:
    """An upper bound on the memory that a call takes while it runs, beyond its inputs and results."""
    if isinstance(plan, LoadedPlan):
        return plan.program.peak_bytes
    layout = layout_of(plan)
    items_at_once = min(layout.count, max(1, MAX_BATCH_BYTES // layout.item_bytes))
    return layout.copied_bytes + items_at_once * layout.item_workspace


class Job:
    """A call to compute. Once submitted, only its lane's worker changes it."""

    held: Mapping[str, HeldTensor] = MappingProxyType({})  # those of its inputs that the server keeps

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
            self.results = new_stacks(self.layout.signature, self.layout.count)
        return self.results

    def advance(self, items: int) -> None:
        """Count so many items of `outputs` as computed."""
        if items < self._items_left:
            self._items_left -= items
        else:
            self.succeed(self.results)

    def succeed(self, stacks: list[memoryview]) -> None:
        if not self.done:
            if self.layout.order is not None:
                stacks = list(map(self.layout.from_items, stacks, self.plan.results))
            self._end(stacks)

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
