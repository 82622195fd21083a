"""Keeps a CPU's memory busy, in a stage whose arrays are too large for its caches.

Take a softmax of each row. One kernel finds the peaks of a tile, a second takes exponentials and a third divides:

    peaks          waits for x
    exponentials   finds x in the cache, and meanwhile fetches the next tile of it
    quotients      writes past the cache, which saves reading each line of the result before it is overwritten
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gradwire_server.compiler.executable import Address, Buffer, KernelLaunch, Launch, LibraryCall, Rows, Stage
from gradwire_server.compiler.inline import cost_of_body
from gradwire_server.compiler.kernel import Form

# A stage's arrays are taken to fit the cache up to this size. A stack of any length goes past it once it gets so far.
_CACHED_BYTES = 16 << 20
# A launch that writes past the cache ends with a fence, which a tile with less to write than this does not repay.
_MIN_STREAMED_BYTES = 8 << 10
# Writing an element to memory takes about as long as this many additions.
_STREAMED_COST = 12


def with_streams(stages: Sequence[Stage], first_output: int) -> list[Stage]:
    """`first_output` is the block of the program's first result."""
    if not any(stage.rows for stage in stages):
        return list(stages)
    uses = Counter(address.buffer for stage in stages for launch in stage.launches for address in _addresses(launch))
    unread = {buffer for buffer, count in uses.items() if count == 1 and buffer.block >= first_output}
    return [_streamed(stage, unread) if stage.rows else stage for stage in stages]


def _streamed(stage: Stage, unread: set[Buffer]) -> Stage:
    steps = {each.buffer: each.per_row for launch in stage.launches for each in _addresses(launch) if each.per_row > 0}
    row_bytes = sum(steps.values())
    if not stage.any_length and row_bytes * stage.rows <= _CACHED_BYTES:
        return stage
    is_past_cache = Rows(-_CACHED_BYTES, before=row_bytes) if stage.any_length else 0
    worth_streaming = {buffer for buffer in unread if steps.get(buffer, 0) * stage.tile >= _MIN_STREAMED_BYTES}
    launches, seen = list(stage.launches), set[Buffer]()
    # For each array that the stage reads more than once: the cost, launch and operand of each later read.
    rereads: defaultdict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)
    for number, launch in enumerate(stage.launches):
        buffers = {operand: each.buffer for operand, each in enumerate(_addresses(launch)) if each.per_row > 0}
        if isinstance(launch, KernelLaunch) and launch.kernel.form is Form.NEST:
            written = {output.element.operand: output for output in launch.kernel.outputs}
            for operand, output in written.items():
                if buffers.get(operand) in worth_streaming and not output.combine:
                    launches[number] = launch = _hinted(launch, operand, is_past_cache)
            cost = cost_of_body(launch.kernel.body) + _STREAMED_COST * len(launch.kernel.hinted)
            for operand, buffer in buffers.items():
                if operand not in written and buffer in seen:
                    rereads[buffer].append((cost, number, operand))
        seen.update(buffers.values())
    for buffer, reads in rereads.items():
        _, number, operand = max(reads)
        slowest = launches[number]
        assert isinstance(slowest, KernelLaunch)
        launches[number] = _hinted(slowest, operand, steps[buffer] * stage.tile)
    return stage._replace(launches=launches)


def _hinted(launch: KernelLaunch, operand: int, hint: int | Rows) -> KernelLaunch:
    kernel = launch.kernel._replace(hinted=(*launch.kernel.hinted, operand))
    return launch._replace(kernel=kernel, arguments=(*launch.arguments, hint))


def _addresses(launch: Launch) -> list[Address]:
    """A kernel has one for each operand."""
    if isinstance(launch, KernelLaunch):
        return [each for each in launch.arguments if isinstance(each, Address)]
    if isinstance(launch, LibraryCall):
        return [each.address for each in launch.inputs + launch.outputs]
    return [address for call in launch.calls for address in call.blocks]
