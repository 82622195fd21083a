"""Finds the kinks that a derivative passes through, and rewrites a function to watch them, or to take their sides."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.autodiff import varies
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.graph import Function, Graph, Node, Op, Step, apply, where
from gradwire_graph.guards.flags import Flagged
from gradwire_graph.ops.elementwise import StopGradient
from gradwire_graph.subgraph import HigherOrder, Subgraph, subgraph_of
from gradwire_graph.ties.kinks import SIGNS, TESTS_OF_SIGN, Kink, finds_extreme, kink_of
from gradwire_graph.ties.path import Along, Sides, Slope, Steered
from gradwire_graph.ties.pinned import pinned
from gradwire_graph.transforms import Jacobian, Jvp, Vjp
from gradwire_proto.dtypes import BOOL

DERIVATIVES = Vjp, Jvp, Jacobian
# The kinks in their subgraphs are not their caller's. A derivative sees to its own.
_OPAQUE = (*DERIVATIVES, CustomVjp)


class Differentiated(NamedTuple):
    function: Function
    moving: Collection[int]  # the inputs that some derivative is taken by, or that depend on such
    outputs: int  # how many of the first outputs are differentiated

    def varying(self) -> set[Node]:
        nodes = {self.function.inputs[index] for index in self.moving}
        for step in self.function.steps:
            if not step[0].op.stops_derivatives and not nodes.isdisjoint(step[0].inputs):
                nodes.update(filter(varies, step))
        return nodes

    def affected_steps(self) -> Iterator[tuple[Step, list[bool]]]:
        """Those between the moving inputs and the differentiated outputs, and which inputs of each vary."""
        varying, needed = self.varying(), set(self.function.outputs[: self.outputs])
        for step in reversed(self.function.steps):
            if not needed.isdisjoint(step) and not isinstance(step[0].op, StopGradient):
                needed.update(step[0].inputs)
                if not varying.isdisjoint(step[0].inputs):
                    yield step, [x in varying for x in step[0].inputs]

    def kinks(self) -> list[Kink]:
        return [kink for out, _ in self._plain_steps() if (kink := kink_of(out))]

    def may_jump(self) -> bool:
        return any(kink.jumps for kink in self.kinks())

    def takes_sign(self) -> bool:
        """Whether it takes the sign of something that varies."""
        steps = list(self._plain_steps())
        sized = {out.inputs[0] for out, _ in steps if out.op.name == "absolute"}
        tested = {x for out, _ in steps if out.op.name in TESTS_OF_SIGN for x in out.inputs}
        return bool(sized & tested) or any(out.op.name in SIGNS and moving[-1] for out, moving in steps)

    def _plain_steps(self) -> Iterator[tuple[Node, list[bool]]]:
        """The affected steps, with those inside its loops and branches in place of them."""
        for (out, *_), moving in self.affected_steps():
            if isinstance(out.op, HigherOrder) and not isinstance(out.op, _OPAQUE):
                for each in out.op.subgraphs().values():
                    yield from inside(out.op, each.function, moving)._plain_steps()
            else:
                yield out, moving


def inside(op: Op, body: Function, moving: Sequence[bool]) -> Differentiated:
    """The body of a loop, a branch or a vmap, from which of the op's inputs vary. Any carry may come to vary."""
    carries, flags = getattr(op, "carries", 0) if any(moving) else 0, moving[len(moving) - len(body.inputs) :]
    inputs = [index for index, x in enumerate(body.inputs) if varies(x) and (flags[index] or index < carries)]
    return Differentiated(body, inputs, len(body.outputs))


def watched(subject: Differentiated) -> Function:
    """The function, which sets the program's flag when it is at a tie."""

    def watch(out: Node, moving: Sequence[bool], inputs: Step) -> Step:
        if (kink := kink_of(out)) and not finds_extreme(out):
            # The flag rides on an input, since a derivative may read that and not the result.
            arguments, carrier = list(inputs), moving.index(True)
            alarm = where(kink.ties(out.op, *inputs), math.nan, inputs[0].graph.constant(0, inputs[0].real.dtype))
            arguments[carrier] = Flagged()(inputs[carrier], alarm, alarm.graph.constant(True, BOOL))
            inputs = tuple(arguments)
        return out.op.results(*inputs)

    return _rewritten(subject, watch)


def on_one_side(subject: Differentiated, sides: Sides, side: int) -> Function:
    """The function as it is just beside its inputs, along the path if `side` is 1 and against it if that is −1."""

    def take_side(out: Node, moving: Sequence[bool], inputs: Step) -> Step:
        op = out.op
        if kink := kink_of(out):
            return (kink.sided(sides, op, *inputs),)
        if isinstance(op, CustomVjp):  # its backward function need not have a forward mode
            pairs = zip(op.results(*inputs), op.body(*inputs), strict=True)
            return tuple([Steered(sides.orders)(x, Slope(1)(plain)) if varies(x) else x for x, plain in pairs])
        return op.results(*inputs)

    along = Along(Subgraph(_rewritten(subject, take_side)), tuple(subject.moving), sides.orders, side)
    build = functools.partial(_unless_it_jumps, along, subject) if subject.may_jump() else along.results
    return subgraph_of(build, subject.function.inputs).function


def _unless_it_jumps(along: Along, subject: Differentiated, *inputs: Node) -> list[Node]:
    """An output that is not continuous on this side says nothing of the point itself, so it stays as it is written."""
    graph, outputs = inputs[0].graph, list(along.results(*inputs))
    values = graph.replay(subject.function, inputs)
    jumps = {at: _differ(outputs[at], values[at]) for at in range(subject.outputs) if varies(values[at])}
    if not jumps:
        return outputs
    any_jump = functools.reduce(operator.or_, [x.reduce("max", *range(len(x.shape))) for x in jumps.values()])
    # If nothing jumps, this keeps out the NaN that the function as written has at its ties.
    gated = [where(any_jump, x, StopGradient()(x)) if at in subject.moving else x for at, x in enumerate(inputs)]
    as_written = graph.replay(subject.function, gated)
    for at, jumped in jumps.items():
        side = outputs[at]
        # A side that is NaN has left the function's domain, or has met a 0/0 that the function steps around. Only
        # the second makes its derivative NaN too, and the user must hear of that. Anything finite cancels here.
        singular = where(apply("isnan", side), side + -side, 0)
        outputs[at] = pinned(values[at], where(jumped, as_written[at] + singular, side))
    return outputs


def _differ(a: Node, b: Node) -> Node:
    """By more than two spellings of one value would, or in being NaN."""
    size = apply("maximum", apply("minimum", abs(a), abs(b)), 1)
    is_far = abs(a - b) > size * math.sqrt(np.finfo(a.dtype).eps)
    return is_far | ~apply("isnan", a).equals(apply("isnan", b))


def _rewritten(subject: Differentiated, change: Callable[[Node, Sequence[bool], Step], Step]) -> Function:
    """`change` gets each affected step's first result, which of its inputs vary, and the copies of those inputs."""

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        step = next(steps)
        if (moving := affected.get(step)) is None:
            return graph.add(op, inputs)
        if isinstance(op, HigherOrder) and not isinstance(op, _OPAQUE):
            return op.with_functions(lambda body: _rewritten(inside(op, body, moving), change)).results(*inputs)
        return change(step[0], moving, inputs)

    function = subject.function
    steps, affected = iter(function.steps), dict(subject.affected_steps())
    with Graph() as graph:
        return graph.finish_as_copy(function, add)
