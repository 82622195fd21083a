"""Makes the checks of a lowered function independent of its values.

For an inverse that nothing reads, the factorisation stays, since its codes are checked, and the solves go.
"""

from gradwire_graph.failures.kept import Keep
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.ops.factorisations import Checked
from gradwire_proto.dtypes import BOOL


class KeptCheck(Checked):
    """A check that is made though nothing reads its result. So is a copy of it, as after the loop that it was in."""

    is_kept = True


def with_checks_apart(function: Function) -> Function:
    """Without its `Keep` steps. Of the checks that share their codes, the first names the step."""
    if not any(step[0].op.is_kept for step in function.steps):
        return function
    seen: set[Node] = set()

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, Keep):
            return (graph.constant(True, BOOL),)
        if not isinstance(op, Checked):
            return graph.add(op, inputs)
        x, codes = inputs
        if codes not in seen:
            seen.add(codes)
            KeptCheck(op.fault, op.dims)(codes, codes)
        return (x,)

    with Graph() as graph:
        return graph.finish_as_copy(function, add)
