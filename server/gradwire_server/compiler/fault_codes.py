"""Turns the checks of a lowered function into an output, so that one item's fault does not fail a whole stack."""

from gradwire_graph.graph import Function, Graph, Node, Op, Step, where
from gradwire_graph.ops.factorisations import Checked


def with_codes_as_output(function: Function) -> Function:
    """If it has any checks, it also gives the code of the first that each item fails. They must have one shape."""
    if not any(isinstance(step[0].op, Checked) for step in function.steps):
        return function
    found: dict[Node, None] = {}

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if not isinstance(op, Checked):
            return graph.add(op, inputs)
        x, codes = inputs
        found[codes] = None
        return (x,)

    with Graph() as graph:
        outputs = graph.replay(function, [graph.input(node.spec) for node in function.inputs], add)
        first, *later = found
        for codes in later:
            first = where(first.equals(0), codes, first)
        return graph.finish([*outputs, first])
