"""One run of a program for some jobs: their inputs are joined, and each gets its own items of the outputs.

After the results, a program may have one more output, with a status for each item. For a gradient that is the item's
fault code, and for a loss it is the flag.
"""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.items import error_of_item
from gradwire_proto.dtypes import INT32
from gradwire_server.backends.base import Input, Program, ProgramRun, Runner, contents_on_host
from gradwire_server.engine.compiled import LossPlan
from gradwire_server.engine.job import Part


class Batched(NamedTuple):
    """A program that takes the items of several jobs."""

    program: Program
    shared: Collection[str] = ()  # the held inputs that all the items use, which are not stacked
    size: int | None = None  # how many items it must be given, if that is fixed


def run_alone(runner: Runner, part: Part) -> None:
    job, items = part.job, part.items
    job.check()
    inputs: list[Input] = [job.held.get(name) or job.contents[name] for name in job.plan.read]
    if job.compiled is None:  # it is a fetch
        job.succeed([memoryview(contents_on_host(each)) for each in inputs])
        return
    program, is_whole = job.compiled.program, items == job.items
    destinations = [] if job.hold else list(job.destinations)
    if not is_whole:
        inputs = [part.share_of(contents_on_host(each)) for each in inputs]
        destinations = list(map(part.share_of, job.room_for_results()))

    results = len(job.plan.results)
    if destinations:
        destinations += [memoryview(bytearray(items * spec.nbytes)) for spec in program.executable.outputs[results:]]
    run = ProgramRun(program, inputs, job.check, job.stopwatch, destinations, items)
    if job.hold:
        outputs, job.held_results = runner.run_and_hold(run, job.hold)
    else:
        outputs = runner.run_program(run)
    if len(outputs) + len(job.hold) > results and _any_set(status := outputs.pop()):
        _note_status(part, status)
    if job.done:
        return
    if is_whole:
        job.succeed(outputs)
    else:
        job.advance(items)


def run_together(runner: Runner, parts: Sequence[Part], batched: Batched) -> None:
    """Each part is a whole job. The last is repeated to fill a program of a fixed size."""
    jobs, first = [part.job for part in parts], parts[0].job
    items = batched.size or sum([job.items for job in jobs])
    each = [job.contents_on_host() if job.held else job.contents for job in jobs]
    if batched.size:
        each += each[-1:] * (batched.size - len(jobs))
    inputs: list[Input] = [
        first.held[name] if name in batched.shared else b"".join([contents[name] for contents in each])
        for name in first.plan.read
    ]

    def check() -> None:
        now = time.monotonic()
        if all(job.deadline < now for job in jobs):
            first.check()

    outputs = runner.run_program(ProgramRun(batched.program, inputs, check, items=1 if batched.size else items))
    status = outputs.pop() if len(outputs) > len(first.plan.results) else None
    if status is not None and not _any_set(status):
        status = None
    stacks, end = [(stack, len(stack) // items) for stack in outputs], 0
    for part, job in zip(parts, jobs, strict=True):
        start, end = end, end + job.items
        if status is not None:
            size = len(status) // items
            if _any_set(own := status[start * size : end * size]):
                _note_status(part, own)
        if not job.done:
            job.succeed([stack[start * size : end * size] for stack, size in stacks])


def _any_set(status: memoryview) -> bool:
    return bool(np.count_nonzero(np.frombuffer(status, np.uint8)))


def _note_status(part: Part, status: memoryview) -> None:
    job = part.job
    if isinstance(job.plan, LossPlan):
        job.flagged = True
        return
    codes = np.frombuffer(status, INT32)
    item = int(np.flatnonzero(codes)[0])
    job.fail(error_of_item(job.plan, job.contents_on_host(), part.start + item, int(codes[item])))
