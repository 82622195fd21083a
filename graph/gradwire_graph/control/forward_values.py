"""Chooses where each `CustomVjp` takes its value from: its `forward` if it is differentiated, or else its function.

That is decided for a whole program before any derivative is built, since a loop's rules run its body several times,
and not all of those runs are differentiated.
"""

import dataclasses
from collections.abc import Collection

from gradwire_graph.autodiff import varies
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.control.scan import Scan
from gradwire_graph.graph import Function, Graph, Op, Step
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.subgraph import HigherOrder, Subgraph, every_op


def with_forward_values(function: Function, wrt: Collection[int] = ()) -> Function:
    """For a function that will be differentiated by these inputs. Afterwards no op has a `forward`."""
    has_choices = any(isinstance(op, CustomVjp) and op.forward for op in every_op(function))
    return _chosen(function, wrt)[0] if has_choices else function


def _chosen(function: Function, wrt: Collection[int]) -> tuple[Function, set[int]]:
    """Also the outputs that vary with those inputs."""

    def add(op: Op, inputs: Step) -> Step:
        given = {index for index, node in enumerate(inputs) if node in varying}
        if isinstance(op, HigherOrder):
            op, reached = _chosen_inside(op, given)
        else:
            reached = None if given and not isinstance(op, StopGradient) else set()
        step = graph.add(op, inputs)
        varying.update(x for index, x in enumerate(step) if varies(x) and (reached is None or index in reached))
        return step

    with Graph() as graph:
        inputs = [graph.input(node.spec) for node in function.inputs]
        varying = {inputs[index] for index in wrt if index < len(inputs)}
        outputs = graph.replay(function, inputs, add)
        return graph.finish(outputs), {index for index, node in enumerate(outputs) if node in varying}


def _chosen_inside(op: HigherOrder, given: set[int]) -> tuple[Op, set[int] | None]:
    """From the inputs that vary, the new op and its results that vary. None stands for all of them."""
    if isinstance(op, CustomVjp):
        return op.settled(is_differentiated=bool(given)).with_functions(with_forward_values), None if given else set()
    if variables := getattr(op, "variables", 0):  # a derivative of its own
        inner = given | set(range(variables))
        return op.with_functions(lambda function: _chosen(function, inner)[0]), None if given else set()
    if isinstance(op, Cond):
        given = {index - 1 for index in given}
    while True:
        found = {name: _chosen(each.function, given) for name, each in op.subgraphs().items()}
        reached = {index for _, outputs in found.values() for index in outputs}
        carries = set(range(op.carries)) if isinstance(op, Scan) else set()
        if reached & carries <= given:  # or else one more carry varies on the next turn
            changed = {name: Subgraph(function) for name, (function, _) in found.items()}
            return dataclasses.replace(op, **changed), reached | (given & carries)
        given = given | (reached & carries)
