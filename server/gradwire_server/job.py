"""A call on its way through the engine."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError
from gradwire_proto.rules.base import Plan
from gradwire_server.backends.base import MAX_BATCH_BYTES
from gradwire_server.ops import layout_of


def bytes_needed(plan: Plan) -> int:
    """An upper bound on the memory that a call takes while it runs: inputs, results and workspace."""
    layout = layout_of(plan)
    items_at_once = min(layout.count, max(1, MAX_BATCH_BYTES // layout.item_bytes))
    return plan.input_bytes + plan.result_bytes + layout.copied_bytes + items_at_once * layout.item_workspace


class Job:
    """A call to compute. Once submitted, only its lane's worker changes it."""

    def __init__(
        self, plan: Plan, arrays: Mapping[str, Array], on_done: Callable[[], None], deadline: float = math.inf
    ) -> None:
        self.plan = plan
        self.layout = layout_of(plan)
        self.deadline = deadline  # by time.monotonic, like the next three
        self.created = self.started = self.ended = time.monotonic()
        self.batch_calls = 0  # in its first launch
        self.done = False
        self.results: list[Array] = []
        self.error: GradwireError | None = None
        self._on_done = on_done
        self._arrays = arrays
        self._inputs: dict[str, Array] | None = None
        self._outputs: list[Array] = []
        self._items_left = self.layout.count

    def abandon(self) -> None:
        """Say, from any thread, that nobody waits for the result. The job still ends through `on_done`."""
        self.deadline = -math.inf

    def inputs(self) -> dict[str, Array]:
        if self._inputs is None:
            self._inputs, self._arrays = self.layout.to_items(self._arrays), {}
        return self._inputs

    def outputs(self) -> list[Array]:
        if not self._outputs:
            count = self.layout.count
            self._outputs = [np.empty((count, *item.shape), item.dtype) for item in self.layout.signature.results]
        return self._outputs

    def advance(self, items: int, outputs: list[Array] | None = None) -> None:
        """Count `items` as computed: in `outputs` if they are the whole job, else in the job's own."""
        if items < self._items_left:
            self._items_left -= items
        elif not self.done:
            stacks = zip(outputs or self._outputs, self.plan.results, strict=True)
            self.results = [self.layout.from_items(stack, spec) for stack, spec in stacks]
            self._end()

    def end_empty(self) -> None:
        self.results = [np.empty(spec.shape, spec.dtype) for spec in self.plan.results]
        self._end()

    def fail(self, error: GradwireError) -> None:
        if not self.done:
            self.error = error
            self._end()

    def _end(self) -> None:
        self.done, self.ended = True, time.monotonic()
        self._arrays, self._inputs, self._outputs = {}, {}, []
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
