"""Keeps a CPU's memory busy, in a stage whose arrays are too large for its caches.

Take a softmax of each row. One kernel finds the peaks of a tile, a second takes exponentials and a third divides:

    peaks          waits for x
    exponentials   finds x in the cache, and meanwhile fetches the next tile of it
    quotients      writes past the cache, which saves reading each line of the result before it is overwritten
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_server.compiler.executable import (
    Address,
    Buffer,
    ItemsBeyond,
    KernelLaunch,
    Launch,
    LibraryCall,
    Stage,
)
from gradwire_server.compiler.inline import cost_of_body
from gradwire_server.compiler.kernel import Form
from gradwire_server.compiler.tasks import ANY_LENGTH

# A stage's arrays are taken to fit the cache up to this size, which is most of a usual last level.
_CACHED_BYTES = 24 << 20
# A launch that writes past the cache ends with a fence, which a tile with less to write than this does not repay.
_MIN_STREAMED_BYTES = 8 << 10
# A kernel that writes past the cache keeps the memory busy already. So it prefetches only if no other reader has this
# many additions for each element to do meanwhile.
_STREAMED_COST = 20
# An array that only one kernel reads is fetched this many bytes ahead. The processor's own prefetching stops at a page.
_SHORT_DISTANCE = 4096


class _Read(NamedTuple):
    cost: int  # of the kernel, for each element
    launch: int
    operand: int


def with_streams(stages: Sequence[Stage], first_output: int) -> list[Stage]:
    """`first_output` is the block of the program's first result."""
    if not any(stage.rows for stage in stages):
        return list(stages)
    uses = Counter(address.buffer for stage in stages for launch in stage.launches for address in _addresses(launch))
    unread = {buffer for buffer, count in uses.items() if count == 1 and buffer.block >= first_output}
    return [_streamed(stage, unread) if stage.rows else stage for stage in stages]


def _streamed(stage: Stage, unread: set[Buffer]) -> Stage:
    # The arrays that the tiles move through, with the bytes in a row of each.
    steps = {each.buffer: each.per_row for launch in stage.launches for each in _addresses(launch) if each.per_row > 0}
    row_bytes = sum(steps.values())
    if row_bytes * stage.rows <= _CACHED_BYTES:
        return stage
    # A kernel writes past the cache unless this is negative.
    is_past_cache = ItemsBeyond(_CACHED_BYTES // row_bytes + 1) if stage.rows == ANY_LENGTH else 0
    worth_streaming = {buffer for buffer in unread if steps.get(buffer, 0) * stage.tile >= _MIN_STREAMED_BYTES}
    kernels = {
        number: launch
        for number, launch in enumerate(stage.launches)
        if isinstance(launch, KernelLaunch) and launch.kernel.form is Form.NEST
    }
    reads: defaultdict[Buffer, list[_Read]] = defaultdict(list)
    for number, launch in kernels.items():
        buffers = [address.buffer if address.per_row > 0 else None for address in _addresses(launch)]
        combines = {output.element.operand: output.combine for output in launch.kernel.outputs}
        for operand, combine in combines.items():
            if buffers[operand] in worth_streaming and not combine:
                kernels[number] = _hinted(kernels[number], operand, is_past_cache)
        cost = _STREAMED_COST if kernels[number].kernel.hinted else cost_of_body(launch.kernel.body)
        for operand, buffer in enumerate(buffers):
            if buffer and operand not in combines:
                reads[buffer].append(_Read(cost, number, operand))
    for buffer, its_reads in reads.items():
        slowest = max(its_reads)
        distance = steps[buffer] * stage.tile if len(its_reads) > 1 else _SHORT_DISTANCE
        kernels[slowest.launch] = _hinted(kernels[slowest.launch], slowest.operand, distance)
    return stage._replace(launches=[kernels.get(number, launch) for number, launch in enumerate(stage.launches)])


def _hinted(launch: KernelLaunch, operand: int, hint: int | ItemsBeyond) -> KernelLaunch:
    kernel = launch.kernel._replace(hinted=(*launch.kernel.hinted, operand))
    return launch._replace(kernel=kernel, arguments=(*launch.arguments, hint))


def _addresses(launch: Launch) -> list[Address]:
    """A kernel has one for each operand."""
    if isinstance(launch, KernelLaunch):
        return [each for each in launch.arguments if isinstance(each, Address)]
    if isinstance(launch, LibraryCall):
        return [each.address for each in launch.inputs + launch.outputs]
    return [address for call in launch.calls for address in call.blocks]
