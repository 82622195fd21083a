"""Calls of single gradients, to and from their messages. No gradient is named here: its rule lists its fields."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gradwire_graph import loss
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, once_per_plan, plan_call
from gradwire_proto import codec, fields, framing
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import InvalidArgumentError, UnsupportedError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

KEY_BYTES = 16
# The metadata by which a client names itself, and says that its keys are digests.
HOLDER_KEY = "gradwire-holder"


class Received(NamedTuple):
    """A valid call, as the server sees it."""

    plan: Plan
    contents: dict[str, Contents]  # of the tensors that came inline
    chunked: tuple[str, ...]  # the tensors that are to follow, in order
    keys: Mapping[str, bytes]  # of held tensors: to store if their contents come, else to look up
    timeout: float  # zero for none
    timed: bool
    held: Mapping[str, Any] = MappingProxyType({})  # for the server to fill: what it found for those keys
    profiled: bool = False
    compile_seconds: float = 0.0
    destinations: Sequence[memoryview] = ()  # where its results must go, if they are not to be sent


class _Form(NamedTuple):
    """What a call says, apart from its inline contents and its timeout."""

    plan: Plan
    inline: list[tuple[str, Spec]]
    chunked: tuple[str, ...]
    keys: dict[str, bytes]
    timed: bool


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


def write_with_keys(plan: Plan, arrays: Mapping[str, Array], keys: Mapping[str, bytes], *, chunked: bool) -> bytes:
    """As `write_call`, but slower, for a call with held tensors. Those need not be among the `arrays`."""
    call = service_pb2.Call.FromString(_bare_call(plan))
    for name, tensor in _tensors(plan.op, getattr(call, plan.op)).items():
        write_contents(tensor, arrays.get(name), keys.get(name, b""), chunked=chunked)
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
    length = sum(map(len, headers)) + plan.result_bytes
    return [framing.header(service_pb2.ComputeResponse.RESULTS_FIELD_NUMBER, length) + headers[0], *headers[1:]]


@once_per_plan
def result_header(plan: Plan) -> bytes:
    """The header of a call's only tensor. It is empty for a call with several."""
    return b"" if len(plan.results) > 1 else result_headers(plan)[0]


@once_per_plan
def shared_reply(plan: Plan) -> bytes:
    """The ComputeResponse of a call whose results are in shared memory."""
    result = service_pb2.Result(tensors=map(codec.write_spec, plan.results))
    for tensor in result.tensors:
        tensor.chunked = True
    return service_pb2.ComputeResponse(results=[result]).SerializeToString()


def read_call(call: service_pb2.Call) -> Received:
    """Check a call from any client, and take its tensors' contents out of the message."""
    op: Any = call.WhichOneof("op")
    contents: dict[str, Contents] = {}
    if op is not None:
        message = getattr(call, op)
        for name in GRADIENTS[op].tensors:
            tensor = getattr(message, name)
            if data := tensor.data:
                contents[name], tensor.data = data, b""
    # What is left, unknown fields included, repeats from call to call, and so is checked only once.
    timeout, call.timeout_seconds = call.timeout_seconds, 0
    plan, inline, chunked, keys, timed = _read_form(call.SerializeToString())
    check_timeout(op, timeout)
    for name, spec in inline:
        if len(contents.setdefault(name, b"")) != spec.nbytes:
            raise wrong_length(op, name, spec, contents[name])
    return Received(plan, contents, chunked, keys, timeout, timed)


def check_timeout(op: str, timeout: float) -> None:
    if not timeout >= 0:
        raise InvalidArgumentError(f"{op}: timeout_seconds is {timeout}; expected zero or more")


def content_key(spec: Spec, blocks: Iterable[Contents]) -> bytes:
    """The key of a held tensor, which every process works out alike."""
    digest = hashlib.sha256(f"{spec.dtype.name}[{','.join(map(str, spec.shape))}]".encode())
    for block in blocks:
        digest.update(block)
    return digest.digest()[:KEY_BYTES]


def read_key(op: str, name: str, tensor: tensor_pb2.Tensor) -> bytes:
    """It is empty if the tensor is not held."""
    if len(key := tensor.cache_key) not in (0, KEY_BYTES):
        raise InvalidArgumentError(f"{op}: {name} has a cache_key of {len(key)} bytes; expected {KEY_BYTES}")
    return key


def wrong_length(op: str, name: str, spec: Spec, contents: Contents) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{op}: {name} has {len(contents)} bytes of data; expected {spec.nbytes}, "
        f"for shape {spec.shape} and dtype {spec.dtype}"
    )


def no_data(op: str, name: str, spec: Spec) -> InvalidArgumentError:
    return InvalidArgumentError(f"{op}: {name} has no data; expected {spec.nbytes} bytes, as its values are read")


# Only a valid call is kept, and that has a few shapes and no more, so this stays within about 20 MiB.
@functools.lru_cache(maxsize=4096)
def _read_form(form: bytes) -> _Form:
    call = service_pb2.Call.FromString(form)
    op = call.WhichOneof("op")
    if op is None:
        known = ", ".join([*GRADIENTS, loss.OP])
        if (number := fields.unknown_field(call)) is not None:
            raise UnsupportedError(f"unknown op (field {number} of Call): {fields.NEWER}, which has {known}")
        raise InvalidArgumentError(f"the call has no op; expected one of {known}")
    message = getattr(call, op)
    fields.refuse_unknown(f"{op}: the call", call)
    fields.refuse_unknown(f"{op}: its message", message)

    tensors = _tensors(op, message)
    plan = plan_call(
        op,
        tuple((name, *fields.read_shape_and_dtype(f"{op}: {name}", each)) for name, each in tensors.items()),
        tuple((name, fields.read_param(f"{op}: {name}", name, message)) for name in GRADIENTS[op].params),
    )
    inline, chunked, keys = [], [], {}
    for name, tensor in tensors.items():
        spec = plan.specs[name]
        if (key := read_key(op, name, tensor)) and name in plan.read:
            keys[name] = key
        if tensor.chunked:
            chunked.append(name)
        elif tensor.HasField("data") or spec.size == 0:
            inline.append((name, spec))
        elif name in plan.read and name not in keys:
            raise no_data(op, name, spec)
    return _Form(plan, inline, tuple(chunked), keys, call.report_timing)


def _tensors(op: str, message: Any) -> dict[str, tensor_pb2.Tensor]:
    return {name: getattr(message, name) for name in GRADIENTS[op].tensors if message.HasField(name)}
