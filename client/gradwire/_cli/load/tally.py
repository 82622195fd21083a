"""What was seen during one step of a load test."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire._calls.request import Results


class Step(NamedTuple):
    """A level of load: so many calls kept in flight, or so many started per second whatever happens."""

    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.concurrency:,} in flight" if self.concurrency else f"{self.rate:,g} per s"

    def shares(self, processes: int) -> list["Step"]:
        if self.rate:  # independent Poisson streams add up to one
            return [Step(rate=self.rate / processes)] * processes
        total = self.concurrency or 0
        return [Step((total + index) // processes) for index in range(processes) if (total + index) // processes]


class Split(NamedTuple):
    """Where one call's time went, in seconds, and how many calls shared its launch."""

    queue: float
    compute: float
    wire: float
    batch: int


class Sample(NamedTuple):
    workload: int
    variant: int
    result: Results


@dataclass
class Tally:
    """Latencies and errors are of the calls that were due to start in the window, however late they ended."""

    seconds: float = 0.0  # the window's length
    completed: int = 0  # calls that succeeded in the window, whenever they started
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    errors: Counter[str] = field(default_factory=Counter)
    messages: dict[str, str] = field(default_factory=dict)  # the first of each kind of error
    splits: list[Split] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    unfinished: int = 0  # calls in flight at an interruption
    busy: float = 0.0  # the most that a generator process used of one core
    processes: int = 1

    def note_error(self, kind: str, message: str) -> None:
        self.errors[kind] += 1
        self.messages.setdefault(kind, message)

    def merge(self, other: "Tally") -> "Tally":
        return Tally(
            max(self.seconds, other.seconds),
            self.completed + other.completed,
            self.latencies + other.latencies,
            self.errors + other.errors,
            other.messages | self.messages,
            self.splits + other.splits,
            self.samples + other.samples,
            self.unfinished + other.unfinished,
            max(self.busy, other.busy),
            self.processes + other.processes,
        )
