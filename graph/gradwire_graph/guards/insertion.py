"""Puts guards around the steps of a function."""

from collections.abc import Sequence

from gradwire_graph.graph import Function, Graph, Node, Op, Step, apply
from gradwire_graph.guards.borders import Marks
from gradwire_graph.guards.kinds import is_elementwise, is_sum
from gradwire_graph.guards.masks import Masks
from gradwire_graph.guards.ops import Guard, GuardedProduct, GuardedQuotient
from gradwire_graph.ops.linalg import Matmul
from gradwire_proto.dtypes import BOOL

# Their rules only pass a derivative on, so they never multiply it by a slope.
_HARMLESS = "add", "subtract", "negative", "where", "conjugate", "real", "imag", "complex", "guard"


def guarded(function: Function, wrt: Sequence[int], excusable: Sequence[bool], *, strict: bool) -> Function:
    """The same function, for derivatives of its first outputs by these inputs.

    For each of those outputs, `excusable` says whether no step is to blame where the output itself is not finite.
    """
    masked, graph = guarded_by_masks(function, wrt, excusable, strict=strict), Graph()
    inputs = [graph.input(node.spec) for node in function.inputs]
    masks = [graph.full(node.shape, True, BOOL) for node in masked.inputs[len(inputs) :]]
    return graph.finish(graph.replay(masked, inputs + masks))


def guarded_by_masks(function: Function, wrt: Sequence[int], excusable: Sequence[bool], *, strict: bool) -> Function:
    """As `guarded`, with more inputs: the elements of each variable that vary, and those of each output that count."""
    masks = Masks(function, wrt)
    graph, outputs = masks.graph, masks.results[: len(excusable)]
    masks.find_varying([Marks(x, graph.full(x.shape, False, BOOL)) for x in masks.new_inputs(masks.variables)])
    masks.find_used(
        (x, mask & apply("isfinite", x) if strict and is_excusable and x in masks.varies else mask)
        for x, mask, is_excusable in zip(outputs, masks.new_inputs(outputs), excusable, strict=True)
    )
    return _Inserter(masks, strict).finish()


class _Inserter:
    def __init__(self, masks: Masks, strict: bool) -> None:
        self._masks, self._strict = masks, strict
        self._copies: dict[Node, Node] = {}

    def finish(self) -> Function:
        graph = self._masks.graph
        for step in self._masks.steps:
            graph.origin = step[0].origin
            self._add(step)
        return graph.finish([*map(self._copy_of, self._masks.results)])

    def _copy_of(self, x: Node) -> Node:
        """A variable gets its guard where it is first read, which is where a gradient that overflows is blamed."""
        if x not in self._copies and not x.inputs and x in self._masks.used:
            self._copies[x] = self._guard(x, self._masks.varies[x] & self._masks.used[x])
        return self._copies.get(x, x)

    def _add(self, step: Step) -> None:
        masks, op, inputs = self._masks, step[0].op, step[0].inputs
        if not any(node in masks.varies for node in step):
            return
        copies = [*map(self._copy_of, inputs)]
        if is_sum(op) or op.name in _HARMLESS or not any(node in masks.used for node in step):
            self._copies.update(zip(step, step[0].graph.add(op, tuple(copies)), strict=True))
            return
        if step[0] in masks.borders:
            self._copies.update(zip(step, masks.borders[step[0]].guarded(self._guarded_body, copies), strict=True))
            return
        for index, x in enumerate(inputs):
            if is_elementwise(op) and (x in masks.varies or op.name == "divide"):
                copies[index] = copies[index].broadcast_to(step[0].shape)
            if x in masks.varies:
                copies[index] = self._guard(copies[index], masks.varies[x] & masks.using(step, x))
        for node, result in zip(step, self._results(step, op, copies), strict=True):
            live = node in masks.used and masks.varies[node] & masks.used[node]
            self._copies[node] = self._guard(result, live) if live else result

    def _results(self, step: Step, op: Op, copies: Sequence[Node]) -> Step:
        masks, inputs = self._masks, step[0].inputs
        if isinstance(op, Matmul):
            return GuardedProduct().results(*copies, *map(masks.varying, inputs), masks.used[step[0]])
        if op.name == "divide":
            return GuardedQuotient().results(*copies)
        return op.results(*copies)

    def _guarded_body(self, body: Function, wrt: Sequence[int]) -> Function:
        return _Inserter(Masks.of_body(body, wrt, with_uses=True), self._strict).finish()

    def _guard(self, x: Node, live: Node) -> Node:
        return Guard(x.shape, self._strict)(x, live.broadcast_to(x.shape))
