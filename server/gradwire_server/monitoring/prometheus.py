"""Metrics for Prometheus, and the HTTP port that serves them. Every label's value comes from a fixed set."""

import bisect
import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
    exposition,
)
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from gradwire_graph import loss
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.wire.held_results import FETCH
from gradwire_proto import __version__, codec
from gradwire_proto.errors import GradwireError
from gradwire_proto.v1 import service_pb2
from gradwire_server.admission.limits import Admission
from gradwire_server.admission.refusal import Cause
from gradwire_server.backends.base import Backend
from gradwire_server.engine.job import Job
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.monitoring.usage import Usage

_OPS = (*GRADIENTS, loss.OP, loss.EVALUATE, FETCH)
_SECONDS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_CALLS = tuple(4**power for power in range(7))
_COUNTERS = {
    "held_evictions": "Held arrays, and calls' held results, that were dropped to make room",
    "program_evictions": "Compiled programs that were dropped to make room",
    "compiles": "Programs that were compiled",
    "program_hits": "Calls whose program was already compiled",
    "disk_hits": "Modules of machine code that came from --cache-dir",
}


class Prometheus(Metrics):
    def __init__(self, backend: Backend, admission: Admission, usage: Usage, serving: Callable[[], bool]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._serving = serving
        ProcessCollector(registry=self._registry)
        self._new(Info, "server", "The release and device").info({"version": __version__, "device": backend.device})

        self._calls = self._new(Counter, "calls", "Calls that have ended", ["op", "status"])
        self._refusals = self._new(Counter, "refused_rpcs", "RPCs that failed as a whole", ["cause"])
        self._queue = _Seconds("queue_seconds", "From a call's arrival to its launch")
        self._compute = _Seconds("compute_seconds", "From then to its result")
        batches = self._new(Histogram, "batch_calls", "Calls in one launch", ["op"], buckets=_CALLS)
        # A series that exists from the start shows its first rise in rate().
        self._succeeded = {op: self._calls.labels(op, "ok") for op in _OPS}
        self._batches = {op: batches.labels(op) for op in _OPS}
        for op in _OPS:
            self._calls.labels(op, "internal")
        for cause in Cause:
            self._refusals.labels(cause)

        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("serving", "1, or 0 once the server is stopping", serving),
            ("queued_bytes", "Memory granted to calls in progress", lambda: admission.queued_bytes),
            ("queued_bytes_limit", "The value of --max-queued-bytes", lambda: admission.large.capacity),
            ("waiting_rpcs", "RPCs that wait for memory", lambda: admission.large.waiting + admission.small.waiting),
            ("held_bytes", "Memory of held arrays and results", lambda: usage.read().held_bytes),
            ("held_bytes_limit", "The value of --max-held-bytes", lambda: admission.limits().max_held_bytes),
            ("program_bytes", "Memory of compiled programs", lambda: usage.read().program_bytes),
            ("load", "Messages of calls in progress, averaged over a second", lambda: usage.read().load),
            ("device_memory_bytes", "Memory in use on the device", lambda: backend.memory()[0]),
            ("device_memory_limit_bytes", "All of the device's memory", lambda: backend.memory()[1]),
        ]
        for name, text, read in gauges:
            self._new(Gauge, name, text).set_function(read)
        for collector in self._queue, self._compute, _UsageCounters(usage):
            self._registry.register(collector)

    def finished(self, jobs: Sequence[Job]) -> None:
        succeeded: dict[str, int] = {}
        for job in jobs:
            op = job.plan.op
            if job.error is None:
                succeeded[op] = succeeded.get(op, 0) + 1
            else:
                self._calls.labels(op, "cancelled" if job.abandoned else _status(job.error)).inc()
            if job.batch_calls:
                self._queue.observe(op, job.started - job.created)
                self._compute.observe(op, job.ended - job.started)
        for op, count in succeeded.items():
            self._succeeded[op].inc(count)

    def rejected(self, op: str | None, error: GradwireError) -> None:
        self._calls.labels(op or "unknown", _status(error)).inc()

    def refused(self, cause: Cause) -> None:
        self._refusals.labels(cause).inc()

    def launched(self, op: str, calls: int) -> None:
        self._batches[op].observe(calls)

    @contextlib.contextmanager
    def listening(self, host: str, port: int) -> Iterator[int]:
        """Serves HTTP on a thread, and yields the port."""
        with _HttpServer((host.strip("[]"), port), functools.partial(_Pages, self._page)) as server:
            threading.Thread(target=server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()

    def _page(self, path: str) -> bytes | None:
        if path == "/metrics":
            return exposition.generate_latest(self._registry)
        # To HAProxy, a 404 means "send nothing new, and let the rest finish".
        return b"ready\n" if path == "/ready" and self._serving() else None

    def _new(self, kind: Any, name: str, text: str, labels: Iterable[str] = (), **options: Any) -> Any:
        return kind(f"gradwire_{name}", text, labels, registry=self._registry, **options)


class _Seconds:
    """A histogram by op, which only the event loop adds to. The library's takes two locks for each observation."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = f"gradwire_{name}", text
        self._counts = {op: [0] * (len(_SECONDS) + 1) for op in _OPS}
        self._sums = dict.fromkeys(_OPS, 0.0)

    def observe(self, op: str, seconds: float) -> None:
        self._counts[op][bisect.bisect_left(_SECONDS, seconds)] += 1
        self._sums[op] += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._text, labels=["op"])
        bounds = [*[str(float(each)) for each in _SECONDS], "+Inf"]
        for op, counts in self._counts.items():
            family.add_metric([op], list(zip(bounds, itertools.accumulate(counts), strict=True)), self._sums[op])
        yield family


class _UsageCounters:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    def collect(self) -> Iterator[CounterMetricFamily]:
        usage = self._usage.read()
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"gradwire_{name}", text, getattr(usage, name))


class _HttpServer(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], handler: Any) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is nothing to report."""


class _Pages(BaseHTTPRequestHandler):
    timeout = 10

    def __init__(self, page: Callable[[str], bytes | None], *arguments: Any) -> None:
        self._page = page
        super().__init__(*arguments)

    def do_GET(self) -> None:
        body = self._page(self.path.partition("?")[0])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""


def _status(error: GradwireError) -> str:
    return service_pb2.Reason.Name(codec.write_error(error).reason).removeprefix("REASON_").lower()
