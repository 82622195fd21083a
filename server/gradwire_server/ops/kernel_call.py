"""Hand-written kernels inside losses."""

from collections.abc import Sequence

import numpy as np

from gradwire_graph import reference
from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.gradients import Gradient
from gradwire_graph.plans import Plan, plan_call
from gradwire_proto.dtypes import INT32, Array
from gradwire_proto.spec import Spec
from gradwire_server.ops.formulas import can_fail, formula, stacked
from gradwire_server.ops.items import layout_of
from gradwire_server.ops.layout import Signature


class KernelCall(Op):
    """A launch of the back end's own kernel for a gradient, with the inputs and outputs of `formula`."""

    name, arity, public = "kernel_call", None, False
    signature: Signature
    count: int

    def infer(self, *stacks: Spec) -> tuple[Spec, ...]:
        results = tuple(stacked(item, self.count) for item in self.signature.results)
        return (*results, Spec(self.count, INT32)) if can_fail(self.signature) else results

    def flops(self, *inputs: Spec) -> int:
        gradient = self.signature.gradient
        return gradient.flops(*inputs) if gradient else 0

    def evaluate(self, *stacks: Array) -> tuple[Array, ...]:
        return tuple(reference.evaluate(formula(self.signature, self.count), stacks))


def signature_of(op: Op, specs: Sequence[Spec]) -> Signature:
    """Of the items of a gradient op, given the specs of its inputs. Its `gradient` is None if there are no items."""
    return layout_of(_plan(op, specs)).signature


def as_items(op: Gradient, *inputs: Node) -> list[Node] | None:
    """The rewrite of a gradient op to a `KernelCall`.

    It leaves an op that has no items, and one that only moves elements, which is better fused with its neighbours.
    """
    plan = _plan(op, [node.spec for node in inputs])
    layout = layout_of(plan)
    if op.moves_only or not layout.count:
        return None
    tensors, order = dict(zip(op.names, inputs, strict=True)), layout.order
    if order is not None:
        tensors["x"] = tensors["x"].transpose(order)
    items = zip(layout.names, layout.signature.inputs, strict=True)
    stacks = [tensors[name].reshape((layout.count, *item.shape)) for name, item in items if item is not None]
    outputs = KernelCall(layout.signature, layout.count).results(*stacks)

    if order is not None:
        return [outputs[0].reshape(tensors["x"].shape).transpose(tuple(np.argsort(order).tolist()))]
    results = [stack.reshape(spec.shape) for stack, spec in zip(outputs, plan.results, strict=False)]
    if op.fault is None:
        return results
    return [Checked(op.fault)(result, outputs[-1].reshape(results[0].shape[:-2])) for result in results]


def _plan(op: Op, specs: Sequence[Spec]) -> Plan:
    assert isinstance(op, Gradient)
    tensors = tuple((name, spec.shape, spec.dtype) for name, spec in zip(op.names, specs, strict=True))
    return plan_call(op.name, tensors, tuple(op.wire_params(*specs).items()))
