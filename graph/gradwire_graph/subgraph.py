"""Functions as the attributes of ops, as a loop has a body."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, NamedTuple, Self

from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# Protocol buffers refuse messages that are nested much deeper than this would make them.
MAX_DEPTH = 20


class Subgraph:
    """Two are equal if they have the same steps, so that the ops that hold them merge as other ops do."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.inputs = tuple([node.spec for node in function.inputs])
        self.outputs = tuple([node.spec for node in function.outputs])
        nodes = [node for step in (function.inputs, *function.steps) for node in step]
        number_of = {node: number for number, node in enumerate(nodes)}.__getitem__
        steps = tuple([(step[0].op, *map(number_of, step[0].inputs)) for step in function.steps])
        self._key = self.inputs, steps, tuple(map(number_of, function.outputs))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subgraph) and self._hash == other._hash and self._key == other._key

    @functools.cached_property
    def has_kept_steps(self) -> bool:
        return any(step[0].op.is_kept for step in self.function.steps)

    def check_arguments(self, specs: Sequence[Spec]) -> None:
        if len(specs) != len(self.inputs):
            raise InvalidArgumentError(f"its function has {len(self.inputs)} inputs, but would get {len(specs)}")
        check_alike("input {} of its function", self.inputs, specs)


class Pruned(NamedTuple):
    op: Op
    inputs: Sequence[int]  # those of the old op's that it still takes
    results: Sequence[int]  # and that it still gives


class HigherOrder(Op):
    """An op that holds subgraphs. Its rules always take and give tuples, even of one result.

    Its `evaluate` takes an evaluator for each subgraph, before the arrays.
    """

    arity = None
    # Roughly how many steps each step of its subgraphs becomes.
    growth: ClassVar[int] = 1

    # The results' specs, once it has checked the inputs'.
    check: ClassVar[Callable[..., Sequence[Spec]]]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if not inputs or not all(each.outputs for each in self.subgraphs().values()):
            raise InvalidArgumentError("expected at least one argument, and a function with at least one output")
        return tuple(self.check(*inputs))

    @property
    def is_kept(self) -> bool:  # type: ignore[override]
        return any(each.has_kept_steps for each in self.subgraphs().values())

    @property
    def turns(self) -> int:
        """How many times its subgraphs run, one after another."""
        return 1

    def runs(self, *inputs: Spec) -> int:
        """Roughly how many times it does the work of its subgraphs."""
        return self.growth * self.turns

    def subgraphs(self) -> dict[str, Subgraph]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Subgraph)}

    def with_functions(self, change: Callable[[Function], Function]) -> Self:
        changed = {name: Subgraph(change(each.function)) for name, each in self.subgraphs().items()}
        return dataclasses.replace(self, **changed)

    def saving(self) -> Op:
        """The op to run in the forward pass. It may have more results, for the backward pass to use."""
        return self

    def pruned(self, needed: list[int]) -> Pruned | None:
        """An op that does only what these results need, or None if there is no such thing."""
        return None


def subgraph_of(build: Callable[..., Sequence[Node]], inputs: Sequence[Node]) -> Subgraph:
    """What `build` makes of inputs like these, in a graph of its own."""
    graph = inputs[0].graph.child()
    return Subgraph(graph.finish(build(*[graph.input(node.spec) for node in inputs])))


def every_op(function: Function) -> list[Op]:
    """With those of its subgraphs, at any depth."""
    ops = [step[0].op for step in function.steps]
    nested = [each.function for op in ops if isinstance(op, HigherOrder) for each in op.subgraphs().values()]
    return ops + [op for each in nested for op in every_op(each)]


def pruned(function: Function) -> Function:
    """Without the results of loops and branches that nothing reads, or the work that only those need."""
    if not any(isinstance(step[0].op, HigherOrder) for step in function.steps):
        return function
    needed = set(function.outputs)
    kept: list[tuple[Op, Sequence[Node], Step]] = []
    for step in reversed(function.steps):
        op, inputs = step[0].op, step[0].inputs
        wanted = [index for index, node in enumerate(step) if node in needed]
        if not wanted and op.is_kept:
            wanted = [_smallest(step)]
        if wanted:
            if isinstance(op, HigherOrder) and (less := op.pruned(wanted)) and less.inputs:
                op, inputs, step = less.op, pick(inputs, less.inputs), pick(step, less.results)
            needed.update(inputs)
            kept.append((op, inputs, step))
    graph = Graph()
    copies = {node: graph.input(node.spec) for node in function.inputs}
    for op, arguments, step in reversed(kept):
        graph.origin = step[0].origin
        copies.update(zip(step, graph.add(op, tuple([copies[node] for node in arguments])), strict=True))
    return graph.finish([copies[node] for node in function.outputs])


def _smallest(step: Step) -> int:
    """The result to leave to an op that runs only for its checks. They need one that is not empty."""
    return min(range(len(step)), key=lambda index: step[index].spec.size or math.inf)


def with_outputs(function: Function, outputs: Sequence[int]) -> tuple[Function, set[int]]:
    """The function that gives only these outputs, and the inputs that it reads."""
    needed = set(pick(function.outputs, outputs))
    steps = []
    for step in reversed(function.steps):
        if not needed.isdisjoint(step) or step[0].op.is_kept:
            needed.update(step[0].inputs)
            steps.append(step)
    less = pruned(Function(function.inputs, tuple(reversed(steps)), pick(function.outputs, outputs)))
    read = {*less.outputs, *[node for step in less.steps for node in step[0].inputs]}
    return less, {index for index, node in enumerate(less.inputs) if node in read}


def with_inputs(function: Function, inputs: Collection[int]) -> Subgraph:
    """For a function that reads no others."""
    return Subgraph(function._replace(inputs=pick(function.inputs, sorted(inputs))))


def pick(nodes: Sequence[Node], indices: Sequence[int]) -> tuple[Node, ...]:
    return tuple([nodes[index] for index in indices])


def check_alike(what: str, expected: Sequence[Spec], found: Sequence[Spec]) -> None:
    """`what` names an item, with {} for its number. There must be as many of one as of the other."""
    for index, (right, spec) in enumerate(zip(expected, found, strict=True)):
        if spec != right:
            wanted, got = (f"{each.dtype}{list(each.shape)}" for each in (right, spec))
            raise InvalidArgumentError(f"{what.format(index)} should be {wanted}, but is {got}")


def check_count(name: str, count: int, most: int) -> None:
    if not 0 <= count <= most:
        raise InvalidArgumentError(f"{name} is {count}; expected a number from 0 to {most}")
