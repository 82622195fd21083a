"""Forward-mode differentiation.

An op's reverse rule is linear in its cotangent, so differentiating the rule by that cotangent gives its transpose,
which is the forward rule. The two modes then share one formula, with its care for overflow and special values.
"""

from collections.abc import Mapping, Sequence

from gradwire_graph.autodiff import backward, or_zeros, pull_back, varies
from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Step
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec


class Unknown(Op):
    """The cotangent of a rule that is being transposed, from a zero. A linear rule's transpose does not read it."""

    name, public = "unknown", False
    number: int  # which keeps it apart from the others
    custom: bool  # whether the rule is a user's

    def infer(self, zero: Spec) -> Spec:
        return zero

    def body(self, zero: Node) -> Node:
        """Our own rules are linear in a finite cotangent, but may look to see that it is finite."""
        if self.custom:
            raise UnsupportedError(
                "a custom_vjp whose backward function is not linear in the cotangent has no forward-mode derivative"
            )
        return zero

    def vjp(self, g: Node, out: Node, zero: Node) -> Gradients:
        return [None]


def jvp(
    graph: Graph, function: Function, inputs: Sequence[Node], tangents: Gradients, known: Mapping[Node, int] = {}
) -> tuple[list[Node], list[Node | None]]:
    """Applies a function. Gives its outputs and their tangents, with None for zero.

    The caller may know some nodes' tangents beforehand. Each in `known` becomes a constant, or None if it is 0.
    """

    def note(nodes: Sequence[Node], found: Gradients) -> None:
        for node, tangent in zip(nodes, found, strict=False):
            if node in known:
                changes[node] = graph.full(node.shape, known[node], node.dtype) if known[node] else None
            elif varies(node):
                changes[node] = tangent

    origin, copies = graph.origin, dict(zip(function.inputs, inputs, strict=True))
    changes: dict[Node, Node | None] = {}
    note(function.inputs, tangents)
    for step in function.steps:
        op, graph.origin = step[0].op, step[0].origin
        arguments, given = tuple([copies[node] for node in step[0].inputs]), [*map(changes.get, step[0].inputs)]
        found: Gradients
        if not any(given) or not any(map(varies, step)):
            results, found = graph.add(op, arguments), [None] * len(step)
        elif hasattr(op, "jvp"):
            results, found = op.jvp(given, *arguments)
        else:
            results = graph.add(op, arguments)
            found = _transposed(op, given, results, arguments)
        copies.update(zip(step, results, strict=True))
        note(step, found)
    graph.origin = origin
    return [copies[node] for node in function.outputs], [changes.get(node) for node in function.outputs]


def _transposed(op: Op, tangents: Gradients, results: Step, inputs: Sequence[Node]) -> list[Node | None]:
    graph = results[0].graph
    start, custom = len(graph.steps), op.name == "custom_vjp"
    unknowns = [Unknown(len(graph.steps), custom)(or_zeros(None, node)) if varies(node) else None for node in results]
    wanted = [index for index, tangent in enumerate(tangents) if tangent]
    gradients = pull_back(op, tuple(unknowns), results, inputs, wanted)
    seeds = [(gradient, tangent) for gradient, tangent in zip(gradients, tangents, strict=True) if gradient]
    found = backward(graph.steps[start:], [each for each in unknowns if each], seeds, lambda node: node)
    changes = [each and found.get(each) for each in unknowns]
    return list(op.check_tangents(changes, results)) if hasattr(op, "check_tangents") else changes
