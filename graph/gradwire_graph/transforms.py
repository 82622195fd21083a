"""The transforms as ops, and the pass that replaces each with the steps that it stands for, innermost first."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from gradwire_graph import autodiff, curve_fits, forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.checks import check_dtype
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import Checkpoint, CustomVjp
from gradwire_graph.control.scan import Loop, Scan
from gradwire_graph.failures import gives_nan
from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Rewrite, Step, apply, as_step
from gradwire_graph.guards import Guards, flags, guarded, guarded_by_masks
from gradwire_graph.guards.blame import JacobianAxis, with_new_axes
from gradwire_graph.ops import OPS
from gradwire_graph.ops.shape_ops import Move, repeated
from gradwire_graph.ops.sources import indices
from gradwire_graph.precision import widened
from gradwire_graph.subgraph import HigherOrder, Subgraph, check_alike, check_count, every_op, pruned
from gradwire_graph.vmap import vmap
from gradwire_proto.dtypes import BOOL, INT64, REAL, DType, compute_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# Once this module is imported, OPS has every op.
__all__ = ["OPS", "Checkpoint", "Cond", "CustomVjp", "Jacobian", "Jvp", "Scan", "Vjp", "Vmap"]

_Rewrites = Mapping[str, Sequence[Rewrite]]


class Transform(HigherOrder):
    function: Subgraph

    # The results, from the inputs. The function must hold no transform.
    apply: ClassVar[Callable[..., Sequence[Node]]]


class _Derivative(Transform):
    """By the function's first inputs. Its first results are the function's outputs."""

    growth = 3
    variables: int

    def check_function(self, inputs: Sequence[Spec]) -> None:
        self.function.check_arguments(inputs[: len(self.function.inputs)])
        check_count("variables", self.variables, len(self.function.inputs))
        for index, spec in enumerate(inputs[: self.variables]):
            check_dtype(f"variable {index}", spec)

    def differentiated_outputs(self, arguments: int) -> int:
        """How many of the function's outputs it differentiates, if it has so many arguments."""
        return len(self.function.outputs)

    def for_each_derivative(self, masks: list[Node]) -> list[Node]:
        """From a mask over each differentiated output, a mask over the first axes of each derivative."""
        return masks


class Vjp(_Derivative):
    """After the function's inputs come the cotangents of its first outputs. It adds each variable's gradient."""

    name = "vjp"

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.check_function(inputs)
        outputs, cotangents = self.function.outputs, inputs[len(self.function.inputs) :]
        check_count("the number of cotangents", len(cotangents), len(outputs))
        check_alike("the cotangent of output {}", outputs[: len(cotangents)], cotangents)
        return *outputs, *inputs[: self.variables]

    def apply(self, *inputs: Node) -> Sequence[Node]:
        count, wrt = len(self.function.inputs), range(self.variables)
        outputs, found = autodiff.vjp(inputs[0].graph, self.function.function, inputs[:count], inputs[count:], wrt)
        return *outputs, *map(or_zeros, found, inputs[: self.variables])

    def differentiated_outputs(self, arguments: int) -> int:
        return arguments - len(self.function.inputs)

    def for_each_derivative(self, masks: list[Node]) -> list[Node]:
        return [flags.any_of(masks)] * self.variables if masks else []


class Jvp(_Derivative):
    """After the function's inputs come the variables' tangents. It adds each output's tangent."""

    name = "jvp"

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.check_function(inputs)
        tangents = inputs[len(self.function.inputs) :]
        if len(tangents) != self.variables:
            raise InvalidArgumentError(f"it has {len(tangents)} tangents; expected {self.variables}")
        check_alike("the tangent of variable {}", inputs[: self.variables], tangents)
        return self.function.outputs * 2

    def apply(self, *inputs: Node) -> Sequence[Node]:
        count = len(self.function.inputs)
        outputs, found = forward.jvp(inputs[0].graph, self.function.function, inputs[:count], inputs[count:])
        return *outputs, *map(or_zeros, found, outputs)


class Vmap(Transform):
    """The first inputs, and all the results, have one more axis in front than the function's."""

    name = "vmap"
    mapped: int

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        check_count("mapped", self.mapped, len(inputs))
        mapped, batch = inputs[: self.mapped], inputs[0].shape[:1]
        if not mapped or not batch or any(spec.shape[:1] != batch for spec in mapped):
            shapes = [spec.shape for spec in mapped[:8]]
            raise InvalidArgumentError(f"the mapped arguments have shapes {shapes}; expected one length in front")
        self.function.check_arguments([*[Spec(spec.shape[1:], spec.dtype) for spec in mapped], *inputs[self.mapped :]])
        return [Spec(batch + spec.shape, spec.dtype) for spec in self.function.outputs]

    def runs(self, *inputs: Spec) -> int:
        return inputs[0].shape[0]

    def apply(self, *inputs: Node) -> Sequence[Node]:
        size = inputs[0].shape[0]
        arguments = [*inputs[: self.mapped], *[repeated(node, size) for node in inputs[self.mapped :]]]
        return vmap(inputs[0].graph, self.function.function, arguments, size)


class Jacobian(_Derivative):
    """It adds a block for each of the first outputs and each variable, with the axes of the one and then of the other.

    Those are all real. It takes `chunk` rows or columns at a time, and 0 leaves that to the server.
    """

    name = "jacobian"
    differentiated: int = 1
    chunk: int = 0

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.function.check_arguments(inputs)
        self.check_function(inputs)
        check_count("differentiated", self.differentiated, len(self.function.outputs))
        check_count("chunk", self.chunk, 2**31)
        outputs, variables = self.function.outputs[: self.differentiated], inputs[: self.variables]
        for spec in *outputs, *variables:
            check_dtype("a variable or an output", spec, REAL)
        if len(outputs) * len(variables) > 2**16:
            raise InvalidArgumentError(f"it would have {len(outputs) * len(variables):,} blocks; the limit is 65,536")
        blocks = [Spec(y.shape + x.shape, _wider(y.dtype, x.dtype)) for y in outputs for x in variables]
        return *self.function.outputs, *blocks

    def runs(self, *inputs: Spec) -> int:
        return self.growth * min(self._sizes())

    def differentiated_outputs(self, arguments: int) -> int:
        return self.differentiated

    def for_each_derivative(self, masks: list[Node]) -> list[Node]:
        return [mask for mask in masks for _ in range(self.variables)]

    def fitted_to(self, memory: float) -> "Jacobian":
        """With a chunk that would take about so many bytes, if none of its values were fused away."""
        nodes = [node for step in self.function.function.steps if not isinstance(step[0].op, Move) for node in step]
        each = 1 + sum(node.spec.nbytes for node in nodes) + 8 * sum(self._sizes())
        return self if self.chunk else dataclasses.replace(self, chunk=int(max(1, min(memory / each, 2**31))))

    def apply(self, *inputs: Node) -> Sequence[Node]:
        graph, function = inputs[0].graph, self.function.function
        outputs = graph.replay(function, inputs)
        ys, xs, (rows, columns) = outputs[: self.differentiated], inputs[: self.variables], self._sizes()
        specs = self.check(*[node.spec for node in inputs])[len(outputs) :]
        if not rows or not columns:
            return *outputs, *[graph.full(spec.shape, 0, spec.dtype) for spec in specs]

        # A custom backward function need not be linear, and then only reverse mode is defined.
        if rows >= max(2, columns) and not any(isinstance(op, CustomVjp) for op in every_op(function)):
            stacks = self._columns(inputs)
            blocks = [_cut(stack, xs)[index].mT for stack in stacks for index in range(len(xs))]
        else:
            parts = [_cut(stack, ys) for stack in self._in_chunks(self._row, rows, inputs)]
            blocks = [each[index] for index in range(len(ys)) for each in parts]
        return *outputs, *[x.reshape(spec.shape).astype(spec.dtype) for x, spec in zip(blocks, specs, strict=True)]

    def _sizes(self) -> tuple[int, int]:
        """The rows and columns of the whole Jacobian."""
        outputs, variables = self.function.outputs[: self.differentiated], self.function.inputs[: self.variables]
        return sum(spec.size for spec in outputs), sum(spec.size for spec in variables)

    def _columns(self, inputs: Step) -> list[Node]:
        function, (rows, columns) = self.function.function, self._sizes()
        if not 0 < self.chunk < columns and curve_fits.is_curve_fit(function, self.variables, rows, columns):
            return curve_fits.stacked_columns(function, self.variables, self.differentiated, inputs)
        return self._in_chunks(self._column, columns, inputs)

    def _column(self, number: Node, *inputs: Node) -> list[Node]:
        tangents = _unit_vector(number, self.function.inputs[: self.variables])
        outputs, found = forward.jvp(number.graph, *self._seeded(inputs, tangents, ()), tangents)
        return [*map(or_zeros, found, outputs[: self.differentiated])]

    def _row(self, number: Node, *inputs: Node) -> list[Node]:
        cotangents = _unit_vector(number, self.function.outputs[: self.differentiated])
        _, found = autodiff.vjp(number.graph, *self._seeded(inputs, (), cotangents), cotangents, range(self.variables))
        return [*map(or_zeros, found, inputs[: self.variables])]

    def _seeded(self, inputs: Step, tangents: Gradients, cotangents: Gradients) -> tuple[Function, Step]:
        """The function to differentiate along one unit vector, and its inputs."""
        return self.function.function, inputs

    def _in_chunks(self, build: Callable[..., list[Node]], count: int, inputs: Sequence[Node]) -> list[Node]:
        """Stacks what `build` gives for each number up to the count, flattened."""
        graph, chunks = inputs[0].graph, -(-count // (self.chunk or count))
        if count == 1:  # as a plain gradient, which the compiler's rewrites know best
            return [node.reshape((1, node.spec.size)) for node in build(graph.constant(0, INT64), *inputs)]
        size = -(-count // chunks)
        (numbers,) = indices(graph, (chunks * size,))
        inner = graph.child()
        results = build(inner.input(Spec((), numbers.dtype)), *[inner.input(node.spec) for node in inputs])
        one = pruned(inner.finish([node.reshape((node.spec.size,)) for node in results]))
        if chunks == 1:
            return vmap(graph, one, [numbers, *[repeated(node, size) for node in inputs]], size)
        loop = Loop(graph, chunks)
        arguments = [loop.row_of(numbers.reshape((chunks, size))), *[repeated(loop.share(x), size) for x in inputs]]
        stacks = loop.finish([], vmap(loop.graph, one, arguments, size))
        return [stack.reshape((chunks * size, stack.shape[2])).part(0, 0, count) for stack in stacks]


class _GuardedJacobian(Jacobian):
    """The zeros of a unit vector are zeros by construction too."""

    excusable: tuple[bool, ...] = ()
    strict: bool = False

    def _columns(self, inputs: Step) -> list[Node]:
        """A curve fit gets no columns of its own, since those would have no guards."""
        return self._in_chunks(self._column, self._sizes()[1], inputs)

    def _seeded(self, inputs: Step, tangents: Gradients, cotangents: Gradients) -> tuple[Function, Step]:
        wrt = range(self.variables)
        function = guarded_by_masks(self.function.function, wrt, self.excusable, strict=self.strict)
        seeds = [*(tangents or [None] * self.variables), *(cotangents or [None] * self.differentiated)]
        masks = [
            ~seed.equals(0) if seed else inputs[0].graph.full(node.shape, True, BOOL)
            for seed, node in zip(seeds, function.inputs[len(inputs) :], strict=True)
        ]
        return function, (*inputs, *masks)

    def _in_chunks(self, build: Callable[..., list[Node]], count: int, inputs: Sequence[Node]) -> list[Node]:
        """An element that is blamed is named in the order of the Jacobian's axes, whichever way that is computed."""
        in_chunks = super()._in_chunks
        if not self.strict:
            return in_chunks(build, count, inputs)
        are_columns = build == self._column
        specs = self.function.inputs[: self.variables] if are_columns else self.function.outputs[: self.differentiated]
        axis = JacobianAxis(are_columns, () if 0 < self.chunk < count else tuple([spec.shape for spec in specs]))
        one = functools.partial(with_new_axes, None, build)
        return with_new_axes(axis, lambda *nodes: in_chunks(one, count, nodes), *inputs)


class Expansion(NamedTuple):
    """How transforms are replaced by the steps that they stand for."""

    # They apply to derivatives too, as they are built, so they must keep derivatives as well as values.
    rewrites: _Rewrites | None = None
    memory: float = math.inf  # for the chunks of a Jacobian
    guards: Guards = Guards.OFF
    # Whether to add an output that says if any derivative is not finite. A function with no derivative gets none.
    flag: bool = False


_PLAIN = Expansion()


def expanded(function: Function, how: Expansion = _PLAIN) -> Function:
    """The same function with no transform in it, and with 16-bit values only at its ends."""
    expander = _Expander(how, function)
    return expander.with_flag(expander.expanded(widened(function)))


def value_and_grad(function: Function, wrt: Sequence[int], how: Expansion = _PLAIN) -> Function:
    """As `expanded`, and with the gradients of the first output, a real scalar, by some inputs."""

    def differentiate(*inputs: Node) -> list[Node]:
        one = inputs[0].graph.constant(1, function.outputs[0].dtype)
        outputs, found = autodiff.vjp(one.graph, function, inputs, [one], wrt)
        return [*outputs, *[or_zeros(found[index], inputs[index]) for index in wrt]]

    expander = _Expander(how, function)
    function = expander.expanded(widened(function))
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
            if isinstance(op, _Derivative):
                return self._derivative(op, inputs, [node in read for node in step])
            if isinstance(op, Transform):
                return tuple(op.apply(*inputs))
            if isinstance(op, Scan) and (checkpointed or _has_checkpoint(op.function.function)):
                return op.with_functions(_without_outer_checkpoint).in_two_levels(*inputs)
            return graph.add(op, inputs)

        steps = iter(function.steps)
        read = {*function.outputs, *[node for step in function.steps for node in step[0].inputs]}
        with Graph(self._how.rewrites) as graph:
            inputs = [graph.input(node.spec) for node in function.inputs]
            return pruned(graph.finish(graph.replay(function, inputs, add)))

    def with_flag(self, function: Function) -> Function:
        """The flag of a first run need not be exact, unless items may fail, which must not set it."""
        if not self._how.flag:
            return function
        return flags.with_flag(function, exact=bool(self._how.guards) or self._items_may_fail)

    def _derivative(self, op: _Derivative, inputs: Step, is_read: Sequence[bool]) -> Step:
        """`is_read` says, for each result, whether the program reads it."""
        how, count = self._how, len(op.function.outputs)
        values = op.function.outputs[: op.differentiated_outputs(len(inputs))]
        # The derivative of a loss that is not finite needs no explaining, nor does that of an item that has failed.
        excusable = tuple([self._items_may_fail or spec.size == 1 for spec in values])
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


def _with_guards(op: _Derivative, excusable: tuple[bool, ...], *, strict: bool) -> _Derivative:
    """A zero in a given cotangent or tangent may be so only by chance, so it hides nothing."""
    if isinstance(op, Jacobian):
        return _GuardedJacobian(**vars(op), excusable=excusable, strict=strict)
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


def _unit_vector(number: Node, specs: Sequence[Spec]) -> list[Node | None]:
    """Arrays that are zero, but for a one at this position among all their elements."""
    starts = itertools.accumulate([spec.size for spec in specs], initial=0)
    return [
        indices(number.graph, (spec.size,))[0]
        .astype(number.dtype)
        .equals(number - start if start else number)
        .astype(spec.dtype)
        .reshape(spec.shape)
        for spec, start in zip(specs, starts, strict=False)
    ]


def _cut(stack: Node, parts: Sequence[Node]) -> list[Node]:
    """Into as many rows as each part has elements."""
    ends = itertools.accumulate([node.spec.size for node in parts], initial=0)
    return [stack.part(0, start, stop) for start, stop in itertools.pairwise(ends)]


def _wider(a: DType, b: DType) -> DType:
    return a if a == b else compute_dtype(a, b)
