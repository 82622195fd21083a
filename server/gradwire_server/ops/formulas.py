"""A batch of a single call as a graph, for when no hand-written kernel takes it."""

import functools

from gradwire_graph.graph import Function, Graph, Node, Rewrite, expand
from gradwire_graph.ops import OPS
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan
from gradwire_proto.spec import Spec
from gradwire_server.ops.layout import Signature


def can_fail(signature: Signature) -> bool:
    """Whether its launches give an int32 code for each item, which is not zero where the item has no derivative."""
    return GRADIENTS[signature.op].fault is not None


def explain(plan: Plan, item: int, code: int) -> str:
    """Puts the code of one of a call's items into words."""
    fault = GRADIENTS[plan.op].fault
    assert fault is not None
    return Checked(fault).explain(plan.results[0].shape[:-2], item, code)


def stacked(item: Spec, count: int) -> Spec:
    return Spec((count, *item.shape), item.dtype)


# A formula has at most a few hundred nodes, whatever its sizes, so this stays within some megabytes.
@functools.lru_cache(maxsize=256)
def formula(signature: Signature, count: int) -> Function:
    """From the stacks that are present, the results, and then the codes if it can fail. It has no composite op.

    The calls of a batch fail apart, so the codes are an output and there is no `Checked` node.
    """
    gradient, codes = signature.gradient, []
    assert gradient is not None

    def unchecked(op: Checked, x: Node, found: Node) -> Node:
        codes.append(found)
        return x

    rewrites: dict[str, list[Rewrite]] = {name: [expand] for name in OPS} | {Checked.name: [unchecked]}
    graph = Graph(rewrites)
    items = zip(gradient.tensors, signature.inputs, strict=False)
    stacks = {name: graph.input(stacked(item, count)) for name, item in items if item is not None}
    result = stacked(signature.results[0], count)
    # A tensor that is not read has the result's shape and dtype.
    inputs = [stacks.get(name) or graph.full(result.shape, 0, result.dtype) for name in gradient.names]
    results = [node.astype(result.dtype) for node in gradient.computed_in(signature.compute, inputs)]
    return graph.finish([*results, *codes])
