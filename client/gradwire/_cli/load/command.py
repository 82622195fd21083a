"""Runs a load test from its flags, step by step, and reports on it."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

from gradwire._calls.request import Request
from gradwire._cli.load import render
from gradwire._cli.load.fleet import Fleet
from gradwire._cli.load.generator import Traffic
from gradwire._cli.load.local import Local, computation
from gradwire._cli.load.report import Report, StepReport, WorkloadReport, failures_of
from gradwire._cli.load.tally import Step, Tally
from gradwire._cli.load.user_loss import UserLoss
from gradwire._cli.load.workload import Workload, parse_mix_entry
from gradwire._client import Client
from gradwire._transport.settings import is_loopback
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError

_RAMP_SECONDS = 0.25  # between the warm-up and the measured window, for the queues to fill again
_LONE_SECONDS = 0.3


def run(client: Client, options: argparse.Namespace) -> int:
    workloads = _workloads(options)
    if options.plot and not find_spec("matplotlib"):
        raise GradwireError("--plot needs matplotlib: install the extra gradwire[load]")
    client = client.with_options(timeout=options.timeout)
    test = _LoadTest(client, workloads, options)
    try:
        test.run()
    except KeyboardInterrupt:
        test.report.interrupted = True
    finally:
        _show("")
        if test.report.steps or test.report.interrupted:
            _publish(test.report, options)
    return 1 if test.report.failures else 130 if test.report.interrupted else 0


class _LoadTest:
    def __init__(self, client: Client, workloads: Sequence[Workload | UserLoss], options: argparse.Namespace) -> None:
        self._client = client
        self._workloads = workloads
        self._options = options
        self._interrupted = threading.Event()
        self._processes: int = options.processes or 1
        self._local: Local | None = None
        settings, total = client._transport.settings, sum(workload.weight for workload in workloads)
        self.report = Report(
            str(settings), client.describe(), [WorkloadReport(str(each), each.weight / total) for each in workloads]
        )
        # A server on this host needs cores too.
        cores = (os.cpu_count() or 1) // (2 if is_loopback(settings.addresses[0]) else 1)
        self._most_processes = options.processes or max(1, cores)

    def run(self) -> None:
        self._local = None if self._options.no_check else Local()
        requests = [self._prepare(*each) for each in zip(self._workloads, self.report.workloads, strict=True)]
        self._traffic = Traffic(requests, [workload.weight for workload in self._workloads])
        concurrencies, rates = self._options.concurrency, self._options.rate or []
        steps = [Step(each) for each in concurrencies or ([] if rates else [1, 8, 64])] + [Step(rate=r) for r in rates]
        fleet = Fleet(self._client, self._traffic, self._interrupted)
        with contextlib.closing(fleet), _noting_ctrl_c(self._interrupted):
            for step in steps:
                self._warm_up(fleet, step)
                if not self._interrupted.is_set():
                    lead = min(self._options.warmup, _RAMP_SECONDS)
                    self._add(step, self._apply(fleet, step, str(step), lead, self._options.duration))
        self.report.interrupted = self._interrupted.is_set()

    def _prepare(self, workload: Workload | UserLoss, report: WorkloadReport) -> list[Request]:
        """Build a workload's requests, and time one alone, remote and local."""
        _show(f"preparing {workload}")
        requests = workload.requests(self._client) if isinstance(workload, UserLoss) else self._single_calls(workload)
        remote = functools.partial(self._client._call, requests[0])
        remote()  # the server compiles its kernel meanwhile
        if self._local:
            report.local_ms = _lone_ms(computation(requests[0]))
        report.remote_ms = _lone_ms(remote)
        if report.local_ms:
            report.faster = "remote" if report.remote_ms < report.local_ms else "local"
        return requests

    def _single_calls(self, workload: Workload) -> list[Request]:
        if workload.nbytes > (limit := self.report.server.limits.get("max_call_bytes", workload.nbytes)):
            raise TooLargeError(
                f"{workload} has a result of {workload.nbytes:,} bytes; the server's limit is {limit:,}"
            )
        return workload.requests()

    def _warm_up(self, fleet: Fleet, step: Step) -> None:
        """Also adds processes for as long as they, and not the server, set the pace."""
        while self._options.warmup and not self._interrupted.is_set():
            tally = self._apply(fleet, step, f"{step}, warming up", 0, self._options.warmup)
            more = min(2 * self._processes, self._most_processes)
            if tally.busy <= render.BUSY or len(step.shares(more)) == tally.processes:
                return
            self._processes = more

    def _apply(self, fleet: Fleet, step: Step, title: str, lead: float, seconds: float) -> Tally:
        def progress(elapsed: float, completed: int, errors: int) -> None:
            rate = completed / elapsed if elapsed else 0
            _show(f"{title}: {elapsed:.1f} of {seconds:g} s, {rate:,.0f} calls/s, {errors:,} errors")

        return fleet.run(step, self._processes, lead, seconds, progress)

    def _add(self, step: Step, tally: Tally) -> None:
        if not tally.seconds:
            return
        samples = tally.samples if self._local else []
        wrong = [
            str(self._workloads[workload])
            for workload, variant, result in samples
            if self._local and not self._local.is_right(self._traffic.requests[workload][variant], result)
        ]
        self.report.steps.append(StepReport.of(step, tally, len(samples), len(wrong)))
        self.report.failures += failures_of(step, tally, wrong, self._options.max_p99, self._interrupted.is_set())


def _workloads(options: argparse.Namespace) -> Sequence[Workload | UserLoss]:
    if options.loss:
        return [dataclasses.replace(options.loss, arguments=options.arguments.strip())]
    default = Workload(options.op, options.shape, options.dtype, options.axis)
    try:
        return [parse_mix_entry(entry, default) for entry in options.mix] if options.mix else [default]
    except ValueError as error:
        raise InvalidArgumentError(f"--mix: {error}") from None


def _lone_ms(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _LONE_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@contextlib.contextmanager
def _noting_ctrl_c(interrupted: threading.Event) -> Iterator[None]:
    """The first Ctrl-C ends the step in good order, and a second one at once."""

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class _Progress:
    """One line that is rewritten on a terminal. A log gets a line every two seconds."""

    def __init__(self) -> None:
        self._next_line = 0.0

    def __call__(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif text and time.monotonic() >= self._next_line:
            print(text, file=sys.stderr, flush=True)
            self._next_line = time.monotonic() + 2


_show = _Progress()


def _publish(report: Report, options: argparse.Namespace) -> None:
    as_json = json.dumps(dataclasses.asdict(report), indent=2)
    to_stdout = str(options.json) == "-"
    print(render.table(report), file=sys.stderr if to_stdout else sys.stdout, flush=True)
    if to_stdout:
        print(as_json)
    elif options.json:
        options.json.write_text(as_json + "\n")
    if options.plot:
        render.plot(report, options.plot)
