"""A gradient call inside a program. It runs the same kernel or formula as a call by itself, on arrays of the device."""

import functools
from collections.abc import Hashable

import numpy as np

from gradwire_graph.rules import RULES, plan_call
from gradwire_graph.rules.base import Plan
from gradwire_server.ops import OPS, layout_of
from gradwire_server.ops.base import Stack
from gradwire_server.programs.graph import Machine, Node


def gradient_call(op: str, tensors: dict[str, Node | None], **params: Hashable) -> list[Node]:
    given = {name: node for name in RULES[op].tensors if (node := tensors.get(name)) is not None}
    plan = plan_call(op, tuple((name, node.shape, node.dtype) for name, node in given.items()), tuple(params.items()))
    explain = OPS[op].explain
    return next(iter(given.values())).graph.emit(
        functools.partial(_run, plan),
        [given[name] for name in plan.read],
        plan.results,
        workspace=plan.input_bytes + layout_of(plan).count * layout_of(plan).item_workspace,
        explain=functools.partial(explain, plan) if explain else None,
    )


def _run(plan: Plan, machine: Machine, *arrays: Stack) -> list[Stack]:
    layout, by_name = layout_of(plan), dict(zip(plan.read, arrays, strict=True))
    if layout.order is not None:
        by_name["x"] = by_name["x"].transpose(layout.order)
    inputs: list[Stack | None] = []
    for name, item in zip(layout.names, layout.signature.inputs, strict=True):
        if item is None:
            inputs.append(None)
        else:
            array = by_name[name] if by_name[name].flags.c_contiguous else machine.primitives.copy(by_name[name])
            inputs.append(array.reshape((layout.count, *item.shape)).view(item.dtype))

    outputs = machine.gradient(layout.signature, layout.count, inputs)
    for index, spec in enumerate(plan.results):
        order = layout.order or tuple(range(len(spec.shape)))
        permuted = outputs[index].view(spec.dtype).reshape(tuple(spec.shape[axis] for axis in order))
        outputs[index] = permuted.transpose(tuple(np.argsort(order).tolist()))
    return outputs
