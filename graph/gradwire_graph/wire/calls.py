"""Writes calls of single gradients, and frames results. No gradient is named here: its rule lists its fields."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_proto import codec, fields, framing
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

KEY_BYTES = 16
# The metadata by which a client names itself, and says that its keys are digests.
HOLDER_KEY = "gradwire-holder"


def write_call(plan: Plan, arrays: Mapping[str, Array] | None, *, timed: bool = False) -> bytes:
    """A serialised Call with no timeout. Without `arrays`, the tensors that it reads are marked as chunked."""
    start, inline = frame(plan, arrays is None, timed)
    pieces = [start]
    if arrays is not None:
        for name, header in inline:
            pieces += header, arrays[name].tobytes()
    return b"".join(pieces)


@functools.lru_cache(maxsize=4096)
def frame(plan: Plan, chunked: bool, timed: bool) -> tuple[bytes, list[tuple[str, bytes]]]:
    """All of a call but its inline tensors, which come last, and what goes before the contents of each."""
    message = type(getattr(service_pb2.Call(), plan.op))()
    numbers, inline = message.DESCRIPTOR.fields_by_name, []
    for name, spec in plan.specs.items():
        if name in plan.read and not chunked:
            inline.append((name, framing.tensor_header(numbers[name].number, spec)))
        else:
            getattr(message, name).CopyFrom(codec.write_spec(spec))
            if name in plan.read:
                getattr(message, name).chunked = True
    fields.write_params(message, plan.params.items())
    rest = message.SerializeToString()
    length = len(rest) + sum(len(header) + plan.specs[name].nbytes for name, header in inline)
    opening = framing.header(service_pb2.Call.DESCRIPTOR.fields_by_name[plan.op].number, length)
    return service_pb2.Call(report_timing=timed).SerializeToString() + opening + rest, inline


def reports(*, timed: bool, profiled: bool) -> bytes:
    """The fields of a Call that ask for them."""
    if not (timed or profiled):
        return b""
    return service_pb2.Call(report_timing=timed, report_profile=profiled).SerializeToString()


def write_with_keys(
    plan: Plan,
    arrays: Mapping[str, Array],
    keys: Mapping[str, bytes],
    references: Mapping[str, bytes],
    *,
    chunked: bool,
) -> bytes:
    """As `write_call`, but slower, for a call with held tensors or results. Those need not be among the `arrays`."""
    call = service_pb2.Call.FromString(_bare_call(plan))
    for name, tensor in given_tensors(plan.op, getattr(call, plan.op)).items():
        write_contents(tensor, arrays.get(name), keys.get(name, b""), chunked=chunked)
        if name in references:
            tensor.held_result.ParseFromString(references[name])
    return call.SerializeToString()


def write_contents(tensor: tensor_pb2.Tensor, array: Array | None, key: bytes, *, chunked: bool) -> None:
    tensor.cache_key = key
    if array is not None and chunked:
        tensor.chunked = True
    elif array is not None:
        tensor.data = array.tobytes()


@once_per_plan
def _bare_call(plan: Plan) -> bytes:
    call = service_pb2.Call()
    message = getattr(call, plan.op)
    for name, spec in plan.specs.items():
        getattr(message, name).CopyFrom(codec.write_spec(spec))
    fields.write_params(message, plan.params.items())
    return call.SerializeToString()


@once_per_plan
def result_headers(plan: Plan) -> list[bytes]:
    """What comes before the contents of each of a call's tensors, to make them a result in a ComputeResponse."""
    headers = [framing.tensor_header(service_pb2.Result.TENSORS_FIELD_NUMBER, spec) for spec in plan.results]
    if headers:  # a call may hold all its results
        length = sum(map(len, headers)) + plan.result_bytes
        headers[0] = framing.header(service_pb2.ComputeResponse.RESULTS_FIELD_NUMBER, length) + headers[0]
    return headers


@once_per_plan
def result_header(plan: Plan) -> bytes:
    """The header of a call's only tensor. It is empty for a call with several, or with none."""
    return result_headers(plan)[0] if len(plan.results) == 1 else b""


@once_per_plan
def shared_reply(plan: Plan) -> bytes:
    """The ComputeResponse of a call whose results are in shared memory."""
    result = service_pb2.Result(tensors=map(codec.write_spec, plan.results))
    for tensor in result.tensors:
        tensor.chunked = True
    return service_pb2.ComputeResponse(results=[result]).SerializeToString()


def content_key(spec: Spec, blocks: Iterable[Contents]) -> bytes:
    """The key of a held tensor, which every process works out alike."""
    digest = hashlib.sha256(f"{spec.dtype.name}[{','.join(map(str, spec.shape))}]".encode())
    for block in blocks:
        digest.update(block)
    return digest.digest()[:KEY_BYTES]


def given_tensors(op: str, message: Any) -> dict[str, tensor_pb2.Tensor]:
    return {name: getattr(message, name) for name in GRADIENTS[op].tensors if message.HasField(name)}
