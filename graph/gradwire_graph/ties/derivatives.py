"""Chooses the derivatives of a program that must look for ties."""

from collections.abc import Callable, Collection, Sequence

from gradwire_graph import derived
from gradwire_graph.autodiff import varies
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.guards.flags import Flagged
from gradwire_graph.precision import widened
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_graph.ties.both_sides import Call, decided
from gradwire_graph.ties.kinks import SIGNS
from gradwire_graph.ties.sides import DERIVATIVES, Differentiated, inside, watched
from gradwire_graph.transforms import Jacobian, Jvp, Vjp


def watching_ties(function: Function, wrt: Sequence[int]) -> Function | None:
    """A program that sets its flag at a tie that bears on its derivatives, or on its gradients by `wrt`.

    None if there can be no such tie, since it has no kink under two derivatives, and no sign of a variable under one.
    """
    ops = every_op(function)
    derivatives = [op for op in ops if isinstance(op, DERIVATIVES)]
    # Most programs can be ruled out by the kinds of their ops.
    inner_ops = ops if wrt else [inner for op in derivatives for inner in every_op(op.function.function)]
    if not any(op.name in (*SIGNS, "absolute") or isinstance(op, DERIVATIVES) for op in inner_ops):
        return None
    if Differentiated(function, wrt, 1).takes_sign():
        function = watched(Differentiated(function, wrt, 1))
    function = _treated(function, wrt, 1 if wrt else 0, _watched)
    return function if any(isinstance(op, Flagged) for op in every_op(function)) else None


def deciding_ties(function: Function, wrt: Sequence[int]) -> tuple[Function, Sequence[int]]:
    """A program that takes sides at such ties, and the inputs by which its gradients are still to be taken."""
    if Differentiated(function, wrt, 1).takes_sign():
        function, wrt = derived.with_gradients(function, wrt), ()
    # In 16 bits, slopes that differ would often round to the same number.
    return _treated(widened(function), wrt, 1 if wrt else 0, decided), wrt


def _treated(function: Function, moving: Collection[int], order: int, treat: Callable[[Call], Step]) -> Function:
    """Applies `treat` to each derivative, innermost first. `order` derivatives are taken of the function itself."""

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        flags = [x in varying for x in next(steps)[0].inputs]
        if isinstance(op, DERIVATIVES):
            return treat(_call(op, inputs, flags, order, treat))
        if isinstance(op, CustomVjp):  # its backward function is a first derivative already
            op = op.with_functions(lambda each: _treated(each, _floats(each) if any(flags) else (), order - 1, treat))
        elif isinstance(op, HigherOrder):
            outer = op
            op = op.with_functions(lambda each: _treated(each, inside(outer, each, flags).moving, order, treat))
        return graph.add(op, inputs)

    if not any(isinstance(op, DERIVATIVES) for op in every_op(function)):
        return function
    steps, varying = iter(function.steps), Differentiated(function, moving if order > 0 else (), 0).varying()
    with Graph() as graph:
        return graph.finish_as_copy(function, add)


def _call(
    op: Vjp | Jvp | Jacobian, inputs: Step, flags: Sequence[bool], outer_order: int, treat: Callable[[Call], Step]
) -> Call:
    function = op.function.function
    order = outer_order + 1 if any(flags[: len(function.inputs)]) else 1
    moving = [index for index in _floats(function) if index < op.variables or flags[index]]
    # Its other outputs are still differentiated by the derivatives around it.
    outputs = len(function.outputs) if order > 2 else op.differentiated_outputs(len(inputs))
    return Call(op, inputs, Differentiated(_treated(function, moving, order, treat), moving, outputs), order)


def _watched(call: Call) -> Step:
    needs_watching = call.order > 1 or call.subject.takes_sign()
    return call.op_of(watched(call.subject) if needs_watching else call.subject.function).results(*call.inputs)


def _floats(function: Function) -> list[int]:
    return [index for index, x in enumerate(function.inputs) if varies(x)]
