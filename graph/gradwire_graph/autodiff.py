"""Reverse-mode differentiation, from graph to graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gradwire_graph.graph import OPS, Function, Graph, Node, Rewrite, expand, transformed
from gradwire_graph.ops.shape_ops import Embed, Window
from gradwire_graph.precision import widened
from gradwire_proto.dtypes import INEXACT


def value_and_grad(
    function: Function, wrt: Sequence[int], rewrites: Mapping[str, Sequence[Rewrite]] | None = None
) -> Function:
    """From a function with a real scalar output, one that also gives its gradients by some inputs.

    `rewrites` apply to both passes as they are built, so they must keep derivatives as well as values.
    """
    function = _differentiable(widened(function))
    with Graph(rewrites) as graph:
        inputs = [graph.input(node.spec) for node in function.inputs]
        (loss,) = graph.replay(function, inputs)
        return graph.finish([loss, *_backward(graph, loss, [inputs[index] for index in wrt])])


def _differentiable(function: Function) -> Function:
    """With its body in place of each composite op that has no derivative of its own."""
    ops = {type(step[0].op) for step in function.steps}
    if any(hasattr(op, "body") and not hasattr(op, "vjp") for op in ops):
        return transformed(function, {name: [expand] for name, op in OPS.items() if not hasattr(op, "vjp")})
    return function


def _backward(graph: Graph, loss: Node, variables: list[Node]) -> list[Node]:
    active, tape = set(variables), []
    for step in graph.steps:
        if not active.isdisjoint(step[0].inputs):
            active.update([node for node in step if node.dtype in INEXACT and node.spec.size])
            tape.append(step)

    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    if loss in active:
        terms[loss].append(graph.constant(1, loss.dtype))
    for step in reversed(tape):
        if any(node in terms for node in step):
            first, graph.origin = step[0], step[0].origin
            cotangents = tuple(_total(terms.pop(node)) if node in terms else None for node in step)
            results = (cotangents, step) if len(step) > 1 else (cotangents[0], first)
            for node, gradient in zip(first.inputs, first.op.vjp(*results, *first.inputs), strict=True):
                if gradient is not None and node in active and node.spec.size:
                    terms[node].append(_fitted(gradient, node))
    return [_total(terms[node]) if node in terms else graph.full(node.shape, 0, node.dtype) for node in variables]


def _fitted(gradient: Node, like: Node) -> Node:
    """Undoes an op's broadcast and cast of its input."""
    if gradient.shape != like.shape:
        extra = len(gradient.shape) - len(like.shape)
        repeated = [axis for axis, dim in enumerate(gradient.shape) if axis < extra or like.shape[axis - extra] != dim]
        gradient = gradient.reduce("sum", *repeated).reshape(like.shape)
    return gradient.astype(like.dtype)


def _total(terms: list[Node]) -> Node:
    """The gradients of small slices go into one array, or a loop over n rows would fill n arrays of n rows."""
    whole: list[Node] = []
    parts: list[Node] = []
    windows: list[Window] = []
    for term in terms:
        if isinstance(term.op, Embed) and 2 * term.inputs[0].spec.size <= term.spec.size:
            windows.extend(term.op.windows)
            parts.extend(term.inputs)
        else:
            whole.append(term)
    if parts:
        whole.append(Embed(terms[0].shape, tuple(windows))(*parts))
    return sum(whole[1:], whole[0])
