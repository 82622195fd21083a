"""Rewrites that keep a long sum in single precision from drifting, where its terms are added one after another.

Each addition rounds the total, and equal terms all round it the same way: two million of them end 1% out.
"""

import collections
import math
from collections.abc import Mapping, Sequence

from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.graph import Node
from gradwire_graph.ops.indexing import Gather, Scatter
from gradwire_graph.ops.sequences import drifts
from gradwire_graph.ops.sources import indices
from gradwire_proto.dtypes import FLOAT64, compute_dtype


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
    if not any(drifts(node.dtype, op.length) for node in inputs[: op.carries]):
        return None
    body = op.function.function
    readers = collections.Counter(node for step in body.steps for node in step[0].inputs)
    sums = {
        index: terms
        for index, (before, after) in enumerate(zip(body.inputs[: op.carries], body.outputs, strict=False))
        if drifts(before.dtype, op.length) and (terms := _terms_added(before, after, readers))
    }
    if not sums:
        return None

    loop = Loop(inputs[0].graph, op.length, op.reverse)
    entered = [op.enter(loop, index, _wide(node) if index in sums else node) for index, node in enumerate(inputs)]
    arguments = [node.astype(like.dtype) for node, like in zip(entered, inputs, strict=True)]
    copies = loop.graph.copy_steps(body, arguments, loop.graph.add)
    outputs = [copies[node] for node in body.outputs]
    for index, terms in sums.items():
        total = entered[index]
        for sign, term in terms:
            total = total + _wide(copies[term]) if sign > 0 else total - _wide(copies[term])
        outputs[index] = total
    results = loop.finish(outputs[: op.carries], outputs[op.carries :], type(op))
    return [node.astype(like.dtype) for node, like in zip(results, body.outputs, strict=True)]


def _terms_added(before: Node, after: Node, readers: Mapping[Node, int]) -> list[tuple[int, Node]]:
    """The terms, with their signs, that take one node to the other. It is empty if any other step reads the total."""
    paths: list[tuple[Node, list[tuple[int, Node]]]] = [] if readers[after] else [(after, [])]
    while paths:
        node, terms = paths.pop()
        if node is before:
            return terms
        if node.op.name in ("add", "subtract"):
            a, b = node.inputs
            choices = [(a, (1, b)), (b, (1, a))] if node.op.name == "add" else [(a, (-1, b))]
            paths += [(total, [term, *terms]) for total, term in choices if readers[total] == 1]
    return []


def _wide(node: Node) -> Node:
    return node.astype(compute_dtype(node.dtype, FLOAT64))
