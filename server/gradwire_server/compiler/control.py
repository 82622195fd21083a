"""Lowers loops and branches. Their subgraphs are lowered too, and hand their faults out to be checked afterwards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire_graph.control.cond import Cond
from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.cost import cost_of
from gradwire_graph.graph import Function, Graph, Node, Op, Step, where
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.subgraph import subgraph_of

# Below this much work, computing both branches is quicker than leaving native code, or the GPU, to choose one.
_MIN_WORK_TO_SKIP = 1 << 20

_Lower = Callable[[Function], Function]


class LoweredScan(Scan):
    """Its body needs no more lowering, and has no `Checked` node."""


class LoweredCond(Cond):
    """Likewise, and its condition is a single bool."""


class _Unchecked(NamedTuple):
    """A function that gives the codes of its checks as its last outputs."""

    function: Function
    checks: list[Node]  # the nodes that it had for them


def lower_scan(lower: _Lower, op: Scan, *inputs: Node) -> Sequence[Node] | None:
    if isinstance(op, LoweredScan):
        return None
    graph, carries, count = inputs[0].graph, op.carries, len(op.function.outputs)
    if not op.length:
        return [
            *inputs[:carries],
            *[graph.full((0, *row.shape), 0, row.dtype) for row in op.function.outputs[carries:]],
        ]
    body, checks = _unchecked(lower(op.function.function))
    loop = Loop(graph, op.length, op.reverse)
    outputs = loop.graph.replay(body, [op.enter(loop, index, node) for index, node in enumerate(inputs)])
    first_faults = []
    for codes in outputs[count:]:
        earlier = loop.carry(graph.full(codes.shape, 0, codes.dtype))
        first_faults.append(where(earlier.equals(0), codes, earlier))
    results = loop.finish([*outputs[:carries], *first_faults], outputs[carries:count], LoweredScan)
    end = carries + len(checks)
    return _checked([*results[:carries], *results[end:]], checks, results[carries:end])


def lower_cond(lower: _Lower, op: Cond, condition: Node, *inputs: Node) -> Sequence[Node] | None:
    if isinstance(op, LoweredCond):
        return None
    count = len(op.if_true.outputs)
    branches = [_unchecked(lower(each.function)) for each in (op.if_true, op.if_false)]

    def outputs_of(chosen: _Unchecked, graph: Graph, nodes: Sequence[Node]) -> list[Node]:
        """With codes for the checks of both branches. Those of the other one are zero."""
        outputs = graph.replay(chosen.function, nodes)
        for branch in branches:
            if branch is not chosen:
                zeros = [graph.full(codes.shape, 0, codes.dtype) for codes in branch.function.outputs[count:]]
                at = count if branch is branches[0] else len(outputs)
                outputs[at:at] = zeros
        return outputs

    results: Sequence[Node]
    if condition.shape or not inputs or sum(cost_of(each.function).work for each in branches) < _MIN_WORK_TO_SKIP:
        a, b = (outputs_of(each, condition.graph, inputs) for each in branches)
        results = [_chosen(condition, *pair) for pair in zip(a, b, strict=True)]
    else:
        both = [subgraph_of(lambda *x, each=each: outputs_of(each, x[0].graph, x), inputs) for each in branches]
        results = LoweredCond(*both).results(condition, *inputs)
    return _checked(results[:count], branches[0].checks + branches[1].checks, results[count:])


def _chosen(condition: Node, a: Node, b: Node) -> Node:
    """The condition's axes are the first of the others', unless those are the same for the whole batch."""
    has_batch = a.shape[: len(condition.shape)] == condition.shape
    rank = len(a.shape) - len(condition.shape) if has_batch else len(a.shape)
    return where(condition.reshape(condition.shape + (1,) * rank), a, b)


def _unchecked(function: Function) -> _Unchecked:
    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        return inputs[:1] if isinstance(op, Checked) else graph.add(op, inputs)

    checks = {step[0].inputs[1]: step[0] for step in function.steps if isinstance(step[0].op, Checked)}
    graph, with_codes = Graph(), function._replace(outputs=(*function.outputs, *checks))
    outputs = graph.replay(with_codes, [graph.input(node.spec) for node in function.inputs], add)
    return _Unchecked(graph.finish(outputs), list(checks.values()))


def _checked(results: Sequence[Node], checks: Sequence[Node], codes: Sequence[Node]) -> Sequence[Node]:
    """Each check keeps the origin that it had, so that its error names the step inside the subgraph."""
    graph = results[0].graph
    origin = graph.origin
    for check, found in zip(checks, codes, strict=True):
        graph.origin = check.origin
        results = [check.op(node, found) if node.spec.size else node for node in results]
    graph.origin = origin
    return results
