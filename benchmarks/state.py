"""Time a loop whose state stays on a real server: a step's cost beyond its compute, its snapshots, and a recovery.

The step does as little as can be to every byte of the state, so nothing hides these costs. Shared memory is off, as
for a server on another host. The last state is checked. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import gradwire
from gradwire._held.snapshots import Snapshots
from loss_service import Figure, timed
from sides import started

# The number of leaves, and the bytes of each.
STATES = {"1 MB": (10, 100_000), "100 MB": (10, 10_000_000), "1 MB in 1,000 leaves": (1000, 1000)}
BATCH = np.ones(256, np.float32)
SAMPLES = 100


def add_batch(state: dict[str, np.ndarray], batch: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return {name: leaf + batch[0] for name, leaf in state.items()}, batch.sum()


class Loop:
    def __init__(self, client: gradwire.Client, leaves: int, nbytes: int) -> None:
        self.client, self.steps = client, 0
        self._step = client.function(add_batch, retrace=False, hold=0)
        self._state = client.hold({f"leaf {n}": np.full(nbytes // 4, n, np.float32) for n in range(leaves)})

    def step(self) -> None:
        self._state, _ = self._step(self._state, BATCH)
        self.steps += 1

    def compute_seconds(self) -> float:
        """Of one more step, as the server has timed it."""
        request = self._step._build(self.client, self._state, BATCH)
        call = self.client._submit(dataclasses.replace(request, timed=True))
        self._state, _ = call.result()
        self.steps += 1
        return call.timing.compute_seconds

    def check(self) -> None:
        for number, leaf in enumerate(self.client.fetch(self._state).values()):
            if not np.all(leaf == number + self.steps):
                raise SystemExit(f"leaf {number} is wrong after {self.steps} steps")


class Row(NamedTuple):
    state: str
    step_s: float
    compute_s: float
    snapshot_share: float  # of the run, during which one was in progress
    steps_per_snapshot: float
    recovery_s: float

    def __str__(self) -> str:
        times = "".join(f"{1e3 * x:12.2f}" for x in (self.step_s, self.compute_s, self.step_s - self.compute_s))
        return (
            f"{self.state:<22}{times}{self.snapshot_share:12.1%}{self.steps_per_snapshot:14.0f}{self.recovery_s:14.2f}"
        )


@contextlib.contextmanager
def watching_snapshots(*, skip: bool) -> Iterator[list[float]]:
    """Yields how long each has taken."""
    seconds, take = list[float](), Snapshots._take_in_background

    def watched(*arguments: object) -> None:
        seconds.append(0 if skip else timed(lambda: take(*arguments)))

    with mock.patch.object(Snapshots, "_take_in_background", watched):
        yield seconds


def measure(name: str, options: argparse.Namespace) -> Row:
    leaves, nbytes = STATES[name]
    flags = "--device", options.device, "--shared-memory", "no"
    with started("gradwire", *flags) as server:
        loop = Loop(server.client, leaves, int(options.scale * nbytes))
        for _ in range(10):
            loop.step()
        samples = [(timed(loop.step), loop.compute_seconds()) for _ in range(SAMPLES)]
        step_seconds, compute_seconds = map(statistics.median, zip(*samples, strict=True))

        with watching_snapshots(skip=False) as snapshots:
            while not snapshots:  # so that the run is a whole number of periods
                loop.step()
            start, first_step = time.perf_counter(), loop.steps
            while len(snapshots) <= options.snapshots:
                loop.step()
            share = sum(snapshots[1:]) / (time.perf_counter() - start)
            period = (loop.steps - first_step) / options.snapshots

        # The worst moment for a crash is when the next snapshot is due.
        with watching_snapshots(skip=True) as skipped:
            while not skipped:
                loop.step()
        os.kill(server.pid, signal.SIGKILL)
        with started("gradwire", *flags, "--listen", server.address):
            server.client.describe()
            recovery_seconds = timed(loop.step)
            loop.check()
            server.client.close()
    return Row(name, step_seconds, compute_seconds, share, period, recovery_seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    parser.add_argument("--snapshots", type=int, default=2, metavar="N", help="how many each run lasts for")
    parser.add_argument("--scale", type=float, default=1.0, metavar="F", help="multiplies the size of each leaf")
    options = parser.parse_args()

    headings = "".join(f"{each:>12}" for each in ("step, ms", "compute", "the rest", "snapshots"))
    print(f"{'state':<22}{headings}{'steps apart':>14}{'recovery, s':>14}")
    rows = []
    for name in STATES:
        rows.append(measure(name, options))
        print(rows[-1], flush=True)
    small, large, _ = (row.step_s - row.compute_s for row in rows)
    figures = [
        Figure("cost beyond compute, at 100 MB less that at 1 MB", 1e3 * (large - small), "ms", at_most=1),
        Figure("the greatest share of snapshots", 100 * max(row.snapshot_share for row in rows), "%", at_most=5),
    ]
    print("", *figures, sep="\n")
    if options.json:
        options.json.write_text(json.dumps([row._asdict() for row in rows], indent=2) + "\n")
    return int(not all(figure.met for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
