"""Rewrites that keep a long sum in single precision from drifting, where its terms are added one after another.

Each addition rounds the total, and equal terms all round it the same way: two million of them end 1% out.
"""

import math
from collections.abc import Sequence

from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.graph import Node, Op, Step, apply, where
from gradwire_graph.ops.indexing import Gather, Scatter
from gradwire_graph.ops.sequences import drifts
from gradwire_graph.ops.sources import indices
from gradwire_proto.dtypes import COMPLEX64, FLOAT32, FLOAT64, compute_dtype

_ADDING = "add", "subtract", "where"  # the last for a term that is added only on some turns


def scatter_into_few(op: Scatter, rows: Node, index: Node) -> Node | None:
    """A long scatter is summed in double precision, which for a large table would double the memory that it fills.

    So the rows that go to one place meet at the position of the last of them, and the table then looks its totals up.
    """
    picks = index.shape[op.batch_dims :]
    count = math.prod(picks)
    if not drifts(rows.dtype, count) or op.length <= 2 * count:
        return None
    numbers = (indices(index.graph, (count,))[0] + 1).reshape(picks).broadcast_to(index.shape)
    last = Scatter(op.length, op.batch_dims, largest=True)(numbers, index)  # 0 where no row goes
    gather = Gather(op.batch_dims)
    totals = Scatter(count, op.batch_dims)(rows, gather(last, index) - 1)
    return gather(totals, last - 1)


def wide_running_sums(op: Scan, *inputs: Node) -> Sequence[Node] | None:
    """A carry that is only added to is kept in double precision. The gradient of a value that turns share is one."""
    sums = [
        index
        for index, node in enumerate(inputs[: op.carries])
        if node.dtype in (FLOAT32, COMPLEX64) and drifts(node.dtype, _additions(op, index))
    ]
    if not sums:
        return None
    wide = [x.astype(compute_dtype(x.dtype, FLOAT64)) if index in sums else x for index, x in enumerate(inputs)]
    return [x.astype(spec.dtype) for x, spec in zip(_with_wide_carries(op, wide), op.function.outputs, strict=True)]


def _additions(op: Scan, carry: int) -> int:
    """How many turns add to a carry, with those of inner loops. It is 0 if any other kind of step reads it."""
    body = op.function.function
    totals, in_a_turn = {body.inputs[carry]}, 1
    for step in body.steps:
        inner, read = step[0].op, [index for index, node in enumerate(step[0].inputs) if node in totals]
        if not read:
            continue
        if inner.name in _ADDING:
            totals.add(step[0])
        elif isinstance(inner, Scan) and len(read) == 1 and read[0] < inner.carries:
            if not (additions := _additions(inner, read[0])):
                return 0
            totals.add(step[read[0]])
            in_a_turn = max(in_a_turn, additions)
        else:
            return 0
    following = [index for index, node in enumerate(body.outputs[: op.carries]) if node in totals]
    return op.length * in_a_turn if following == [carry] and len(totals) > 1 else 0


def _with_wide_carries(op: Scan, inputs: Sequence[Node]) -> Step:
    """The loop on these inputs, of which some carries are wider than its body expects."""

    def add(inner: Op, nodes: tuple[Node, ...]) -> Step:
        if inner.name in _ADDING:
            return (where(*nodes) if inner.name == "where" else apply(inner.name, *nodes),)
        if isinstance(inner, Scan) and any(
            x.dtype != y.dtype for x, y in zip(nodes, inner.function.inputs, strict=True)
        ):
            return _with_wide_carries(inner, nodes)
        return loop.graph.add(inner, nodes)

    loop, carries = Loop(inputs[0].graph, op.length, op.reverse), op.carries
    outputs = loop.graph.replay(op.function.function, [op.enter(loop, *each) for each in enumerate(inputs)], add)
    dtypes = [node.dtype for node in inputs[:carries]] + [row.dtype for row in op.function.outputs[carries:]]
    outputs = [node.astype(dtype) for node, dtype in zip(outputs, dtypes, strict=True)]
    return loop.finish(outputs[:carries], outputs[carries:], type(op))
