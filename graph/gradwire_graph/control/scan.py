"""Loops whose body is compiled once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gradwire_graph import autodiff, forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.failures.kept import without_keeps
from gradwire_graph.graph import Gradients, Graph, Node, Step
from gradwire_graph.ops.shape_ops import Concatenate, repeated, swap_first_axes, unbatched
from gradwire_graph.subgraph import HigherOrder, Pruned, Subgraph, check_alike, check_count, with_inputs, with_outputs
from gradwire_graph.vmap import vmap
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

MAX_LENGTH = 2**31 - 1


class Scan(HigherOrder):
    """Its inputs are the first values of the carries, the arrays to take a row of on each turn, and the rest.

    The function gives the carries' next values, and then any others. Those are stacked, with a row for each turn.
    """

    name = "scan"
    function: Subgraph
    length: int
    carries: int
    sliced: int
    reverse: bool = False

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        outputs, carries = self.function.outputs, self.carries
        check_count("length", self.length, MAX_LENGTH)
        check_count("carries", carries, min(len(inputs), len(outputs)))
        check_count("sliced", self.sliced, len(inputs) - carries)
        arguments = list(inputs)
        for index in range(carries, carries + self.sliced):
            if (shape := inputs[index].shape)[:1] != (self.length,):
                raise InvalidArgumentError(f"argument {index} has shape {shape}; expected {self.length} rows")
            arguments[index] = Spec(shape[1:], inputs[index].dtype)
        self.function.check_arguments(arguments)
        check_alike("the next value of carry {}", inputs[:carries], outputs[:carries])
        return [*outputs[:carries], *[Spec((self.length, *spec.shape), spec.dtype) for spec in outputs[carries:]]]

    @property
    def turns(self) -> int:
        return self.length

    def evaluate(self, evaluate: Callable[[Sequence[Array]], list[Array]], *inputs: Array) -> tuple[Array, ...]:
        carries, shared = self.carries, self.carries + self.sliced
        state = inputs[:carries]
        stacks = [np.empty((self.length, *spec.shape), spec.dtype) for spec in self.function.outputs[carries:]]
        for turn in range(self.length)[:: -1 if self.reverse else 1]:
            outputs = evaluate([*state, *[rows[turn, ...] for rows in inputs[carries:shared]], *inputs[shared:]])
            state = tuple(outputs[:carries])
            for stack, row in zip(stacks, outputs[carries:], strict=True):
                stack[turn] = row
        return *state, *stacks

    def saving(self) -> "Scan":
        """It also stacks the carries as each turn found them. The backward pass computes the rest again from those."""
        function = self.function.function
        saved = function._replace(outputs=function.outputs + function.inputs[: self.carries])
        return dataclasses.replace(self, function=Subgraph(saved))

    def vjp(self, g: Gradients, out: Step, *inputs: Node) -> Gradients:
        graph, carries, shared = inputs[0].graph, self.carries, self.carries + self.sliced
        history = self.saving().results(*inputs)[len(out) :]
        body = without_keeps(self.function.function)

        def attempt(live: list[int]) -> tuple[set[int], Callable[[], Gradients]]:
            loop = Loop(graph, self.length, reverse=not self.reverse)
            cotangents: list[Node | None] = [None] * carries
            cotangents += [each and loop.row_of(each) for each in g[carries:]]
            for index in live:
                cotangents[index] = loop.carry(or_zeros(g[index], inputs[index]))
            arguments = [*map(loop.row_of, history + inputs[carries:shared]), *map(loop.share, inputs[shared:])]
            _, found = autodiff.vjp(loop.graph, body, arguments, cotangents, range(len(inputs)))

            def finish() -> Gradients:
                following = {index: or_zeros(found[index], arguments[index]) for index in live}
                for index in range(shared, len(inputs)):
                    if term := found[index]:
                        following[index] = loop.carry(or_zeros(None, inputs[index])) + term
                rows = {index: row for index in range(carries, shared) if (row := found[index])}
                return _spread(loop.finish_by_index(following, rows), len(inputs))

            return _present(found[:carries]), finish

        return _settled(_present(g[:carries]), attempt)

    def jvp(self, tangents: Gradients, *inputs: Node) -> tuple[Step, Gradients]:
        carries, count = self.carries, len(self.function.outputs)

        def attempt(live: list[int]) -> tuple[set[int], Callable[[], tuple[Step, Gradients]]]:
            loop = Loop(inputs[0].graph, self.length, self.reverse)
            arguments = [self.enter(loop, index, node) for index, node in enumerate(inputs)]
            given = [or_zeros(each, inputs[index]) if index in live else each for index, each in enumerate(tangents)]
            changes = [each and self.enter(loop, index, each) for index, each in enumerate(given)]
            outputs, found = forward.jvp(loop.graph, self.function.function, arguments, changes)

            def finish() -> tuple[Step, Gradients]:
                following, rows = dict(enumerate(outputs[:carries])), dict(enumerate(outputs[carries:], carries))
                following |= {count + index: or_zeros(found[index], outputs[index]) for index in live}
                rows |= {count + index: row for index in range(carries, count) if (row := found[index])}
                results = loop.finish_by_index(following, rows)
                return tuple([results[index] for index in range(count)]), _spread(results, 2 * count)[count:]

            return _present(found[:carries]), finish

        return _settled(_present(tangents[:carries]), attempt)

    def batch(self, *inputs: Node) -> Step:
        size, carries = inputs[0].shape[0], self.carries

        def attempt(live: list[int]) -> tuple[set[int], Callable[[], Step]]:
            loop, arguments = Loop(inputs[0].graph, self.length, self.reverse), []
            for index, node in enumerate(inputs):
                if index not in live and (one := unbatched(node)):
                    arguments.append(repeated(self.enter(loop, index, one), size))
                else:
                    is_sliced = carries <= index < carries + self.sliced
                    arguments.append(self.enter(loop, index, swap_first_axes(node) if is_sliced else node))
            outputs = vmap(loop.graph, self.function.function, arguments, size)
            same = [None if index in live else unbatched(node) for index, node in enumerate(outputs)]

            def finish() -> Step:
                kept = [one or node for one, node in zip(same, outputs, strict=True)]
                results = loop.finish(kept[:carries], kept[carries:])
                return tuple(
                    repeated(node, size) if same[index] else node if index < carries else swap_first_axes(node)
                    for index, node in enumerate(results)
                )

            return {index for index in range(carries) if not same[index]}, finish

        return _settled({index for index in range(carries) if not unbatched(inputs[index])}, attempt)

    def pruned(self, needed: list[int]) -> Pruned:
        stacks = [index for index in needed if index >= self.carries]

        def attempt(live: list[int]) -> tuple[set[int], Callable[[], Pruned]]:
            function, read = with_outputs(self.function.function, live + stacks)

            def finish() -> Pruned:
                inputs = sorted(read.union(live))
                sliced = sum(self.carries <= index < self.carries + self.sliced for index in inputs)
                op = Scan(with_inputs(function, inputs), self.length, len(live), sliced, self.reverse)
                return Pruned(op, inputs, live + stacks)

            return {index for index in read if index < self.carries}, finish

        return _settled(set(needed) - set(stacks), attempt)

    def enter(self, loop: "Loop", index: int, node: Node) -> Node:
        """Brings a node into a loop, in the role that this op's input of that number has."""
        if index < self.carries:
            return loop.carry(node)
        return loop.row_of(node) if index < self.carries + self.sliced else loop.share(node)

    def in_two_levels(self, *inputs: Node) -> Step:
        """As √n loops of √n turns. The backward pass then keeps the carries of one inner loop at a time."""
        if self.length < 4:
            return self.results(*inputs)
        carries, shared, inner = self.carries, self.carries + self.sliced, math.isqrt(self.length)
        outer, rest = divmod(self.length, inner)
        cut = rest if self.reverse else inner * outer
        first, second = ((cut, self.length), (0, cut)) if self.reverse else ((0, cut), (cut, self.length))

        loop = Loop(inputs[0].graph, outer, self.reverse)
        blocks = [node.part(0, *first).reshape((outer, inner, *node.shape[1:])) for node in inputs[carries:shared]]
        arguments = [self.enter(loop, *each) for each in enumerate([*inputs[:carries], *blocks, *inputs[shared:]])]
        outputs = dataclasses.replace(self, length=inner).results(*arguments)
        results = loop.finish(outputs[:carries], outputs[carries:])
        stacks = [node.reshape((outer * inner, *node.shape[2:])) for node in results[carries:]]
        if rest:
            rows = [node.part(0, *second) for node in inputs[carries:shared]]
            results = dataclasses.replace(self, length=rest).results(*results[:carries], *rows, *inputs[shared:])
            pairs = zip(stacks, results[carries:], strict=True)
            stacks = [Concatenate(0)(*pair[:: -1 if self.reverse else 1]) for pair in pairs]
        return *results[:carries], *stacks


class Loop:
    """Builds a `Scan`. Nodes of the outer graph are brought into `graph`, where the body is written."""

    def __init__(self, outer: Graph, length: int, reverse: bool = False) -> None:
        self.graph = outer.child()
        self._outer, self._length, self._reverse = outer, length, reverse
        # From each input of the body to its node in the outer graph.
        self._carries: dict[Node, Node] = {}
        self._sliced: dict[Node, Node] = {}
        self._shared: dict[Node, Node] = {}

    def carry(self, first: Node) -> Node:
        return self._input(self._carries, first, first.spec)

    def row_of(self, rows: Node) -> Node:
        return self._input(self._sliced, rows, Spec(rows.shape[1:], rows.dtype))

    def share(self, node: Node) -> Node:
        return self._input(self._shared, node, node.spec)

    def finish(self, following: Sequence[Node], rows: Sequence[Node], kind: type[Scan] = Scan) -> Step:
        """From each carry's next value and the rows to stack, the carries' last values and the stacks."""
        inputs = self._carries | self._sliced | self._shared
        function = self.graph.finish([*following, *rows])._replace(inputs=tuple(inputs))
        op = kind(Subgraph(function), self._length, len(self._carries), len(self._sliced), self._reverse)
        return self._outer.add(op, tuple(inputs.values()))

    def finish_by_index(self, following: dict[int, Node], rows: dict[int, Node]) -> dict[int, Node]:
        if not following and not rows:
            return {}
        return dict(zip([*following, *rows], self.finish([*following.values()], [*rows.values()]), strict=True))

    def _input(self, role: dict[Node, Node], outer: Node, spec: Spec) -> Node:
        role[node := self.graph.input(spec)] = outer
        return node


_Result = TypeVar("_Result")


def _settled(live: set[int], attempt: Callable[[list[int]], tuple[set[int], Callable[[], _Result]]]) -> _Result:
    """A property, such as having a tangent, can pass from one carry to another on each turn.

    An attempt builds the body for the carries that are known to have it, and says which have it a turn later.
    """
    while True:
        found, finish = attempt(sorted(live))
        if found <= live:
            return finish()
        live = live | found


def _present(nodes: Gradients) -> set[int]:
    return {index for index, node in enumerate(nodes) if node}


def _spread(nodes: dict[int, Node], count: int) -> list[Node | None]:
    return [nodes.get(index) for index in range(count)]
