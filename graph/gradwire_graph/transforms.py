"""The pass that replaces each transform with the steps that it stands for, innermost first."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwire_graph import autodiff
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import Checkpoint, CustomVjp
from gradwire_graph.control.scan import Scan
from gradwire_graph.failures import gives_nan
from gradwire_graph.graph import Function, Graph, Node, Op, Rewrite, Step, apply, as_step
from gradwire_graph.guards import Guards, flags, guarded
from gradwire_graph.jacobians import GuardedJacobian, Jacobian
from gradwire_graph.matrices import ready_to_differentiate
from gradwire_graph.ops import OPS
from gradwire_graph.precision import widened
from gradwire_graph.subgraph import HigherOrder, pruned
from gradwire_graph.transform_ops import Derivative, Jvp, Transform, Vjp, Vmap
from gradwire_proto.dtypes import BOOL

# Once this module is imported, OPS has every op.
__all__ = ["OPS", "Checkpoint", "Cond", "CustomVjp", "Jacobian", "Jvp", "Scan", "Transform", "Vjp", "Vmap"]

_Rewrites = Mapping[str, Sequence[Rewrite]]


class Expansion(NamedTuple):
    """How transforms are replaced by the steps that they stand for."""

    # They apply to derivatives too, as they are built, so they must keep derivatives as well as values.
    rewrites: _Rewrites | None = None
    memory: float = math.inf  # for the chunks of a Jacobian
    guards: Guards = Guards.OFF
    # Whether to add an output that says if any derivative is not finite. A function with no derivative gets none.
    flag: bool = False
    # Whether 16-bit values become float32. A lone gradient op needs them as they are, to round its result only once.
    widen: bool = True


_PLAIN = Expansion()


def expanded(function: Function, how: Expansion = _PLAIN) -> Function:
    """The same function with no transform in it, and with 16-bit values only at its ends."""
    expander = _Expander(how, function)
    return expander.with_flag(expander.expanded(widened(function) if how.widen else function))


def value_and_grad(function: Function, wrt: Sequence[int], how: Expansion = _PLAIN) -> Function:
    """As `expanded`, and with the gradients of the first output, a real scalar, by some inputs."""

    def differentiate(*inputs: Node) -> list[Node]:
        one = inputs[0].graph.constant(1, function.outputs[0].dtype)
        outputs, found = autodiff.vjp(one.graph, function, inputs, [one], wrt)
        return [*outputs, *[or_zeros(found[index], inputs[index]) for index in wrt]]

    expander = _Expander(how, function)
    function = expander.expanded(widened(function))
    function = ready_to_differentiate(function, wrt, outputs=1)
    if how.guards:
        function = guarded(function, wrt, [True], strict=how.guards == Guards.STRICT)
    elif how.flag:
        function = flags.watching_custom_rules(function)
    with Graph(how.rewrites) as graph:
        inputs, count = [graph.input(node.spec) for node in function.inputs], len(function.outputs)
        if not how.flag:
            return pruned(graph.finish(differentiate(*inputs)))
        results, probe = flags.with_cotangent_probe(differentiate, function, inputs)
        graph.origin = results[0].origin
        gradients = [flags.flagged(x, apply("isfinite", results[0]), probe) for x in results[count:]]
        return expander.with_flag(pruned(graph.finish([*results[:count], *gradients])))


class _Expander:
    def __init__(self, how: Expansion, whole: Function) -> None:
        self._how = how
        self._items_may_fail = gives_nan(whole)

    def expanded(self, function: Function, checkpointed: bool = False) -> Function:
        def add(op: Op, inputs: tuple[Node, ...]) -> Step:
            step = next(steps)
            if not isinstance(op, HigherOrder):
                return graph.add(op, inputs)
            inside = isinstance(op, Checkpoint) or (checkpointed and not isinstance(op, Scan))
            op = op.with_functions(lambda each: self.expanded(each, inside))
            if isinstance(op, Derivative):
                is_returned = not returned.isdisjoint(step[len(op.function.outputs) :])
                return self._derivative(op, inputs, [node in read for node in step], is_returned)
            if isinstance(op, Transform):
                return tuple(op.apply(*inputs))
            if isinstance(op, Scan) and (checkpointed or _has_checkpoint(op.function.function)):
                return op.with_functions(_without_outer_checkpoint).in_two_levels(*inputs)
            return graph.add(op, inputs)

        steps = iter(function.steps)
        returned = set(function.outputs)
        read = {*returned, *[node for step in function.steps for node in step[0].inputs]}
        with Graph(self._how.rewrites) as graph:
            inputs = [graph.input(node.spec) for node in function.inputs]
            return pruned(graph.finish(graph.replay(function, inputs, add)))

    def with_flag(self, function: Function) -> Function:
        """The flag of a first run need not be exact, unless items may fail, which must not set it."""
        if not self._how.flag:
            return function
        return flags.with_flag(function, exact=bool(self._how.guards) or self._items_may_fail)

    def _derivative(self, op: Derivative, inputs: Step, is_read: Sequence[bool], is_returned: bool) -> Step:
        """`is_read` says, for each result, whether anything reads it. `is_returned` is for the derivatives."""
        how, count, wrt = self._how, len(op.function.outputs), range(op.variables)
        values = op.function.outputs[: op.differentiated_outputs(len(inputs))]
        op = op.with_functions(lambda function: ready_to_differentiate(function, wrt, len(values)))
        # Where a value is not finite, its derivative needs no explaining. The exception is an array of values whose
        # derivatives are returned: its caller may never see which of them are NaN.
        excusable = tuple([self._items_may_fail or spec.size == 1 or not is_returned for spec in values])
        if how.guards:
            op = _with_guards(op, excusable, strict=how.guards == Guards.STRICT)
        elif how.flag and not isinstance(op, Jvp):
            op = op.with_functions(flags.watching_custom_rules)
        op = op.fitted_to(how.memory) if isinstance(op, Jacobian) else op
        if not how.flag:
            return tuple(op.apply(*inputs))

        def counts(index: int) -> Node:
            """A first run computes no value just to look at it, unless values that are NaN are to be expected."""
            value, is_worth_a_look = results[index], is_read[index] or how.guards or self._items_may_fail
            if excusable[index] and is_worth_a_look and autodiff.varies(value):
                return apply("isfinite", value)
            return value.graph.constant(True, BOOL)

        results, probe = flags.with_cotangent_probe(op.apply, op.function.function, inputs)
        masks = op.for_each_derivative([*map(counts, range(len(values)))])
        derivatives = [flags.flagged(x, mask, probe) for x, mask in zip(results[count:], masks, strict=False)]
        return *results[:count], *derivatives, *results[count + len(derivatives) :]


def _with_guards(op: Derivative, excusable: tuple[bool, ...], *, strict: bool) -> Derivative:
    """A zero in a given cotangent or tangent may be so only by chance, so it hides nothing."""
    if isinstance(op, Jacobian):
        return GuardedJacobian(**vars(op), excusable=excusable, strict=strict)
    return op.with_functions(lambda function: guarded(function, range(op.variables), excusable, strict=strict))


def _has_checkpoint(function: Function) -> bool:
    return any(isinstance(step[0].op, Checkpoint) for step in function.steps)


def _without_outer_checkpoint(body: Function) -> Function:
    """The backward pass of a loop computes each turn again anyway."""
    if len(body.steps) != 1 or not _has_checkpoint(body):
        return body
    graph = Graph()
    inputs = [graph.input(node.spec) for node in body.inputs]
    return graph.finish(graph.replay(body, inputs, lambda op, arguments: as_step(op.body(*arguments))))
