"""A Jacobian as an op: by rows or by columns, in chunks if need be, and with or without guards."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from gradwire_graph import autodiff, forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.checks import check_dtype
from gradwire_graph.control.custom import CustomVjp
from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import Function, Gradients, Node, Step
from gradwire_graph.guards import guarded_by_masks
from gradwire_graph.guards.blame import JacobianAxis, with_new_axes
from gradwire_graph.ops.shape_ops import Concatenate, Move, repeated
from gradwire_graph.ops.sources import indices
from gradwire_graph.subgraph import check_count, every_op, pruned
from gradwire_graph.transform_ops import Derivative
from gradwire_graph.vmap import vmap
from gradwire_graph.zero_tangents import Group, groups_of_columns
from gradwire_proto.dtypes import BOOL, INT64, REAL, DType, compute_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# From the number of a row or a column, and the inputs, its parts.
_Build = Callable[..., list[Node]]


class Jacobian(Derivative):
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
        rows, columns = self._sizes()
        specs = self.check(*[node.spec for node in inputs])[len(outputs) :]
        if not rows or not columns:
            return *outputs, *[graph.full(spec.shape, 0, spec.dtype) for spec in specs]

        # A custom backward function need not be linear, and then only reverse mode is defined.
        if rows >= max(2, columns) and not any(isinstance(op, CustomVjp) for op in every_op(function)):
            blocks = self._by_columns(inputs)
        else:
            stacks = self._in_chunks(self._row, rows, inputs, are_columns=False)
            blocks = [stack.part(0, *each) for each in _ranges(outputs[: self.differentiated]) for stack in stacks]
        return *outputs, *[x.reshape(spec.shape).astype(spec.dtype) for x, spec in zip(blocks, specs, strict=True)]

    def _sizes(self) -> tuple[int, int]:
        """The rows and columns of the whole Jacobian."""
        outputs, variables = self.function.outputs[: self.differentiated], self.function.inputs[: self.variables]
        return sum(spec.size for spec in outputs), sum(spec.size for spec in variables)

    def _by_columns(self, inputs: Step) -> list[Node]:
        """A matrix for each output and each variable."""
        groups = self._groups()
        stacks = [
            self._in_chunks(functools.partial(self._column, group), len(group.columns), inputs, are_columns=True)
            for group in groups
        ]
        variables = _ranges(inputs[: self.variables])
        return [_block(groups, each, *columns) for each in zip(*stacks, strict=True) for columns in variables]

    def _groups(self) -> list[Group]:
        rows, columns = self._sizes()
        if 0 < self.chunk < columns:
            return [Group(range(columns))]
        return groups_of_columns(self.function.function, self.variables, rows)

    def _column(self, group: Group, number: Node, *inputs: Node) -> list[Node]:
        """The number counts from the group's first column."""
        tangents = _unit_vector(number, self.function.inputs[: self.variables], group.columns.start)
        outputs, found = forward.jvp(number.graph, *self._seeded(inputs, tangents, ()), tangents, group.known)
        return [*map(or_zeros, found, outputs[: self.differentiated])]

    def _row(self, number: Node, *inputs: Node) -> list[Node]:
        cotangents = _unit_vector(number, self.function.outputs[: self.differentiated])
        _, found = autodiff.vjp(number.graph, *self._seeded(inputs, (), cotangents), cotangents, range(self.variables))
        return [*map(or_zeros, found, inputs[: self.variables])]

    def _seeded(self, inputs: Step, tangents: Gradients, cotangents: Gradients) -> tuple[Function, Step]:
        """The function to differentiate along one unit vector, and its inputs."""
        return self.function.function, inputs

    def _in_chunks(self, build: _Build, count: int, inputs: Sequence[Node], *, are_columns: bool) -> list[Node]:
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


class GuardedJacobian(Jacobian):
    """The zeros of a unit vector are zeros by construction too."""

    excusable: tuple[bool, ...] = ()
    strict: bool = False

    def _groups(self) -> list[Group]:
        """Its masks find the zeros as it runs."""
        return [Group(range(self._sizes()[1]))]

    def _seeded(self, inputs: Step, tangents: Gradients, cotangents: Gradients) -> tuple[Function, Step]:
        wrt = range(self.variables)
        function = guarded_by_masks(self.function.function, wrt, self.excusable, strict=self.strict)
        seeds = [*(tangents or [None] * self.variables), *(cotangents or [None] * self.differentiated)]
        masks = [
            ~seed.equals(0) if seed else inputs[0].graph.full(node.shape, True, BOOL)
            for seed, node in zip(seeds, function.inputs[len(inputs) :], strict=True)
        ]
        return function, (*inputs, *masks)

    def _in_chunks(self, build: _Build, count: int, inputs: Sequence[Node], *, are_columns: bool) -> list[Node]:
        """An element that is blamed is named in the order of the Jacobian's axes, whichever way that is computed."""
        in_chunks = functools.partial(super()._in_chunks, are_columns=are_columns)
        if not self.strict:
            return in_chunks(build, count, inputs)
        specs = self.function.inputs[: self.variables] if are_columns else self.function.outputs[: self.differentiated]
        axis = JacobianAxis(are_columns, () if 0 < self.chunk < count else tuple([spec.shape for spec in specs]))
        one = functools.partial(with_new_axes, None, build)
        return with_new_axes(axis, lambda *nodes: in_chunks(one, count, nodes), *inputs)


def _unit_vector(number: Node, specs: Sequence[Spec], offset: int = 0) -> list[Node | None]:
    """Arrays that are zero, but for a one at position `offset + number` among all their elements."""
    starts = itertools.accumulate([spec.size for spec in specs], initial=-offset)
    return [
        indices(number.graph, (spec.size,))[0]
        .astype(number.dtype)
        .equals(number - start if start else number)
        .astype(spec.dtype)
        .reshape(spec.shape)
        for spec, start in zip(specs, starts, strict=False)
    ]


def _block(groups: Sequence[Group], stacks: Sequence[Node], start: int, stop: int) -> Node:
    """A range of columns, side by side. Each stack has the columns of one group as its rows."""
    parts = []
    for (columns, _), stack in zip(groups, stacks, strict=True):
        first, last = max(start, columns.start), min(stop, columns.stop)
        if first < last:
            parts.append(stack.part(0, first - columns.start, last - columns.start).mT)
    if not parts:
        return stacks[0].part(0, 0, 0).mT
    return parts[0] if len(parts) == 1 else Concatenate(1)(*parts)


def _ranges(parts: Sequence[Node]) -> list[tuple[int, int]]:
    """Where each part starts and stops among the elements of them all."""
    return list(itertools.pairwise(itertools.accumulate([node.spec.size for node in parts], initial=0)))


def _wider(a: DType, b: DType) -> DType:
    return a if a == b else compute_dtype(a, b)
