"""Which operands of a kernel of rows pass through shared memory.

If each thread read a short row of its own, a warp's load would touch 32 lines of the cache. So the block first copies
all the rows of a step, with neighbouring threads on neighbouring elements. Results go out in the same way.
"""

from collections import defaultdict
from typing import NamedTuple, cast

from gradwire_server.compiler.kernel import LANE, ROW, Element, Kernel
from gradwire_server.compiler.lanes import SECTOR_BYTES


class Staging(NamedTuple):
    """All count elements."""

    first: int  # the first element of a row that is used
    width: int  # from there to the last
    stride: int  # from row to row in global memory
    pitch: int  # and in shared memory


def stagings_of(kernel: Kernel) -> dict[int, Staging]:
    """By operand. A guarded or picked element may lie outside its array, so its operand is left alone."""
    elements: defaultdict[int, list[Element]] = defaultdict(list)
    irregular = set()
    accesses = [(each.attribute, bool(each.arguments)) for each in kernel.body]
    for element, is_irregular in accesses + [(each.element, bool(each.combine)) for each in kernel.outputs]:
        if isinstance(element, Element):
            elements[element.operand].append(element)
            if is_irregular:
                irregular.add(element.operand)
    found = {operand: _staging(kernel, operand, elements[operand]) for operand in sorted(elements.keys() - irregular)}
    return {operand: staging for operand, staging in found.items() if staging}


def _staging(kernel: Kernel, operand: int, elements: list[Element]) -> Staging | None:
    (dtype, strides), lanes = kernel.operands[operand], cast(int, kernel.sizes[LANE])
    if None in strides or abs(cast(int, strides[ROW])) <= 1:
        return None
    _, stride, lane_stride, *unrolled = cast(tuple[int, ...], strides)
    if abs(lane_stride) <= 1 and lanes * dtype.itemsize >= SECTOR_BYTES:  # each team fills its sectors as it is
        return None
    offsets = {
        lane * lane_stride + sum(at * step for at, step in zip(element.at, unrolled, strict=True))
        for element in elements
        for lane in range(element.lanes or lanes)
    }
    width = max(offsets) - min(offsets) + 1
    is_written = any(output.element.operand == operand for output in kernel.outputs)
    if width == 1 or len(offsets) < (width if is_written else width / 2):
        return None
    # An odd number of elements for each lane puts the teams of a warp in different banks.
    return Staging(min(offsets), width, stride, lanes * (-(-width // lanes) | 1))
