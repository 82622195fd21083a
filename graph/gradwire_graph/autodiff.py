"""Reverse-mode differentiation. It adds nodes to a graph, so what it builds can be differentiated again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Step, as_step
from gradwire_graph.ops.shape_ops import Embed, Window
from gradwire_graph.subgraph import HigherOrder, subgraph_of
from gradwire_proto.dtypes import INEXACT


def vjp(
    graph: Graph, function: Function, inputs: Sequence[Node], cotangents: Gradients, wrt: Collection[int]
) -> tuple[list[Node], list[Node | None]]:
    """Applies a function. Gives its outputs, and a gradient for each input, which is None unless `wrt` numbers it."""

    def add(op: Op, arguments: tuple[Node, ...]) -> Step:
        return graph.add(op.saving() if isinstance(op, HigherOrder) else op, arguments)

    origin, copies = graph.origin, graph.copy_steps(function, inputs, add)
    variables = [function.inputs[index] for index in wrt]
    found = backward(function.steps, variables, zip(function.outputs, cotangents, strict=False), copies.__getitem__)
    graph.origin = origin
    return [copies[node] for node in function.outputs], [found.get(node) for node in function.inputs]


def backward(
    steps: Sequence[Step],
    variables: Sequence[Node],
    cotangents: Iterable[tuple[Node, Node | None]],
    value: Callable[[Node], Node],
    rule: Callable[..., Gradients] | None = None,
) -> dict[Node, Node]:
    """The variables' gradients, unless they are zero. `value` gives a node's copy in the graph that is being built.

    A `rule` takes the place of `pull_back`.
    """
    active, tape = set(filter(varies, variables)), []
    for step in steps:
        if not active.isdisjoint(step[0].inputs):
            active.update(filter(varies, step))
            tape.append(step)

    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for node, cotangent in cotangents:
        if cotangent is not None and node in active:
            terms[node].append(cotangent)
    for step in reversed(tape):
        if any(node in terms for node in step):
            op, inputs, results = step[0].op, step[0].inputs, tuple(map(value, step))
            results[0].graph.origin = step[0].origin
            g = tuple(_total(terms.pop(node)) if node in terms else None for node in step)
            wanted = [index for index, node in enumerate(inputs) if node in active]
            gradients = (rule or pull_back)(op, g, results, [*map(value, inputs)], wanted)
            for node, gradient in zip(inputs, gradients, strict=True):
                if gradient is not None:
                    terms[node].append(gradient)
    return {node: _total(terms[node]) for node in variables if node in terms}


def pull_back(op: Op, g: Gradients, results: Step, inputs: Sequence[Node], wanted: Collection[int]) -> Gradients:
    """The gradients of the wanted inputs of one step, each with its input's shape and dtype."""
    if not hasattr(op, "vjp"):
        body = getattr(op, "smooth_body", None) or op.body
        function = subgraph_of(lambda *nodes: as_step(body(*nodes)), inputs).function
        return vjp(results[0].graph, function, inputs, g, wanted)[1]
    several = len(results) > 1 or isinstance(op, HigherOrder)
    gradients = op.vjp(g, results, *inputs) if several else op.vjp(g[0], results[0], *inputs)
    fitted: list[Node | None] = [None] * len(inputs)
    for index in wanted:
        if (gradient := gradients[index]) is not None:
            fitted[index] = _fitted(gradient, inputs[index])
    return fitted


def varies(node: Node) -> bool:
    """Whether it can have a derivative other than zero."""
    return node.dtype in INEXACT and node.spec.size > 0


def differentiated_nodes(function: Function, wrt: Collection[int]) -> set[Node]:
    """The nodes that a derivative passes through, from these inputs to the outputs."""
    steps = [step for step in function.steps if not step[0].op.stops_derivatives]
    varying = {function.inputs[index] for index in wrt}
    for step in steps:
        if not varying.isdisjoint(step[0].inputs):
            varying.update(filter(varies, step))
    live = varying.intersection(function.outputs)
    for step in reversed(steps):
        if not live.isdisjoint(step):
            live |= varying.intersection(step[0].inputs)
    return live


def or_zeros(derivative: Node | None, like: Node) -> Node:
    return like.graph.full(like.shape, 0, like.dtype) if derivative is None else derivative


def _fitted(gradient: Node, like: Node) -> Node:
    """Undoes an op's broadcast and cast of its input."""
    if gradient.shape != like.shape:
        extra = len(gradient.shape) - len(like.shape)
        repeated = [axis for axis, dim in enumerate(gradient.shape) if axis < extra or like.shape[axis - extra] != dim]
        gradient = gradient.reduce("sum", *repeated).reshape(like.shape)
    return gradient.astype(like.dtype)


def _total(terms: list[Node]) -> Node:
    """The gradients of small slices go into one array, or a loop over n rows would fill n arrays of n rows."""
    whole: list[Node] = []
    parts: list[Node] = []
    windows: list[Window] = []
    for term in terms:
        if isinstance(term.op, Embed) and 2 * term.inputs[0].spec.size <= term.spec.size:
            windows.extend(term.op.windows)
            parts.extend(term.inputs)
        else:
            whole.append(term)
    if parts:
        whole.append(Embed(terms[0].shape, tuple(windows))(*parts))
    return sum(whole[1:], whole[0])
