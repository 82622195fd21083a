"""A message's fields, to and from plain values. Whatever the schema lacks is refused."""

from collections.abc import Hashable, Iterable
from typing import Any

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from gradwire_proto import codec
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError, UnsupportedError
from gradwire_proto.v1 import tensor_pb2

NEWER = "the client may be newer than the server"


def unknown_field(message: Message) -> int | None:
    """The number of a field of `message` that this schema lacks. It does not look into submessages."""
    fields = UnknownFieldSet(message)
    return int(fields[0].field_number) if len(fields) else None


def refuse_unknown(where: str, message: Message) -> None:
    if (number := unknown_field(message)) is not None:
        raise UnsupportedError(f"{where} has an unknown field, number {number}: {NEWER}")


def read_shape_and_dtype(where: str, tensor: tensor_pb2.Tensor) -> tuple[tuple[int, ...], DType]:
    refuse_unknown(where, tensor)
    return tuple(tensor.dims[:]), read_dtype(where, tensor.dtype)


def read_dtype(where: str, code: int) -> DType:
    if code == tensor_pb2.DTYPE_UNSPECIFIED:
        raise InvalidArgumentError(f"{where} has no dtype")
    if code not in codec.DTYPES_BY_CODE:
        raise UnsupportedError(f"{where} has an unknown dtype, number {code}: {NEWER}")
    return codec.DTYPES_BY_CODE[code]


def read_param(where: str, name: str, message: Any) -> Hashable:
    """A list becomes a tuple, and an enum's value its name, in lower case and without the prefix."""
    value = getattr(message, name)
    if not isinstance(value, int | float):
        return tuple(value)
    enum: EnumDescriptor | None = message.DESCRIPTOR.fields_by_name[name].enum_type
    if enum is None:
        return value
    if value == 0:
        raise InvalidArgumentError(f"{where} is missing")
    if value not in enum.values_by_number:
        raise UnsupportedError(f"{where} has an unknown value, number {value}: {NEWER}")
    return str(enum.values_by_number[int(value)].name).removeprefix(f"{enum.name.upper()}_").lower()


def write_params(message: Any, params: Iterable[tuple[str, Any]]) -> None:
    for name, value in params:
        if isinstance(value, tuple):
            getattr(message, name).extend(value)
        elif enum := message.DESCRIPTOR.fields_by_name[name].enum_type:
            setattr(message, name, enum.values_by_name[f"{enum.name}_{value}".upper()].number)
        else:
            setattr(message, name, value)
