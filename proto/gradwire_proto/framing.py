"""Protobuf's framing, written by hand around tensor contents.

The bytes are ordinary messages, which any protobuf library reads. But a library copies a `bytes` field on
the way into a message and again on the way out, and for small calls building the message is most of the cost.
"""

import functools
import struct

from google.protobuf.message import Message

from gradwire_proto import codec
from gradwire_proto.rules.base import Plan
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

_LENGTH_DELIMITED = 2
_TIMEOUT = struct.Struct("<Bd")
_TIMEOUT_TAG = service_pb2.Call.TIMEOUT_SECONDS_FIELD_NUMBER << 3 | 1


@functools.lru_cache(maxsize=4096)
def header(field: int, length: int) -> bytes:
    """What comes before `length` bytes that are the value of a field."""
    return _varint(field << 3 | _LENGTH_DELIMITED) + _varint(length)


def embed(field: int, message: Message) -> bytes:
    data = message.SerializeToString()
    return header(field, len(data)) + data


def call_header(field: int, call: bytes, timeout: float) -> bytes:
    """What comes before a serialised Call, to make it the value of a field and to give it a timeout."""
    return header(field, _TIMEOUT.size + len(call)) + _TIMEOUT.pack(_TIMEOUT_TAG, timeout)


def tensor_header(field: int, spec: Spec) -> bytes:
    """What comes before a tensor's contents, to make the tensor the value of a field."""
    start = codec.write_spec(spec).SerializeToString() + header(tensor_pb2.Tensor.DATA_FIELD_NUMBER, spec.nbytes)
    return header(field, len(start) + spec.nbytes) + start


@functools.lru_cache(maxsize=4096)
def result_header(plan: Plan) -> bytes:
    """What comes before the contents of a call's only tensor, to make them a result in a ComputeResponse."""
    (spec,) = plan.results
    start = tensor_header(service_pb2.Result.TENSORS_FIELD_NUMBER, spec)
    return header(service_pb2.ComputeResponse.RESULTS_FIELD_NUMBER, len(start) + spec.nbytes) + start


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
