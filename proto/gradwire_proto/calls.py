"""Calls, to and from their messages. No op is named here: its rule lists its fields."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from gradwire_proto import codec, framing
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import InvalidArgumentError, UnsupportedError
from gradwire_proto.rules import RULES, Argument, plan_call
from gradwire_proto.rules.base import Plan
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

_NEWER = "the client may be newer than the server"


class Received(NamedTuple):
    """A valid call, as the server sees it."""

    plan: Plan
    contents: dict[str, Contents]  # of the tensors that came inline
    chunked: tuple[str, ...]  # the tensors that are to follow, in order
    timeout: float  # zero for none
    timed: bool


def write_call(plan: Plan, arrays: Mapping[str, Array] | None, *, timed: bool = False) -> bytes:
    """A serialised Call with no timeout. Without `arrays`, the tensors that it reads are marked as chunked."""
    start, inline = _frame(plan, arrays is None, timed)
    pieces = [start]
    if arrays is not None:
        for name, header in inline:
            pieces += header, arrays[name].tobytes()
    return b"".join(pieces)


@functools.lru_cache(maxsize=4096)
def _frame(plan: Plan, chunked: bool, timed: bool) -> tuple[bytes, list[tuple[str, bytes]]]:
    """All of a call but its inline tensors, which come last, and what goes before the contents of each."""
    message = type(getattr(service_pb2.Call(), plan.op))()
    fields, inline = message.DESCRIPTOR.fields_by_name, []
    for name, spec in plan.specs.items():
        if name in plan.read and not chunked:
            inline.append((name, framing.tensor_header(fields[name].number, spec)))
        else:
            getattr(message, name).CopyFrom(codec.write_spec(spec))
            if name in plan.read:
                getattr(message, name).chunked = True
    for name, value in plan.params.items():
        if isinstance(value, tuple):
            getattr(message, name).extend(value)
        elif enum := fields[name].enum_type:
            setattr(message, name, enum.values_by_name[f"{enum.name}_{value}".upper()].number)
        else:
            setattr(message, name, value)
    rest = message.SerializeToString()
    length = len(rest) + sum(len(header) + plan.specs[name].nbytes for name, header in inline)
    opening = framing.header(service_pb2.Call.DESCRIPTOR.fields_by_name[plan.op].number, length)
    return service_pb2.Call(report_timing=timed).SerializeToString() + opening + rest, inline


def read_call(call: service_pb2.Call) -> Received:
    """Check a call from any client, and take its tensors' contents out of the message."""
    op, timeout = call.WhichOneof("op"), call.timeout_seconds
    contents: dict[str, Contents] = {}
    if op is not None:
        message = getattr(call, op)
        for name in RULES[op].tensors:
            tensor = getattr(message, name)
            if data := tensor.data:
                contents[name], tensor.data = data, b""
    # What is left, unknown fields included, repeats from call to call, and so is checked only once.
    call.timeout_seconds = 0
    plan, inline, chunked, timed = _read_form(call.SerializeToString())
    if not timeout >= 0:
        raise InvalidArgumentError(f"{op}: timeout_seconds is {timeout}; expected zero or more")
    for name, spec in inline:
        if (length := len(contents.setdefault(name, b""))) != spec.nbytes:
            raise InvalidArgumentError(
                f"{op}: {name} has {length} bytes of data; expected {spec.nbytes}, "
                f"for shape {spec.shape} and dtype {spec.dtype}"
            )
    return Received(plan, contents, chunked, timeout, timed)


@functools.lru_cache(maxsize=4096)
def _read_form(form: bytes) -> tuple[Plan, list[tuple[str, Spec]], tuple[str, ...], bool]:
    call = service_pb2.Call.FromString(form)
    op = call.WhichOneof("op")
    if op is None:
        known = ", ".join(RULES)
        if (number := unknown_field(call)) is not None:
            raise UnsupportedError(f"unknown op (field {number} of Call): {_NEWER}, which has {known}")
        raise InvalidArgumentError(f"the call has no op; expected one of {known}")
    rule, message = RULES[op], getattr(call, op)
    _refuse_unknown(op, "the call", call)
    _refuse_unknown(op, "its message", message)

    tensors = {name: getattr(message, name) for name in rule.tensors if message.HasField(name)}
    plan = plan_call(
        op,
        tuple(_read_argument(op, name, tensor) for name, tensor in tensors.items()),
        tuple((name, _read_param(op, name, message)) for name in rule.params),
    )
    inline, chunked = [], []
    for name, tensor in tensors.items():
        spec = plan.specs[name]
        if tensor.chunked:
            chunked.append(name)
        elif tensor.HasField("data") or spec.size == 0:
            inline.append((name, spec))
        elif name in plan.read:
            raise InvalidArgumentError(
                f"{op}: {name} has no data; expected {spec.nbytes} bytes, as its values are read"
            )
    return plan, inline, tuple(chunked), call.report_timing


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
