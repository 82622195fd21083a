"""Takes one derivative of a program on both sides of its ties, and puts the two together."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_graph.autodiff import varies
from gradwire_graph.graph import Function, Graph, Node, Op, Step, apply, where
from gradwire_graph.guards.flags import Flagged, flagged
from gradwire_graph.subgraph import HigherOrder, Subgraph, every_op, subgraph_of
from gradwire_graph.ties.branches import forked, joined
from gradwire_graph.ties.cones import Across
from gradwire_graph.ties.path import Along, Sides
from gradwire_graph.ties.pinned import pinned
from gradwire_graph.ties.sides import Differentiated, on_one_side
from gradwire_graph.ties.squares import without_squared_roots
from gradwire_graph.transforms import Jacobian, Jvp, Transform, Vjp
from gradwire_proto.dtypes import BOOL
from gradwire_proto.spec import Spec

# A sum of squares leaves zero only in the second order, so even a first derivative looks at two slopes.
_MIN_ORDERS = 2


class Call(NamedTuple):
    """A step that takes a derivative."""

    op: Vjp | Jvp | Jacobian
    inputs: Step
    subject: Differentiated
    order: int  # 1, and one more for each derivative that is taken of its results

    def op_of(self, function: Function) -> Op:
        return dataclasses.replace(self.op, function=Subgraph(function))


class Unflagged(Transform):
    """Calls a function whose derivatives set no flag. They are only candidates, and the chosen one is looked at."""

    name, public = "unflagged", False
    function: Subgraph

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        return self.function.outputs

    def apply(self, *inputs: Node) -> Sequence[Node]:
        return inputs[0].graph.replay(_without_flags(self.function.function), inputs)


def decided(call: Call) -> Step:
    """The results of the call. Only a sign changes their values, so those do not depend on who differentiates them."""
    subject, count = call.subject, len(call.op.function.outputs)
    if call.order > 1:
        subject = subject._replace(function=without_squared_roots(subject.function))
        call = call._replace(subject=subject)
    as_written = call.op_of(subject.function)
    results = list(as_written.results(*call.inputs))
    takes_sign, is_higher = subject.takes_sign(), call.order > 1 and bool(subject.kinks())
    if not takes_sign and not is_higher:
        return tuple(results)

    results[count:] = _unflagged(as_written, call.inputs)[count:]
    if takes_sign:
        sides = [_on_side(call, side, call.inputs, pairs_only=True)[count:] for side in (1, -1)]
        results[count:] = map(_kept_between, results[count:], *sides)
    if is_higher:
        first = count if call.order == 2 else 0  # the function's own outputs have one order fewer
        for index, mean in enumerate(_mean_of_sides(call)):
            if index >= first and varies(mean):
                usual = results[index]
                results[index] = pinned(usual if index < count else where(apply("isnan", usual), mean, usual), mean)
    return _with_flags(call, results)


def _mean_of_sides(call: Call) -> list[Node]:
    if not call.subject.may_jump():
        pairs = zip(*[_on_side(call, side, call.inputs) for side in (1, -1)], strict=True)
        return [_mean(a, b) if varies(a) else a for a, b in pairs]
    # A side may choose a branch that is singular at the point. The last inputs are tangents or cotangents.
    moving = {*call.subject.moving, *range(len(call.op.function.inputs), len(call.inputs))}
    copies = [forked(x) if index in moving and varies(x) else [x] * 3 for index, x in enumerate(call.inputs)]
    plus, minus, plain = zip(*copies, strict=True)
    versions = _on_side(call, 1, plus), _on_side(call, -1, minus), _unflagged(call.op_of(call.subject.function), plain)
    return [joined(each) if varies(each[0]) else each[0] for each in zip(*versions, strict=True)]


def _on_side(call: Call, side: int, inputs: Step, *, pairs_only: bool = False) -> Step:
    rounds_cones = call.order == 2 and not pairs_only and _is_backward(call.op)
    sides = Sides(max(call.order, _MIN_ORDERS), pairs_only, rounds_cones)
    op = call.op_of(function := on_one_side(call.subject, sides, side))
    if any(isinstance(each, Across) for each in every_op(function)):
        op = Along(subgraph_of(op.results, inputs), tuple(call.subject.moving), 1, side)
    return _unflagged(op, inputs)


def _is_backward(op: Vjp | Jvp | Jacobian) -> bool:
    if isinstance(op, Jacobian):
        return sum(spec.size for spec in op.function.outputs[: op.differentiated]) == 1
    return isinstance(op, Vjp)


def _kept_between(usual: Node, a: Node, b: Node) -> Node:
    """A first derivative by the usual conventions, unless that lies outside those of the two sides."""
    if usual.is_complex:
        return apply("complex", _kept_between(usual.real, a.real, b.real), _kept_between(usual.imag, a.imag, b.imag))
    if not varies(usual):
        return usual
    is_outside = (usual < apply("minimum", a, b)) | (usual > apply("maximum", a, b))
    return where(is_outside | apply("isnan", usual), _mean(a, b), usual)


def _mean(a: Node, b: Node) -> Node:
    return a * 0.5 + b * 0.5


def _with_flags(call: Call, results: Sequence[Node]) -> Step:
    """The derivative of a value that is not finite needs no explaining, so it sets none."""
    op, count = call.op, len(call.op.function.outputs)
    values = results[: op.differentiated_outputs(len(call.inputs))]
    masks = [apply("isfinite", x) if varies(x) else x.graph.constant(True, BOOL) for x in values]
    return *results[:count], *map(flagged, results[count:], op.for_each_derivative(masks))


def _unflagged(op: Op, inputs: Step) -> Step:
    return Unflagged(subgraph_of(op.results, inputs)).results(*inputs)


def _without_flags(function: Function) -> Function:
    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, Flagged):
            return inputs[:1]
        return graph.add(op.with_functions(_without_flags) if isinstance(op, HigherOrder) else op, inputs)

    with Graph() as graph:
        return graph.finish_as_copy(function, add)
