"""The transforms as ops, but for Jacobians. Each holds a function, and can add the steps that it stands for."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from gradwire_graph import autodiff, forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.checks import check_dtype
from gradwire_graph.graph import Node
from gradwire_graph.guards import flags
from gradwire_graph.ops.shape_ops import repeated
from gradwire_graph.subgraph import HigherOrder, Subgraph, check_alike, check_count
from gradwire_graph.vmap import vmap
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Transform(HigherOrder):
    function: Subgraph

    # The results, from the inputs. The function must hold no transform.
    apply: ClassVar[Callable[..., Sequence[Node]]]


class Derivative(Transform):
    """By the function's first inputs. Its first results are the function's outputs."""

    growth = 3
    variables: int

    def check_function(self, inputs: Sequence[Spec]) -> None:
        self.function.check_arguments(inputs[: len(self.function.inputs)])
        check_count("variables", self.variables, len(self.function.inputs))
        for index, spec in enumerate(inputs[: self.variables]):
            check_dtype(f"variable {index}", spec)

    def differentiated_outputs(self, arguments: int) -> int:
        """How many of the function's outputs it differentiates, if it has so many arguments."""
        return len(self.function.outputs)

    def for_each_derivative(self, masks: list[Node]) -> list[Node]:
        """From a mask over each differentiated output, a mask over the first axes of each derivative."""
        return masks


class Vjp(Derivative):
    """After the function's inputs come the cotangents of its first outputs. It adds each variable's gradient."""

    name = "vjp"

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.check_function(inputs)
        outputs, cotangents = self.function.outputs, inputs[len(self.function.inputs) :]
        check_count("the number of cotangents", len(cotangents), len(outputs))
        check_alike("the cotangent of output {}", outputs[: len(cotangents)], cotangents)
        return *outputs, *inputs[: self.variables]

    def apply(self, *inputs: Node) -> Sequence[Node]:
        count, wrt = len(self.function.inputs), range(self.variables)
        outputs, found = autodiff.vjp(inputs[0].graph, self.function.function, inputs[:count], inputs[count:], wrt)
        return *outputs, *map(or_zeros, found, inputs[: self.variables])

    def differentiated_outputs(self, arguments: int) -> int:
        return arguments - len(self.function.inputs)

    def for_each_derivative(self, masks: list[Node]) -> list[Node]:
        return [flags.any_of(masks)] * self.variables if masks else []


class Jvp(Derivative):
    """After the function's inputs come the variables' tangents. It adds each output's tangent."""

    name = "jvp"

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        self.check_function(inputs)
        tangents = inputs[len(self.function.inputs) :]
        if len(tangents) != self.variables:
            raise InvalidArgumentError(f"it has {len(tangents)} tangents; expected {self.variables}")
        check_alike("the tangent of variable {}", inputs[: self.variables], tangents)
        return self.function.outputs * 2

    def apply(self, *inputs: Node) -> Sequence[Node]:
        count = len(self.function.inputs)
        outputs, found = forward.jvp(inputs[0].graph, self.function.function, inputs[:count], inputs[count:])
        return *outputs, *map(or_zeros, found, outputs)


class Vmap(Transform):
    """The first inputs, and all the results, have one more axis in front than the function's."""

    name = "vmap"
    mapped: int

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        check_count("mapped", self.mapped, len(inputs))
        mapped, batch = inputs[: self.mapped], inputs[0].shape[:1]
        if not mapped or not batch or any(spec.shape[:1] != batch for spec in mapped):
            shapes = [spec.shape for spec in mapped[:8]]
            raise InvalidArgumentError(f"the mapped arguments have shapes {shapes}; expected one length in front")
        self.function.check_arguments([*[Spec(spec.shape[1:], spec.dtype) for spec in mapped], *inputs[self.mapped :]])
        return [Spec(batch + spec.shape, spec.dtype) for spec in self.function.outputs]

    def runs(self, *inputs: Spec) -> int:
        return inputs[0].shape[0]

    def apply(self, *inputs: Node) -> Sequence[Node]:
        size = inputs[0].shape[0]
        arguments = [*inputs[: self.mapped], *[repeated(node, size) for node in inputs[self.mapped :]]]
        return vmap(inputs[0].graph, self.function.function, arguments, size)
