"""A gradient op that a back end's library computes whole, where generated code cannot match it."""

from collections.abc import Sequence

from gradwire_graph.graph import Node, Op, infer
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.gradients import Gradient
from gradwire_proto.dtypes import INT32
from gradwire_proto.spec import Spec
from gradwire_server.compiler.executable import Target


class GradientRoutine(Op):
    """Of stacks of matrices: the gradient's results, and then a code for each matrix if it can fail."""

    name, arity, public = "gradient_routine", None, False
    gradient: Gradient

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        results = infer(self.gradient, *inputs)
        return (*results, Spec(results[0].shape[:-2], INT32)) if self.gradient.fault else results

    def flops(self, *inputs: Spec) -> int:
        return self.gradient.flops(*inputs)


def as_routine(target: Target, op: Gradient, *inputs: Node) -> Sequence[Node] | None:
    """The routine is given only the tensors whose values it reads."""
    read = {name: node for name, node in zip(op.names, inputs, strict=True) if name not in op.unread}
    op = type(op)(**vars(op) | {"given": tuple(read)})
    if not target.has_routine(op, [node.spec for node in read.values()]):
        return None
    outputs = GradientRoutine(op).results(*read.values())
    return [Checked(op.fault)(result, outputs[-1]) for result in outputs[:-1]] if op.fault else outputs
