"""Ops that call a function, and change only how it is differentiated."""

from collections.abc import Sequence

from gradwire_graph import autodiff, forward
from gradwire_graph.autodiff import or_zeros, varies
from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import Function, Gradients, Node, Step
from gradwire_graph.ops.shape_ops import repeated, unbatched
from gradwire_graph.subgraph import (
    HigherOrder,
    Pruned,
    Subgraph,
    check_alike,
    check_count,
    subgraph_of,
    with_inputs,
    with_outputs,
)
from gradwire_graph.vmap import vmap
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class _Call(HigherOrder):
    function: Subgraph

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.function.check_arguments(inputs)
        return self.function.outputs

    def body(self, *inputs: Node) -> Sequence[Node]:
        return inputs[0].graph.replay(self.function.function, inputs)


class Checkpoint(_Call):
    """The backward pass keeps only the function's inputs, and computes the rest again."""

    name = "checkpoint"

    def vjp(self, g: Gradients, out: Step, *inputs: Node) -> Gradients:
        # In a loop of one turn, the repeated steps cannot merge with those of the forward pass.
        loop = Loop(inputs[0].graph, 1)
        arguments, cotangents = [*map(loop.share, inputs)], [each and loop.share(each) for each in g]
        _, found = autodiff.vjp(loop.graph, self.function.function, arguments, cotangents, range(len(inputs)))
        rows = loop.finish_by_index({}, {index: each for index, each in enumerate(found) if each})
        return [rows[index].reshape(node.shape) if index in rows else None for index, node in enumerate(inputs)]

    def jvp(self, tangents: Gradients, *inputs: Node) -> tuple[Step, Gradients]:
        graph, count = inputs[0].graph.child(), len(self.function.outputs)
        arguments, changes = [graph.input(x.spec) for x in inputs], [x and graph.input(x.spec) for x in tangents]
        outputs, found = forward.jvp(graph, self.function.function, arguments, changes)
        op = Checkpoint(Subgraph(graph.finish([*outputs, *filter(None, found)])))
        results = op.results(*inputs, *filter(None, tangents))
        rest = iter(results[count:])
        return results[:count], [each and next(rest) for each in found]

    def batch(self, *inputs: Node) -> Step:
        arguments = [unbatched(node) or node for node in inputs]
        return Checkpoint(_batched(self.function.function, arguments, inputs[0].shape[0])).results(*arguments)

    def pruned(self, needed: list[int]) -> Pruned:
        function, read = with_outputs(self.function.function, needed)
        return Pruned(Checkpoint(with_inputs(function, read)), sorted(read), needed)


class CustomVjp(_Call):
    """`backward` takes the function's inputs and a cotangent for each output, and gives the first inputs' gradients.

    Any other input, such as a value that the function closes over, gets the function's own derivative.
    If there is a `forward`, it takes the function's place wherever the op is differentiated.
    """

    name = "custom_vjp"
    backward: Subgraph
    forward: Subgraph | None = None

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        outputs, gradients = super().check(*inputs), self.backward.outputs
        self.backward.check_arguments([*inputs, *outputs])
        if self.forward:
            self.forward.check_arguments(inputs)
            if len(self.forward.outputs) != len(outputs):
                raise InvalidArgumentError(f"forward has {len(self.forward.outputs)} outputs; expected {len(outputs)}")
            check_alike("output {} of forward", outputs, self.forward.outputs)
        check_count("the number of gradients", len(gradients), len(inputs))
        check_alike("the gradient of input {}", inputs[: len(gradients)], gradients)
        return outputs

    def settled(self, *, is_differentiated: bool) -> "CustomVjp":
        """With only the one function that gives its value."""
        return CustomVjp(self.forward if self.forward and is_differentiated else self.function, self.backward)

    def vjp(self, g: Gradients, out: Step, *inputs: Node) -> Gradients:
        graph, count = inputs[0].graph, len(self.backward.outputs)
        custom = graph.replay(self.backward.function, [*inputs, *map(or_zeros, g, out)])
        others = [index for index in range(count, len(inputs)) if varies(inputs[index])]
        return [*custom, *autodiff.vjp(graph, self.function.function, inputs, g, others)[1][count:]]

    def batch(self, *inputs: Node) -> Step:
        size, count = inputs[0].shape[0], len(self.backward.outputs)
        # An argument's gradient differs from item to item, even if the argument does not.
        arguments = [*inputs[:count], *[unbatched(node) or node for node in inputs[count:]]]
        function = _batched(self.function.function, arguments, size)
        cotangents = [inputs[0].graph.full(spec.shape, 0, spec.dtype) for spec in function.outputs]
        return CustomVjp(function, _batched(self.backward.function, arguments + cotangents, size)).results(*arguments)


def _batched(function: Function, inputs: Sequence[Node], size: int) -> Subgraph:
    """For inputs like these. One that has no more axes than the function's own is shared by the batch."""

    def build(*nodes: Node) -> list[Node]:
        pairs = zip(nodes, function.inputs, strict=True)
        return vmap(
            nodes[0].graph, function, [repeated(x, size) if x.shape == one.shape else x for x, one in pairs], size
        )

    return subgraph_of(build, inputs)
