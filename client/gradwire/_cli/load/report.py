"""A load test's findings. The fields of these classes are the keys of the JSON."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gradwire._cli.load.tally import Step, Tally
from gradwire._transport.description import Description


@dataclass
class WorkloadReport:
    name: str
    share: float
    remote_ms: float | None = None  # one call at a time, in each place
    local_ms: float | None = None
    faster: str | None = None  # "remote" or "local"


@dataclass
class StepReport:
    concurrency: int | None
    rate: float | None
    processes: int
    generator_busy: float
    seconds: float
    calls: int
    throughput: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    errors: dict[str, int]
    error_examples: dict[str, str]
    unfinished: int
    batch_mean: float | None
    batch_max: int | None
    queue_ms: float | None
    compute_ms: float | None
    wire_ms: float | None
    checked: int
    wrong: int

    @classmethod
    def of(cls, step: Step, tally: Tally, checked: int, wrong: int) -> "StepReport":
        p50, p95, p99 = (_percentile_ms(tally.latencies, percent) for percent in (50, 95, 99))

        def mean(part: str, scale: float) -> float | None:
            return scale * statistics.fmean(getattr(split, part) for split in tally.splits) if tally.splits else None

        return cls(
            concurrency=step.concurrency,
            rate=step.rate,
            processes=tally.processes,
            generator_busy=tally.busy,
            seconds=tally.seconds,
            calls=len(tally.latencies),
            throughput=tally.completed / tally.seconds,
            p50_ms=p50,
            p95_ms=p95,
            p99_ms=p99,
            errors=dict(tally.errors),
            error_examples=tally.messages,
            unfinished=tally.unfinished,
            batch_mean=mean("batch", 1),
            batch_max=max((split.batch for split in tally.splits), default=None),
            queue_ms=mean("queue", 1e3),
            compute_ms=mean("compute", 1e3),
            wire_ms=mean("wire", 1e3),
            checked=checked,
            wrong=wrong,
        )

    @property
    def load(self) -> Step:
        return Step(self.concurrency, self.rate)


@dataclass
class Report:
    address: str
    server: Description
    workloads: list[WorkloadReport]
    steps: list[StepReport] = field(default_factory=list)
    interrupted: bool = False
    failures: list[str] = field(default_factory=list)  # why the exit status is 1


def failures_of(step: Step, tally: Tally, wrong: list[str], max_p99_ms: float | None, interrupted: bool) -> list[str]:
    failures = [f"at {step}, {name} came back wrong" for name in dict.fromkeys(wrong)]
    if not tally.latencies and (tally.errors or not interrupted):
        failures.append(f"at {step}, no call succeeded")
    elif max_p99_ms is not None:
        # A call that failed has missed any deadline.
        p99 = _percentile_ms([*tally.latencies, *[math.inf] * tally.errors.total()], 99)
        if p99 is not None and p99 > max_p99_ms:
            found = "over 1% of calls failed" if p99 == math.inf else f"p99 is {p99:.3g} ms"
            failures.append(f"at {step}, {found}; --max-p99 is {max_p99_ms:g} ms")
    return failures


def _percentile_ms(seconds: Sequence[float], percent: int) -> float | None:
    return 1e3 * float(np.percentile(seconds, percent, method="inverted_cdf")) if len(seconds) else None
