"""Calls of `value_and_grad` and `evaluate`, as a client writes them."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire_graph.loss import EVALUATE, OP
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire import calls
from gradwire_graph.wire.held_results import before_reference
from gradwire_proto import codec, framing
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2, service_pb2

DIGEST_BYTES = 32

# The fields of Evaluate are some of these, with the same numbers.
_Message = program_pb2.ValueAndGrad
_INPUTS = _Message.INPUTS_FIELD_NUMBER
_FIELD_NUMBERS = {OP: service_pb2.Call.VALUE_AND_GRAD_FIELD_NUMBER, EVALUATE: service_pb2.Call.EVALUATE_FIELD_NUMBER}


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedPlan(Plan):
    """A loss as the client sends it."""

    graph: bytes  # serialised
    digest: bytes
    wrt: tuple[int, ...]


class _Frames(NamedTuple):
    inputs: list[tuple[str, Spec, bytes, bytes]]  # each with what comes before its inline contents, or before its key
    by_digest: bytes  # the rest of a message that names its graph
    key: bytes


@once_per_plan
def _frames(plan: Plan) -> _Frames:
    assert isinstance(plan, TracedPlan)
    inputs = [
        (name, spec, framing.tensor_header(_INPUTS, spec), _key_header(spec)) for name, spec in plan.specs.items()
    ]
    by_digest = _rest(plan, graph_digest=plan.digest)
    headers = b"".join([header for _, _, header, _ in inputs])
    return _Frames(inputs, by_digest, digest_of(plan.op.encode() + headers + by_digest))


@once_per_plan
def _reference_headers(plan: Plan) -> dict[str, bytes]:
    return {name: _reference_header(spec) for name, spec in plan.specs.items()}


@functools.lru_cache(maxsize=1024)
def _reference_header(spec: Spec) -> bytes:
    return before_reference(_INPUTS, spec)


def _rest(plan: TracedPlan, **graph: Any) -> bytes:
    return _Message(wrt=plan.wrt, **graph).SerializeToString()


@functools.lru_cache(maxsize=1024)
def _key_header(spec: Spec) -> bytes:
    tensor = codec.write_spec(spec)
    tensor.cache_key = bytes(calls.KEY_BYTES)  # which is its last field
    return framing.embed(_INPUTS, tensor)[: -calls.KEY_BYTES]


@functools.lru_cache(maxsize=1024)
def _chunked_input(spec: Spec) -> bytes:
    tensor = codec.write_spec(spec)
    tensor.chunked = True
    return framing.embed(_INPUTS, tensor)


def program_key(plan: TracedPlan) -> bytes:
    """Stands for all that a server compiles a program from: the call, the graph, the inputs' specs and `wrt`."""
    return _frames(plan).key


def write_loss(
    plan: TracedPlan,
    arrays: Mapping[str, Array],
    keys: Mapping[str, bytes],
    references: Mapping[str, bytes],
    *,
    chunked: bool,
    with_graph: bool,
) -> bytes:
    """A serialised Call with no timeout. An input that has a key or a reference need not be among the `arrays`."""
    frames, pieces = _frames(plan), list[bytes]()
    reference_headers = _reference_headers(plan) if references else {}
    for name, spec, header, key_header in frames.inputs:
        if name in references:
            pieces += reference_headers[name], references[name]
        elif name not in arrays:
            pieces += key_header, keys[name]
        elif name in keys or chunked:
            tensor = codec.write_spec(spec)
            calls.write_contents(tensor, arrays[name], keys.get(name, b""), chunked=chunked)
            pieces.append(framing.embed(_INPUTS, tensor))
        else:
            pieces += header, arrays[name].tobytes()
    if with_graph:
        pieces.append(_rest(plan, encoded_graph=plan.graph))
    else:
        pieces.append(frames.by_digest)
    return b"".join([framing.header(_FIELD_NUMBERS[plan.op], sum(map(len, pieces))), *pieces])


def write_by_digest(
    plan: TracedPlan, arrays: Mapping[str, Array] | None, keys: Mapping[str, bytes], references: Mapping[str, bytes]
) -> bytes:
    """The usual call, which names its graph and its held inputs. Without `arrays`, the others are marked as chunked."""
    frames = _frames(plan)
    pieces: list[bytes] = []
    reference_headers = _reference_headers(plan) if references else {}
    for name, spec, header, key_header in frames.inputs:
        if name in references:
            pieces += reference_headers[name], references[name]
        elif name in keys:
            pieces += key_header, keys[name]
        elif arrays is None:
            pieces.append(_chunked_input(spec))
        else:
            pieces += header, arrays[name].tobytes()
    pieces.append(frames.by_digest)
    message = b"".join(pieces)
    return framing.header(_FIELD_NUMBERS[plan.op], len(message)) + message
