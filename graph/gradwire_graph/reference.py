"""Evaluates a graph op by op, with NumPy. It is the oracle that the compiler is tested against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire_graph.graph import Function, Node, expand, transformed
from gradwire_graph.ops import OPS
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError


def evaluable(function: Function) -> Function:
    """With its body in place of each op that NumPy cannot evaluate at once."""
    return transformed(function, {name: [expand] for name, op in OPS.items() if not hasattr(op, "evaluate")})


def evaluate(
    function: Function, arrays: Sequence[Array], routines: Mapping[str, Callable[..., Any]] | None = None
) -> list[Array]:
    """The outputs. `routines` stand in for the `evaluate` of some ops, by name; each takes the op and its inputs."""
    if not all(hasattr(step[0].op, "evaluate") for step in function.steps):
        function = evaluable(function)
    values: dict[Node, Array] = dict(zip(function.inputs, arrays, strict=True))
    last_use = {node: step for step in function.steps for node in step[0].inputs}
    with np.errstate(all="ignore"):
        for step in function.steps:
            op, inputs = step[0].op, step[0].inputs
            if any(node.spec.size for node in step):
                try:
                    results = (routines or {}).get(op.name, type(op).evaluate)(op, *[values[node] for node in inputs])
                except GradwireError as error:
                    error._step = step[0].origin + 1
                    raise
            else:
                results = tuple(np.zeros(node.shape) for node in step)
            for node, result in zip(step, results if isinstance(results, tuple) else (results,), strict=True):
                values[node] = np.asarray(result, node.dtype)
            for node in inputs:
                if last_use[node] is step and node not in function.outputs:
                    values.pop(node, None)
    return [values[node] for node in function.outputs]
