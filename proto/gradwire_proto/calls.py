"""Calls, to and from their messages. No op is named here: its rule lists its fields."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from gradwire_proto import codec
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import InvalidArgumentError, UnsupportedError
from gradwire_proto.rules import RULES, Argument, plan_call
from gradwire_proto.rules.base import Plan
from gradwire_proto.v1 import service_pb2, tensor_pb2

_NEWER = "the client may be newer than the server"


class Received(NamedTuple):
    """A valid call, as the server sees it."""

    plan: Plan
    arrays: dict[str, Array]  # the tensors that came inline
    chunked: list[str]  # the tensors that are to follow, in order
    timeout: float  # zero for none


def write_call(plan: Plan, arrays: Mapping[str, Array] | None) -> service_pb2.Call:
    """The message for a call. Without `arrays`, the tensors that it reads are marked as chunked."""
    call = service_pb2.Call()
    call.CopyFrom(_template(plan))
    message = getattr(call, plan.op)
    for name in plan.read:
        if arrays is None:
            getattr(message, name).chunked = True
        else:
            getattr(message, name).data = arrays[name].tobytes()
    return call


@functools.lru_cache(maxsize=4096)
def _template(plan: Plan) -> service_pb2.Call:
    call = service_pb2.Call()
    message = getattr(call, plan.op)
    for name, spec in plan.specs.items():
        codec.write_spec(getattr(message, name), spec)
    for name, value in plan.params.items():
        if isinstance(value, tuple):
            getattr(message, name).extend(value)
        elif enum := message.DESCRIPTOR.fields_by_name[name].enum_type:
            setattr(message, name, enum.values_by_name[f"{enum.name}_{value}".upper()].number)
        else:
            setattr(message, name, value)
    return call


def read_call(call: service_pb2.Call) -> Received:
    """Check a call from any client, and view its tensors."""
    op = call.WhichOneof("op")
    if op is None:
        known = ", ".join(RULES)
        if (number := unknown_field(call)) is not None:
            raise UnsupportedError(f"unknown op (field {number} of Call): {_NEWER}, which has {known}")
        raise InvalidArgumentError(f"the call has no op; expected one of {known}")
    rule, message = RULES[op], getattr(call, op)
    _refuse_unknown(op, "the call", call)
    _refuse_unknown(op, "its message", message)
    if not call.timeout_seconds >= 0:
        raise InvalidArgumentError(f"{op}: timeout_seconds is {call.timeout_seconds}; expected zero or more")

    tensors = {name: getattr(message, name) for name in rule.tensors if message.HasField(name)}
    plan = plan_call(
        op,
        tuple([_read_argument(op, name, tensor) for name, tensor in tensors.items()]),
        tuple([(name, _read_param(op, name, message)) for name in rule.params]),
    )

    arrays, chunked = {}, []
    for name, tensor in tensors.items():
        spec = plan.specs[name]
        if tensor.HasField("data"):
            arrays[name] = codec.read_array(tensor.data, spec, f"{op}: {name}")
        elif tensor.chunked:
            chunked.append(name)
        elif spec.size == 0:
            arrays[name] = np.empty(spec.shape, spec.dtype)
        elif name in plan.read:
            raise InvalidArgumentError(
                f"{op}: {name} has no data; expected {spec.nbytes} bytes, as its values are read"
            )
    return Received(plan, arrays, chunked, call.timeout_seconds)


def unknown_field(message: Message) -> int | None:
    """The number of a field of `message` that this schema lacks. It does not look into submessages."""
    fields = UnknownFieldSet(message)
    return int(fields[0].field_number) if len(fields) else None


def _refuse_unknown(op: str, where: str, message: Message) -> None:
    if (number := unknown_field(message)) is not None:
        raise UnsupportedError(f"{op}: {where} has an unknown field, number {number}: {_NEWER}")


def _read_argument(op: str, name: str, tensor: tensor_pb2.Tensor) -> Argument:
    _refuse_unknown(op, name, tensor)
    dtype = codec.DTYPES_BY_CODE.get(tensor.dtype)
    if dtype is None:
        if tensor.dtype == tensor_pb2.DTYPE_UNSPECIFIED:
            raise InvalidArgumentError(f"{op}: {name} has no dtype")
        raise UnsupportedError(f"{op}: {name} has an unknown dtype, number {tensor.dtype}: {_NEWER}")
    return name, tuple(tensor.dims[:]), dtype


def _read_param(op: str, name: str, message: Any) -> Hashable:
    value = getattr(message, name)
    if not isinstance(value, int | float):
        return tuple(value)
    enum: EnumDescriptor | None = message.DESCRIPTOR.fields_by_name[name].enum_type
    if enum is None:
        return value
    if value == 0:
        raise InvalidArgumentError(f"{op}: {name} is missing")
    if value not in enum.values_by_number:
        raise UnsupportedError(f"{op}: {name} has an unknown value, number {value}: {_NEWER}")
    return str(enum.values_by_number[int(value)].name).removeprefix(f"{enum.name.upper()}_").lower()
