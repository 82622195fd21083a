"""A report for people: a table, and a plot of latency against throughput."""

from collections import Counter
from pathlib import Path

from gradwire._cli.load.report import Report, StepReport, WorkloadReport

# A process that uses this much of a core is held back by the GIL, not by the server.
BUSY = 0.9

_HEADINGS = ("load", "calls/s", "p50", "p95", "p99", "queue", "compute", "wire", "batch", "errors", "procs")


def table(report: Report) -> str:
    server = report.server
    lines = [f"gradwire {server.version} at {report.address}, on {server.device} ({server.device_name})"]
    lines += [f"  {workload.share:4.0%}  {workload.name}" for workload in report.workloads]
    if report.steps:
        rows = [_HEADINGS, *map(_row, report.steps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.rjust, row, widths)) for row in rows), ""]
        lines.append("Times are in ms. Queue, compute and wire are means; batch is calls per launch, mean/most.")
    lines += _notes(report)
    lines += [_verdict(workload) for workload in report.workloads if workload.faster]
    lines += [f"FAILED: {failure}." for failure in report.failures]
    return "\n".join(lines)


def _row(step: StepReport) -> tuple[str, ...]:
    times = (step.p50_ms, step.p95_ms, step.p99_ms, step.queue_ms, step.compute_ms, step.wire_ms)
    batch = "-" if step.batch_mean is None else f"{step.batch_mean:.1f}/{step.batch_max}"
    errors = f"{sum(step.errors.values()):,}"
    return (str(step.load), _number(step.throughput), *map(_number, times), batch, errors, str(step.processes))


def _notes(report: Report) -> list[str]:
    steps, notes = report.steps, []
    examples = {kind: text for step in steps for kind, text in step.error_examples.items()}
    for kind, count in sum((Counter(step.errors) for step in steps), Counter[str]()).most_common():
        notes.append(f"{count:,} x {kind}, such as: {examples[kind]}")
    if busy := [str(step.load) for step in steps if step.generator_busy > BUSY]:
        notes.append(f"At {' and '.join(busy)} the generator was a bottleneck: try more --processes, or another host.")
    if report.interrupted:
        notes.append(f"Interrupted, with {sum(step.unfinished for step in steps):,} calls in flight.")
    checked, wrong = sum(step.checked for step in steps), sum(step.wrong for step in steps)
    verdict = f"{wrong:,} wrong" if wrong else "all right"
    notes.append(
        f"Checked {checked:,} results against a local calculation: {verdict}." if checked else "No result was checked."
    )
    return notes


def _verdict(workload: WorkloadReport) -> str:
    remote, local = workload.remote_ms or 0, workload.local_ms or 0
    return (
        f"{workload.name} is {max(remote / local, local / remote):.1f}x faster {workload.faster}: "
        f"a lone call takes {_number(remote)} ms over this link, and {_number(local)} ms in NumPy on this CPU. "
        f"So remote {'pays' if workload.faster == 'remote' else 'does not pay'}."
    )


def _number(value: float | None) -> str:
    return (
        "-"
        if value is None
        else f"{value:,.0f}"
        if value >= 100
        else f"{value:.2f}"
        if value >= 0.1
        else f"{value:.3f}"
    )


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.add_subplot(xlabel="throughput, calls per second", ylabel="latency, ms", yscale="log")
    measured = [step for step in report.steps if step.calls]
    for steps, style in ([s for s in measured if s.concurrency], "o-"), ([s for s in measured if s.rate], "s--"):
        for index, name in enumerate(("p99", "p95", "p50") if steps else ()):
            latencies = [getattr(step, f"{name}_ms") for step in steps]
            label = name + ", open loop" * (steps[0].rate is not None)
            axes.plot([step.throughput for step in steps], latencies, style, color=f"C{2 - index}", label=label)
    for step in measured:
        at = (step.throughput, step.p50_ms or 0)
        axes.annotate(str(step.load), at, xytext=(6, -11), textcoords="offset points", fontsize=8)
    names = ", ".join(workload.name for workload in report.workloads)
    axes.set_title(f"{names}\non {report.server.device} ({report.server.device_name})", fontsize=10, wrap=True)
    axes.set_xlim(0, 1.2 * max((step.throughput for step in measured), default=0) or 1)
    axes.margins(y=0.1)
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.grid(alpha=0.3)
    if measured:
        axes.legend()
    figure.savefig(path, dpi=110)
