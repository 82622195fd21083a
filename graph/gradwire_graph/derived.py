"""Whole functions made from others by one transform, for the adapters and for batches of calls."""

from collections.abc import Sequence

from gradwire_graph.graph import Function, Graph, Node, Step
from gradwire_graph.subgraph import Subgraph, pick
from gradwire_graph.transforms import Jvp, Vjp, Vmap
from gradwire_proto.spec import Spec


def with_gradients(function: Function, wrt: Sequence[int]) -> Function:
    """It gives the function's outputs, and then the first one's gradient by each of these inputs."""
    if not wrt:
        return function
    graph, inputs = _started(function)
    subgraph, arguments = _with_first(function, wrt, inputs)
    return graph.finish(Vjp(subgraph, len(wrt)).results(*arguments, graph.constant(1, function.outputs[0].dtype)))


def pulled_back(function: Function, wrt: Sequence[int], outputs: Sequence[int]) -> Function:
    """It also takes a cotangent for each of these outputs, and gives the gradients by those inputs."""
    graph, inputs = _started(function)
    subgraph, arguments = _with_first(function._replace(outputs=pick(function.outputs, outputs)), wrt, inputs)
    cotangents = [graph.input(spec) for spec in subgraph.outputs]
    return graph.finish(Vjp(subgraph, len(wrt)).results(*arguments, *cotangents)[len(outputs) :])


def pushed_forward(function: Function, wrt: Sequence[int], outputs: Sequence[int]) -> Function:
    """It also takes a tangent for each of these inputs, and gives the tangents of those outputs."""
    graph, inputs = _started(function)
    subgraph, arguments = _with_first(function._replace(outputs=pick(function.outputs, outputs)), wrt, inputs)
    tangents = [graph.input(inputs[index].spec) for index in wrt]
    return graph.finish(Jvp(subgraph, len(wrt)).results(*arguments, *tangents)[len(outputs) :])


def batched(function: Function, mapped: Sequence[int], size: int) -> Function:
    """These inputs, and all the outputs, have an axis of this size in front. The other inputs are shared."""
    graph, stacks = Graph(), set(mapped)
    inputs = [
        graph.input(Spec((size, *node.shape), node.dtype) if index in stacks else node.spec)
        for index, node in enumerate(function.inputs)
    ]
    subgraph, arguments = _with_first(function, mapped, inputs)
    return graph.finish(Vmap(subgraph, len(mapped)).results(*arguments))


def _started(function: Function) -> tuple[Graph, list[Node]]:
    graph = Graph()
    return graph, [graph.input(node.spec) for node in function.inputs]


def _with_first(function: Function, first: Sequence[int], arguments: Sequence[Node]) -> tuple[Subgraph, Step]:
    """A transform acts on the first inputs of its function, so those move to the front."""
    order = list(dict.fromkeys([*first, *range(len(arguments))]))
    return Subgraph(function._replace(inputs=pick(function.inputs, order))), pick(arguments, order)
