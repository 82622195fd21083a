"""Ops, to and from the name and attributes of a step. An op's fields say which attributes it has, and their types."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gradwire_graph.checks import MAX_RANK, Shape
from gradwire_graph.graph import Op
from gradwire_graph.subgraph import Subgraph
from gradwire_graph.transforms import OPS
from gradwire_proto import codec, fields, framing
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError, TooLargeError, UnsupportedError
from gradwire_proto.v1 import graph_pb2

# For each type that an op's field may have, the case of Attribute.value that carries it.
_CASES: dict[Any, str] = {
    int: "integer",
    Shape: "integers",
    Shape | None: "integers",
    bool: "flag",
    DType: "dtype",
    bytes: "data",
    str: "word",
    tuple[str, ...]: "words",
    Subgraph: "subgraph",
    Subgraph | None: "subgraph",
}
_WORD = re.compile(r"\w{1,64}", re.ASCII)


class _Field(NamedTuple):
    case: str
    required: bool


def _fields_of(kind: type[Op]) -> dict[str, _Field]:
    declared = dataclasses.fields(kind)  # type: ignore[arg-type]
    required = {field.name for field in declared if field.default is dataclasses.MISSING}
    return {name: _Field(_CASES[type_], name in required) for name, type_ in kind.attributes().items()}


# The attributes of each op that may come over the wire.
_PUBLIC = {name: _fields_of(kind) for name, kind in sorted(OPS.items()) if kind.public}


def describe_ops() -> list[graph_pb2.GraphOpInfo]:
    return [
        graph_pb2.GraphOpInfo(
            name=name,
            arguments=-1 if OPS[name].arity is None else OPS[name].arity,
            attributes=[
                graph_pb2.AttributeInfo(name=attribute, type=field.case, required=field.required)
                for attribute, field in declared.items()
            ],
        )
        for name, declared in _PUBLIC.items()
    ]


def write_op(op: Op, write_subgraph: Callable[[Subgraph], bytes]) -> bytes:
    """A serialised GraphStep with no arguments."""
    pieces = [_write_name(op.name)]
    for name, (case, _) in _PUBLIC[op.name].items():
        if case == "subgraph":
            if getattr(op, name) is None:
                continue
            subgraph = write_subgraph(getattr(op, name))
            attribute = graph_pb2.Attribute(name=name).SerializeToString()
            attribute += framing.header(graph_pb2.Attribute.SUBGRAPH_FIELD_NUMBER, len(subgraph)) + subgraph
            pieces += framing.header(graph_pb2.GraphStep.ATTRIBUTES_FIELD_NUMBER, len(attribute)), attribute
        else:
            write = _write_attribute if case == "data" else _write_short_attribute
            pieces.append(write(name, case, getattr(op, name)))
    return b"".join(pieces)


@functools.cache
def _write_name(name: str) -> bytes:
    return graph_pb2.GraphStep(op=name).SerializeToString()


def _write_attribute(name: str, case: str, value: Any) -> bytes:
    step = graph_pb2.GraphStep()
    attribute = step.attributes.add(name=name)
    if isinstance(value, tuple):
        getattr(attribute, case).SetInParent()
        getattr(attribute, case).values.extend(value)
    else:
        setattr(attribute, case, codec.DTYPE_CODES[value] if case == "dtype" else value)
    return step.SerializeToString()


# No value is longer than a shape, so this stays within a few megabytes.
_write_short_attribute = functools.lru_cache(maxsize=4096)(_write_attribute)


def read_op(step: graph_pb2.GraphStep, read_subgraph: Callable[[graph_pb2.Subgraph], Subgraph]) -> Op:
    """The attributes' names and types are checked here, and their values by the op, once it has its inputs."""
    fields.refuse_unknown("it", step)
    if not step.op:
        raise InvalidArgumentError("it has no op")
    if step.op not in _PUBLIC:
        raise UnsupportedError(f"the server has no such op: {fields.NEWER}")
    declared, values = _PUBLIC[step.op], {}
    for attribute in step.attributes:
        name = attribute.name
        if name not in declared:
            raise UnsupportedError(f"it has an unknown attribute, {printable(name)}: {fields.NEWER}")
        if name in values:
            raise InvalidArgumentError(f"it has the attribute {name} twice")
        value = _read_value(name, declared[name].case, attribute)
        values[name] = read_subgraph(value) if declared[name].case == "subgraph" else value
    for name, field in declared.items():
        if field.required and name not in values:
            raise InvalidArgumentError(f"its attribute {name} is missing")
    return OPS[step.op](**values)


def printable(name: str) -> str:
    """A name from a request, if it is fit to repeat in an error."""
    return name if _WORD.fullmatch(name) else "unknown"


def _read_value(name: str, case: str, attribute: graph_pb2.Attribute) -> Any:
    fields.refuse_unknown(name, attribute)
    if (given := attribute.WhichOneof("value")) != case:
        raise InvalidArgumentError(f"{name} is given as {given or 'nothing'}; expected {case}")
    value = getattr(attribute, case)
    if case == "dtype":
        return fields.read_dtype(name, value)
    if case in ("integers", "words"):
        fields.refuse_unknown(name, value)
        if len(value.values) > MAX_RANK:
            raise TooLargeError(f"{name} has {len(value.values)} values; the limit is {MAX_RANK}")
        value = tuple(value.values[:])
    if case in ("word", "words") and not all(map(_WORD.fullmatch, [value] if case == "word" else value)):
        raise InvalidArgumentError(f"{name} may hold only short names of letters, digits and underscores")
    return value
