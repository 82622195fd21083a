"""The graph of a function that a transform is tracing, and the values that it reads from around it."""

from collections.abc import Sequence
from typing import NamedTuple

from gradwire_graph.failures import can_fail
from gradwire_graph.graph import Function, Graph, Node
from gradwire_graph.ops.sources import Constant
from gradwire_graph.subgraph import Subgraph
from gradwire_proto.dtypes import BOOL


class Scope:
    def __init__(self) -> None:
        self.graph = Graph()
        self._captures: dict[Node, Node] = {}  # from a node of the enclosing scope to the input that stands for it
        # For each input whose value is that of one node outside, that node. A row of vmap's or scan's has none.
        self.outside: dict[Node, Node] = {}
        self.variables: set[Node] = set()  # the inputs that a transform differentiates by
        self.is_backward = False  # whether it is a backward function, which runs long after the code around it

    def own_inputs(self) -> set[Node]:
        """Those that differ from item to item, or from turn to turn."""
        return set(self.graph.inputs) - self.outside.keys()

    def capture(self, outer: Node) -> Node:
        if isinstance(outer.op, Constant):  # as an input, the compiler could not simplify with it
            return self.graph.add(outer.op)[0]
        if outer not in self._captures:
            self._captures[outer] = inner = self.graph.input(outer.spec)
            self.outside[inner] = outer
        return self._captures[outer]

    def finish(self, outputs: Sequence[Node]) -> "Closure":
        # An op must have a result, and a function that returns nothing may still have checks to make.
        outputs = outputs or [self.graph.constant(False, BOOL)]
        function, captured = self.graph.finish(outputs, keep=can_fail), set(self._captures.values())
        used = {*outputs, *[node for step in function.steps for node in step[0].inputs]}
        arguments = tuple([node for node in function.inputs if node not in captured])
        captures = {outer: node for outer, node in self._captures.items() if node in used}
        return Closure(function._replace(inputs=arguments), captures)


class Closure(NamedTuple):
    function: Function  # its inputs leave out the captured values
    captures: dict[Node, Node]

    def subgraph(self, captured: Sequence[Node], position: int | None = None) -> Subgraph:
        """It takes these values too, which must include its own, after so many of its arguments or else after all."""
        arguments = self.function.inputs
        position = len(arguments) if position is None else position
        with Graph() as unused:
            extra = [self.captures.get(outer) or unused.input(outer.spec) for outer in captured]
        return Subgraph(self.function._replace(inputs=(*arguments[:position], *extra, *arguments[position:])))
