"""Where one call spends its time and memory, and what to change."""

import dataclasses
import html
import linecache
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire._calls.request import Request
from gradwire._trace.user_code.places import SourcePlace
from gradwire_proto.v1 import service_pb2

_KERNELS_SHOWN, _LINES_SHOWN, _OPS_SHOWN = 8, 4, 5
_FREE_OPS = "reshape", "broadcast", "transpose", "constant"
_LARGE_BYTES = 256 << 10
_KERNEL_HEADINGS = "ms", "share", "ops, forward and backward", "lines"

_Table = list[Sequence[str]]  # the first row has the headings


class KernelTime(NamedTuple):
    """All the launches that compute these ops of these lines, or their derivatives."""

    seconds: float
    ops: tuple[str, ...]
    lines: tuple[SourcePlace, ...]  # each has a `file` and a `line`


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, and shows as HTML in a notebook."""

    name: str
    trace_seconds: float
    compile_seconds: float
    queue_seconds: float
    compute_seconds: float
    wire_seconds: float
    peak_bytes: int | None  # on the server, inputs and results included; None for a single gradient
    kernels: tuple[KernelTime, ...]  # the costliest first
    advice: tuple[str, ...]

    def __repr__(self) -> str:
        parts = [_printable(self._title()), *map(_as_text, self._tables()), *self.advice]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        title, *advice = (f"<p>{html.escape(text)}</p>" for text in (self._title(), *self.advice))
        # MathJax would otherwise read the text between two dollar signs as a formula.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "".join([opening, title, *map(_as_html, self._tables()), *advice, "</div>"])

    def _phases(self) -> dict[str, float]:
        return {name: getattr(self, f"{name}_seconds") for name in ("trace", "compile", "queue", "compute", "wire")}

    def _title(self) -> str:
        memory = "" if self.peak_bytes is None else f", with a peak memory of {_size(self.peak_bytes)} on the server"
        return f"{self.name} took {1e3 * sum(self._phases().values()):,.2f} ms{memory}."

    def _tables(self) -> Iterator[_Table]:
        total = sum(self._phases().values())
        yield [("ms", "share", "phase"), *[(*_time(seconds, total), name) for name, seconds in self._phases().items()]]
        if self.kernels:
            total = sum(kernel.seconds for kernel in self.kernels)
            yield [_KERNEL_HEADINGS, *[row for kernel in self.kernels[:_KERNELS_SHOWN] for row in _rows(kernel, total)]]


class _Watched:
    """Stands for the client while a function is traced, to count the values that it fetches."""

    def __init__(self, client: Any) -> None:
        self._client, self._step_limit, self.fetches = client, client._step_limit, 0

    def _call(self, request: Request) -> Any:
        self.fetches += 1
        return self._client._call(request)


def explain(name: str, client: Any, build: Callable[[Any], Request]) -> Explanation:
    start = time.perf_counter()
    request = build(watched := _Watched(client))
    traced = time.perf_counter()
    is_program = request.finish is not None
    finish = tuple if is_program else None  # the results are not wanted
    sends_held = not all(held._on_close for held in request.held.values())
    call = client._submit(dataclasses.replace(request, timed=True, profiled=is_program, finish=finish, copied=True))
    try:
        call.result()
    finally:
        call.cancel()
    timing, profile = call.timing or service_pb2.Timing(), call.profile or service_pb2.Profile()
    on_server = profile.compile_seconds + timing.queue_seconds + timing.compute_seconds
    found = Explanation(
        name=name,
        trace_seconds=traced - start,
        compile_seconds=profile.compile_seconds,
        queue_seconds=timing.queue_seconds,
        compute_seconds=timing.compute_seconds - profile.setup_seconds,
        wire_seconds=max(0.0, time.perf_counter() - traced - on_server),
        peak_bytes=profile.peak_bytes if is_program else None,
        kernels=_kernels(profile, request.places),
        advice=(),
    )
    advice = list(_advice(found, request, watched.fetches))
    if found.compile_seconds or sends_held:
        advice.append("Only a first call compiles, and sends its held arrays. Explain it again to see a usual step.")
    return dataclasses.replace(found, advice=tuple(advice))


def _kernels(profile: service_pb2.Profile, places: Sequence[Any]) -> tuple[KernelTime, ...]:
    """The turns of a Python loop are different steps, but they count together here."""
    seconds: defaultdict[tuple[Any, Any], float] = defaultdict(float)
    for kernel in profile.kernels:
        lines = sorted({places[step - 1] for step in kernel.steps if 0 < step <= len(places)})
        ops = dict.fromkeys([op for op in kernel.ops if op not in _FREE_OPS] or kernel.ops)
        seconds[tuple(ops), tuple(lines)] += kernel.seconds
    return tuple(sorted([KernelTime(total, *key) for key, total in seconds.items()], reverse=True))


def _advice(found: Explanation, request: Request, fetches: int) -> Iterator[str]:
    on_server = found.queue_seconds + found.compute_seconds
    variables = {request.plan.read[number] for number in getattr(request.plan, "wrt", ())}
    sent = [array for name, array in request.arrays.items() if name not in request.held and name not in variables]
    large = sorted([array for array in sent if array.nbytes >= _LARGE_BYTES], key=lambda array: -array.nbytes)
    # Tracing copies each array that it meets.
    if large and found.wire_seconds + found.trace_seconds * request.copied > found.compute_seconds:
        names = ", ".join(f"{array.dtype}{list(array.shape)}" for array in large[:3])
        yield (
            f"Sending {_size(sum(array.nbytes for array in large))} on every call takes longer than computing. "
            f"Pass these through client.hold() once, unless they change: {names}."
        )
    if fetches:
        yield (
            f"Python needed traced values, which took {fetches} more round trip{'s' * (fetches > 1)}. That counts as "
            "tracing here, and its kernels are not listed. Write branches as gradwire.cond or np.where."
        )
    elif request.copied and found.trace_seconds > on_server + found.wire_seconds:
        yield (
            "Tracing takes most of the time, and happens on every call. Pass retrace=False to trace only once, "
            "or write a long Python loop as gradwire.scan or as operations on whole arrays."
        )
    if found.queue_seconds > max(0.01, found.trace_seconds + found.compute_seconds + found.wire_seconds):
        yield "The call mostly waited for others. The server needs another replica, or fewer calls at once."


def _rows(kernel: KernelTime, total: float) -> Iterator[Sequence[str]]:
    ops = ", ".join(kernel.ops[:_OPS_SHOWN]) + ", …" * (len(kernel.ops) > _OPS_SHOWN)
    first, *others = [_source(place) for place in kernel.lines[:_LINES_SHOWN]] or [""]
    yield (*_time(kernel.seconds, total), ops or "copies and totals", first)
    if len(kernel.lines) > _LINES_SHOWN:
        others.append(f"and {len(kernel.lines) - _LINES_SHOWN} more")
    yield from (("", "", "", line) for line in others)


def _source(place: SourcePlace) -> str:
    text = linecache.getline(place.file, place.line).strip()
    return f"{os.path.basename(place.file)}:{place.line}  {text[:80]}{'…' * (len(text) > 80)}".rstrip()


def _time(seconds: float, total: float) -> tuple[str, str]:
    return f"{1e3 * seconds:,.2f}", f"{seconds / (total or 1):.0%}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"


def _printable(text: str) -> str:
    """A control character in the user's text would act on a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _as_text(table: _Table) -> str:
    rows = [[*map(_printable, row)] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = str.rjust, str.rjust, str.ljust, str.ljust
    lines = [
        "  ".join(align(text, width) for align, text, width in zip(aligns, row, widths, strict=False)) for row in rows
    ]
    return "\n".join(map(str.rstrip, lines))


def _as_html(table: _Table) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        pairs = zip(("right", "right", "left", "left"), map(html.escape, texts), strict=False)
        return "".join(
            ["<tr>", *[f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in pairs], "</tr>"]
        )

    return "".join(["<table>", row("th", table[0]), *[row("td", texts) for texts in table[1:]], "</table>"])
