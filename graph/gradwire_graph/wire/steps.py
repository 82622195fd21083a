"""The older form of a loss, a list of Step messages, as a graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire_graph.checks import Shape, check_dtype, check_tensor
from gradwire_graph.graph import Function, Graph, Node, Step
from gradwire_graph.ops import OPS, reductions, sources
from gradwire_graph.wire.graphs import GraphReader, StepAllowance
from gradwire_proto import fields
from gradwire_proto.dtypes import BOOL
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2

_Inputs = tuple[Node, ...]


def read_steps(message: program_pb2.ValueAndGrad, reader: GraphReader, allowance: StepAllowance) -> Function:
    allowance.take(message.steps, len(message.inputs))
    for step in message.steps:
        reader.begin_step(step.WhichOneof("op") or "unknown")
        case, options = _read_options(step)
        reader.step_names[-1] = options.get("function") or options.get("kind") or case
        build = _TRANSLATIONS.get(case) or functools.partial(_same_op, case)
        reader.values += build(reader.graph, reader.arguments(step.arguments), **options)
    return reader.finish([message.loss], "the loss")


def _read_options(step: program_pb2.Step) -> tuple[str, dict[str, Any]]:
    fields.refuse_unknown("it", step)
    if (case := step.WhichOneof("op")) is None:
        raise InvalidArgumentError("it has no op")
    options = getattr(step, case)
    fields.refuse_unknown("its message", options)
    return case, {field.name: fields.read_param(field.name, field.name, options) for field in options.DESCRIPTOR.fields}


def _same_op(name: str, graph: Graph, inputs: _Inputs, **options: Any) -> Step:
    return graph.add(OPS[name](**options), inputs)


def _elementwise(graph: Graph, inputs: _Inputs, function: str) -> Step:
    return _same_op(function, graph, inputs)


def _cast(graph: Graph, inputs: _Inputs, dtype: str) -> Step:
    return _same_op("cast", graph, inputs, dtype=np.dtype(dtype))


def _band(graph: Graph, inputs: _Inputs, rows: int, columns: int, first: int, last: int) -> Step:
    _check_arity(inputs, 0)
    check_tensor("the result", Spec((rows, columns), BOOL), required=True)
    return (sources.band(graph, rows, columns, first, last),)


def _reduce(graph: Graph, inputs: _Inputs, kind: str, axes: Shape) -> Step:
    _check_arity(inputs, 1)
    name, (x,) = {"amax": "max", "amin": "min"}.get(kind, kind), inputs
    op: Any = OPS[name]
    check_dtype("x", x.spec, op.takes)
    axes = reductions.sorted_axes(x.shape, axes)
    if name in ("max", "min"):
        reductions.check_not_empty(kind, x.shape, axes)
    return graph.add(op(axes), inputs)


def _check_arity(inputs: _Inputs, arity: int) -> None:
    if len(inputs) != arity:
        raise InvalidArgumentError(f"it has {len(inputs)} arguments; expected {arity}")


# Every other case of Step.op has the name and the attributes of an op.
_TRANSLATIONS: dict[str, Callable[..., Step]] = {
    "elementwise": _elementwise,
    "cast": _cast,
    "band": _band,
    "reduce": _reduce,
}
