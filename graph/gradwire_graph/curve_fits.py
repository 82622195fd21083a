"""The Jacobian of a model that works element by element, and reads its few parameters one at a time.

Each parameter enters only a few of the model's terms. Columns that are taken as one batch cannot know that, and each
would carry its zeros through all the other terms.
"""

import numpy as np

from gradwire_graph import forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.shape_ops import Concatenate, Move, Slice
from gradwire_proto.spec import Spec

# Each column has code of its own, which pays only if there are few, and they are long.
_MAX_COLUMNS, _MIN_ROWS, _MAX_STEPS = 16, 4096, 256


def is_curve_fit(function: Function, variables: int, rows: int, columns: int) -> bool:
    if not (1 < columns <= _MAX_COLUMNS and rows >= _MIN_ROWS and len(function.steps) <= _MAX_STEPS):
        return False
    vectors = {node for node in function.inputs[:variables] if node.spec.size != 1}
    varying = set(function.inputs[:variables])
    for step in function.steps:
        op, inputs = step[0].op, step[0].inputs
        if not vectors.isdisjoint(inputs) and not (isinstance(op, Slice) and step[0].spec.size == 1):
            return False
        if not varying.isdisjoint(inputs):
            if not isinstance(op, Elementwise | Move):
                return False
            varying.update(step)
    return vectors.isdisjoint(function.outputs) and all(node.spec.size for node in vectors)


def stacked_columns(function: Function, variables: int, differentiated: int, inputs: Step) -> list[Node]:
    """For each of the first outputs, a matrix with its derivative by each parameter as a row."""
    graph, split = inputs[0].graph, _with_single_parameters(function, variables)
    parameters = [
        x.reshape((x.spec.size,)).part(0, at, at + 1) for x in inputs[:variables] for at in range(x.spec.size)
    ]
    columns = []
    for parameter in range(len(parameters)):
        tangents = [graph.full((1,), 1, x.dtype) if at == parameter else None for at, x in enumerate(parameters)]
        outputs, found = forward.jvp(graph, split, [*parameters, *inputs[variables:]], tangents)
        columns.append([x.reshape((x.spec.size, 1)) for x in map(or_zeros, found, outputs[:differentiated])])
    return [Concatenate(1)(*each).mT for each in zip(*columns, strict=True)]


def _with_single_parameters(function: Function, variables: int) -> Function:
    """Each element of a variable is an input of its own, of shape (1,)."""

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, Slice) and inputs[0] in elements:
            position = np.ravel_multi_index(op.starts, inputs[0].shape)
            return (elements[inputs[0]][position].reshape(op.dims),)
        return graph.add(op, inputs)

    graph = Graph()
    groups = [[graph.input(Spec((1,), x.dtype)) for _ in range(x.spec.size)] for x in function.inputs[:variables]]
    others = [graph.input(x.spec) for x in function.inputs[variables:]]
    wholes = [
        (Concatenate(0)(*group) if len(group) > 1 else group[0]).reshape(x.shape)
        for group, x in zip(groups, function.inputs, strict=False)
    ]
    elements = {whole: group for whole, group in zip(wholes, groups, strict=True) if len(group) > 1}
    return graph.finish(graph.replay(function, [*wholes, *others], add))
