"""Evaluates a graph op by op, with NumPy. It is the oracle that the compiler is tested against."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradwire_graph.failures.as_nan import evaluate_check, gives_nan
from gradwire_graph.graph import Function, Node, Op, Step, expand, transformed
from gradwire_graph.ops import OPS
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_graph.transforms import Transform, expanded
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError

# These stand in for the `evaluate` of some ops, by name. Each takes the op and its inputs.
Routines: TypeAlias = Mapping[str, Callable[..., Any]]
# What evaluates a step, the step, and the values that nothing reads after it.
_Task: TypeAlias = tuple[Callable[..., Any], Step, set[Node]]

# An array that depends on no input is computed once and kept, if it has at most this many elements.
_MAX_KEPT = 256


def evaluable(function: Function) -> Function:
    """With its body in place of each op that NumPy cannot evaluate at once."""
    if any(isinstance(op, Transform) for op in every_op(function)):
        function = expanded(function)
    return transformed(function, {name: [expand] for name, op in OPS.items() if not hasattr(op, "evaluate")})


def evaluate(function: Function, arrays: Sequence[Array], routines: Routines | None = None) -> list[Array]:
    return Evaluator(function, routines)(arrays)


class Evaluator:
    """Gives a function's outputs from its inputs. Making one does the work that every evaluation would repeat."""

    def __init__(self, function: Function, routines: Routines | None = None) -> None:
        if gives_nan(function):
            routines = {**(routines or {}), "checked": evaluate_check}
        if not all(hasattr(step[0].op, "evaluate") for step in function.steps):
            function = evaluable(function)
        self._inputs, self._outputs = function.inputs, function.outputs
        self._constants: dict[Node, Array] = {}
        self._tasks: list[_Task] = []
        last_use = {node: step for step in function.steps for node in step[0].inputs}
        for step in function.steps:
            op, inputs = step[0].op, step[0].inputs
            routine = (routines or {}).get(op.name, type(op).evaluate)
            if isinstance(op, HigherOrder):
                evaluators = [Evaluator(each.function, routines) for each in op.subgraphs().values()]
                routine = functools.partial(_with_evaluators, evaluators)
            finished = {node for node in inputs if last_use[node] is step and node not in function.outputs}
            if not any(node.spec.size for node in step):
                self._constants.update({node: np.zeros(node.shape, node.dtype) for node in step})
            elif all(node in self._constants for node in inputs) and step[0].spec.size <= _MAX_KEPT:
                _run([(routine, step, set())], self._constants)
            else:
                self._tasks.append((routine, step, finished))
        read = {node for _, step, _ in self._tasks for node in step[0].inputs}.union(function.outputs)
        self._constants = {node: array for node, array in self._constants.items() if node in read}

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        values = self._constants | dict(zip(self._inputs, arrays, strict=True))
        _run(self._tasks, values)
        return [values[node] for node in self._outputs]


def _with_evaluators(evaluators: list[Evaluator], op: Op, *arrays: Array) -> Any:
    return op.evaluate(*evaluators, *arrays)


def _run(tasks: Sequence[_Task], values: dict[Node, Array]) -> None:
    with np.errstate(all="ignore"):
        for routine, step, finished in tasks:
            first = step[0]
            try:
                results = routine(first.op, *[values[node] for node in first.inputs])
            except GradwireError as error:
                error._step = error._step or first.origin + 1
                raise
            if isinstance(results, tuple):
                values.update({node: np.asarray(each, node.dtype) for node, each in zip(step, results, strict=True)})
            else:
                values[first] = np.asarray(results, first.dtype)
            del results
            for node in finished:
                del values[node]
