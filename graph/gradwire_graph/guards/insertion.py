"""Puts guards around the steps of a function."""

from collections.abc import Collection, Sequence

from gradwire_graph import autodiff
from gradwire_graph.control.custom import Checkpoint, CustomVjp
from gradwire_graph.control.scan import Scan
from gradwire_graph.graph import Function, Graph, Node, Op, Rewrite, Step, expand, transformed
from gradwire_graph.guards.masks import Masks, is_elementwise, is_sum
from gradwire_graph.guards.ops import Guard, GuardedProduct, GuardedQuotient
from gradwire_graph.ops.linalg import Matmul
from gradwire_graph.subgraph import HigherOrder, every_op, pick
from gradwire_proto.dtypes import BOOL
from gradwire_proto.spec import Spec


def _opened_checkpoint(op: Checkpoint, *inputs: Node) -> Sequence[Node] | None:
    """Around a loop it saves too much memory to give up."""
    return None if any(isinstance(each, Scan) for each in every_op(op.function.function)) else op.body(*inputs)


# Their bodies show which elements they use.
_OPENED: dict[str, list[Rewrite]] = {name: [expand] for name in ("paste", "fill_diagonal", "guarded_product")}
_OPENED["checkpoint"] = [_opened_checkpoint]
# Their rules only pass a derivative on, so they never multiply it by a slope.
_HARMLESS = "add", "subtract", "negative", "where", "conjugate", "real", "imag", "complex", "guard"


def guarded(function: Function, wrt: Collection[int], outputs: int, *, strict: bool, inner: bool = False) -> Function:
    """The same function, for derivatives of so many of its first outputs by these inputs."""
    masked, graph = guarded_by_masks(function, wrt, outputs, strict=strict, inner=inner), Graph()
    inputs = [graph.input(node.spec) for node in function.inputs]
    masks = [graph.full(node.shape, True, BOOL) for node in masked.inputs[len(inputs) :]]
    return graph.finish(graph.replay(masked, inputs + masks))


def guarded_by_masks(
    function: Function, wrt: Collection[int], outputs: int, *, strict: bool, inner: bool = False
) -> Function:
    """As `guarded`, with more inputs: the elements of each variable that vary, and those of each output that count."""
    function, graph = transformed(function, _OPENED), Graph()
    inputs = [graph.input(node.spec) for node in function.inputs]
    results = graph.replay(function, inputs)
    steps, variables = list(graph.steps), pick(inputs, list(wrt))
    varies, used = ([(x, graph.input(Spec(x.shape, BOOL))) for x in side] for side in (variables, results[:outputs]))
    inserter = _Inserter(Masks(steps, {x: mask for x, mask in varies if autodiff.varies(x)}, used, inner=inner), strict)
    for step in steps:
        graph.origin = step[0].origin
        inserter.add(step)
    return graph.finish([*map(inserter.copy_of, results)])


class _Inserter:
    def __init__(self, masks: Masks, strict: bool) -> None:
        self._masks, self._strict = masks, strict
        self._copies: dict[Node, Node] = {}

    def copy_of(self, x: Node) -> Node:
        """A variable gets its guard where it is first read, which is where a gradient that overflows is blamed."""
        if x not in self._copies and not x.inputs and x in self._masks.used:
            self._copies[x] = self._guard(x, self._masks.varies[x] & self._masks.used[x])
        return self._copies.get(x, x)

    def add(self, step: Step) -> None:
        masks, op, inputs = self._masks, step[0].op, step[0].inputs
        if not any(node in masks.varies for node in step):
            return
        copies = [*map(self.copy_of, inputs)]
        if is_sum(op) or op.name in _HARMLESS or not any(node in masks.used for node in step):
            self._copies.update(zip(step, step[0].graph.add(op, tuple(copies)), strict=True))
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
        if isinstance(op, HigherOrder) and not isinstance(op, CustomVjp):
            op = op.with_functions(lambda function: self._guarded_inside(function, step[0].op, inputs))
        return op.results(*copies)

    def _guarded_inside(self, function: Function, op: Op, inputs: Sequence[Node]) -> Function:
        """Masks do not cross into a loop or a branch, so there every element of a variable counts."""
        arguments, carries = inputs[len(inputs) - len(function.inputs) :], getattr(op, "carries", 0)
        wrt = [index for index, x in enumerate(arguments) if x in self._masks.varies or index < carries]
        return guarded(function, wrt, len(function.outputs), strict=self._strict, inner=True)

    def _guard(self, x: Node, live: Node) -> Node:
        return Guard(x.shape, self._strict)(x, live.broadcast_to(x.shape))
