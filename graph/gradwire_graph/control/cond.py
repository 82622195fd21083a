"""A choice between two functions. Nothing of the one that is not chosen reaches a result or a derivative."""

from collections.abc import Callable, Sequence

import numpy as np

from gradwire_graph import autodiff, forward
from gradwire_graph.failures.kept import with_own_codes, without_keeps
from gradwire_graph.graph import Function, Gradients, Graph, Node, Step
from gradwire_graph.ops.shape_ops import repeated, unbatched
from gradwire_graph.subgraph import HigherOrder, Pruned, Subgraph, check_alike, with_inputs, with_outputs
from gradwire_graph.vmap import vmap
from gradwire_proto.dtypes import BOOL, Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_Evaluator = Callable[[Sequence[Array]], list[Array]]


class Cond(HigherOrder):
    """(a bool, the functions' inputs).

    Under vmap it is an array, with a choice for each item. Its axes are then the first of every input and output.
    """

    name = "cond"
    if_true: Subgraph
    if_false: Subgraph

    def check(self, condition: Spec, *inputs: Spec) -> Sequence[Spec]:
        outputs, rank = self.if_true.outputs, len(condition.shape)
        if condition.dtype != BOOL or any(spec.shape[:rank] != condition.shape for spec in (*inputs, *outputs)):
            raise InvalidArgumentError(f"the condition is {condition.dtype}{list(condition.shape)}; expected one bool")
        for branch in self.if_true, self.if_false:
            branch.check_arguments(inputs)
        if len(self.if_false.outputs) != len(outputs):
            raise InvalidArgumentError(f"if_true has {len(outputs)} outputs, and if_false {len(self.if_false.outputs)}")
        check_alike("output {} of if_false", outputs, self.if_false.outputs)
        return outputs

    def evaluate(self, if_true: _Evaluator, if_false: _Evaluator, condition: Array, *x: Array) -> tuple[Array, ...]:
        if condition.all() or not condition.any():
            return tuple(if_true(x) if condition.all() else if_false(x))
        return tuple(np.where(condition.T, a.T, b.T).T for a, b in zip(if_true(x), if_false(x), strict=True))

    def vjp(self, g: Gradients, out: Step, condition: Node, *inputs: Node) -> Gradients:
        def gradients(graph: Graph, function: Function, nodes: Gradients) -> Gradients:
            arguments, cotangents = _all(nodes[: len(inputs)]), nodes[len(inputs) :]
            return autodiff.vjp(graph, without_keeps(function), arguments, cotangents, range(len(inputs)))[1]

        return [None, *self._of(gradients, condition, [*inputs, *g])]

    def jvp(self, tangents: Gradients, condition: Node, *inputs: Node) -> tuple[Step, Gradients]:
        def both(graph: Graph, function: Function, nodes: Gradients) -> Gradients:
            outputs, changes = forward.jvp(graph, function, _all(nodes[: len(inputs)]), nodes[len(inputs) :])
            return [*outputs, *changes]

        results, count = self._of(both, condition, [*inputs, *tangents[1:]]), len(self.if_true.outputs)
        return _all(results[:count]), results[count:]

    def batch(self, condition: Node, *inputs: Node) -> Step:
        size, one_choice = condition.shape[0], None if condition.shape[1:] else unbatched(condition)
        shared = [one_choice and unbatched(node) for node in inputs]

        def batched(graph: Graph, function: Function, nodes: Gradients) -> Gradients:
            arguments = [repeated(node, size) if one else node for one, node in zip(shared, _all(nodes), strict=True)]
            return vmap(graph, function if one_choice else with_own_codes(function), arguments, size)

        arguments = [one or node for one, node in zip(shared, inputs, strict=True)]
        return _all(self._of(batched, one_choice or condition, arguments))

    def pruned(self, needed: list[int]) -> Pruned:
        (a, read), (b, also_read) = (with_outputs(each.function, needed) for each in (self.if_true, self.if_false))
        read |= also_read
        return Pruned(
            Cond(with_inputs(a, read), with_inputs(b, read)), [0, *[1 + each for each in sorted(read)]], needed
        )

    def _of(
        self, build: Callable[[Graph, Function, Gradients], Gradients], condition: Node, inputs: Gradients
    ) -> Gradients:
        """The choice between what `build` makes of each branch. None stands for zero, in and out."""
        graphs = condition.graph.child(), condition.graph.child()
        a, b = (
            build(graph, branch.function, [node and graph.input(node.spec) for node in inputs])
            for graph, branch in zip(graphs, (self.if_true, self.if_false), strict=True)
        )
        specs = {index: node.spec for index in range(len(a)) if (node := a[index] or b[index])}
        if not specs:
            return a
        branches = [
            Subgraph(graph.finish([nodes[i] or graph.full(spec.shape, 0, spec.dtype) for i, spec in specs.items()]))
            for graph, nodes in zip(graphs, (a, b), strict=True)
        ]
        results = dict(zip(specs, Cond(*branches).results(condition, *_all(inputs)), strict=True))
        return [results.get(index) for index in range(len(a))]


def _all(nodes: Gradients) -> Step:
    """Those that are not None."""
    return tuple([node for node in nodes if node])
