"""Protobuf's framing, written by hand around tensor contents.

The bytes are ordinary messages, which any protobuf library reads. But a library copies a `bytes` field on
the way into a message and again on the way out, and for small calls building the message is most of the cost.
"""

import contextlib
import functools
import struct
from typing import Any

from google.protobuf.message import Message

from gradwire_proto import codec
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

TIMEOUT = struct.Struct("<d")

_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_TIMEOUT_TAG = bytes([service_pb2.Call.TIMEOUT_SECONDS_FIELD_NUMBER << 3 | 1])


@functools.lru_cache(maxsize=4096)
def header(field: int, length: int) -> bytes:
    """What comes before `length` bytes that are the value of a field."""
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(length)


def embed(field: int, message: Message) -> bytes:
    data = message.SerializeToString()
    return header(field, len(data)) + data


def call_header(field: int, length: int, timeout: float) -> bytes:
    """What comes before a serialised Call of this length, to make it the value of a field and to give it a timeout."""
    return before_timeout(field, length) + TIMEOUT.pack(timeout)


@functools.lru_cache(maxsize=4096)
def before_timeout(field: int, length: int) -> bytes:
    """The part of `call_header` that calls of one length share."""
    return header(field, len(_TIMEOUT_TAG) + TIMEOUT.size + length) + _TIMEOUT_TAG


@functools.lru_cache(maxsize=4096)
def tensor_header(field: int, spec: Spec) -> bytes:
    """What comes before a tensor's contents, to make the tensor the value of a field."""
    start = codec.write_spec(spec).SerializeToString() + header(tensor_pb2.Tensor.DATA_FIELD_NUMBER, spec.nbytes)
    return header(field, len(start) + spec.nbytes) + start


def count_fields(data: bytes, kind: Any, most: int) -> int:
    """How many fields a message with the descriptor `kind` has at all depths, counted until there are over `most`.

    A packed list counts as one for each byte. The count stops at anything malformed, as a parser would.
    """
    count, at, inside = 0, 0, [(kind, len(data))]
    with contextlib.suppress(IndexError):
        while count <= most:
            while at >= inside[-1][1]:
                inside.pop()
            tag, at = _read_varint(data, at)
            count += 1
            if tag & 7 == _LENGTH_DELIMITED:
                length, at = _read_varint(data, at)
                field = inside[-1][0].fields_by_number.get(tag >> 3)
                if field is not None and field.message_type is not None:
                    inside.append((field.message_type, at + length))
                    continue
                if field is not None and field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                    count += length
                at += length
            else:
                at = _read_varint(data, at)[1] if tag & 7 == 0 else at + _FIXED_BYTES.get(tag & 7, 0)
    return count


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            break
    return value, at


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
