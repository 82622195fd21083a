"""Applies a function to every item of a batch at once.

Every value gains a first axis. One that is the same for all items is a broadcast, which costs nothing, and which a rule
can see through with `unbatched`.
"""

from collections.abc import Sequence

from gradwire_graph.graph import Function, Graph, Node, Op, Step, as_step
from gradwire_graph.ops.shape_ops import repeated, unbatched
from gradwire_graph.subgraph import subgraph_of


def vmap(graph: Graph, function: Function, inputs: Sequence[Node], size: int) -> list[Node]:
    def add(op: Op, arguments: tuple[Node, ...]) -> Step:
        shared = [node for node in map(unbatched, arguments) if node]
        if len(shared) == len(arguments):
            return tuple([repeated(node, size) for node in graph.add(op, tuple(shared))])
        if hasattr(op, "batch"):
            return as_step(op.batch(*arguments))
        items = [graph.full(node.shape[1:], 0, node.dtype) for node in arguments]
        body = subgraph_of(lambda *nodes: as_step(op.body(*nodes)), items).function
        return tuple(vmap(graph, body, arguments, size))

    return graph.replay(function, inputs, add)
