"""Results that stay on a server: how a call refers to them, what it still sends back, and the call that fetches them.

All that changes from one step of a loop to the next is in `Call.names`. So the rest of the message repeats, and a
server checks it only once, however many results it refers to.
"""

import dataclasses
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import TypeVar

from gradwire_graph.loss import plan_program
from gradwire_graph.plans import Plan
from gradwire_proto import codec, framing
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2, service_pb2, tensor_pb2

FETCH = "fetch"
NAME_BYTES = 16
MAX_FETCHED = 2048  # results in one fetch

# A HeldResult has two fields of four bytes, each after its tag.
_FIELDS = struct.Struct("<BIBI")
_CALL_TAG = tensor_pb2.HeldResult.CALL_FIELD_NUMBER << 3 | 5
_POSITION_TAG = tensor_pb2.HeldResult.POSITION_FIELD_NUMBER << 3 | 5

_Plan = TypeVar("_Plan", bound=Plan)


def reference(call: int, position: int) -> bytes:
    """A serialised HeldResult. All have one length, so the bytes before them can be prepared."""
    return _FIELDS.pack(_CALL_TAG, call, _POSITION_TAG, position)


def before_reference(field: int, spec: Spec) -> bytes:
    """What comes before a reference, to make its tensor the value of a field."""
    start = codec.write_spec(spec).SerializeToString()
    start += framing.header(tensor_pb2.Tensor.HELD_RESULT_FIELD_NUMBER, _FIELDS.size)
    return framing.header(field, len(start) + _FIELDS.size) + start


def sent_part(plan: _Plan, hold: tuple[int, ...]) -> _Plan:
    """The plan as a reply must follow it, without the results that are held."""
    # Only the latest is kept, or a client could fill a server's memory with variants.
    known: tuple[tuple[int, ...], _Plan] | None = plan.notes.get(sent_part)
    if known is None or known[0] != hold:
        _check_positions(plan, hold)
        held = set(hold)
        results = tuple([spec for position, spec in enumerate(plan.results) if position not in held])
        sent = dataclasses.replace(plan, results=results, result_bytes=sum([spec.nbytes for spec in results]), notes={})
        known = plan.notes[sent_part] = hold, sent
    return known[1]


def plan_fetch(specs: Sequence[Spec]) -> Plan:
    rank = max([len(spec.shape) for spec in specs])
    # Its inputs and its results are the same memory.
    return dataclasses.replace(plan_program(Plan, FETCH, specs, specs, 0, rank), input_bytes=0)


def write_fetch(plan: Plan, references: Mapping[str, bytes]) -> bytes:
    """A serialised Call with no timeout and no names."""
    field = program_pb2.Fetch.INPUTS_FIELD_NUMBER
    message = b"".join([before_reference(field, spec) + references[name] for name, spec in plan.specs.items()])
    return framing.header(service_pb2.Call.FETCH_FIELD_NUMBER, len(message)) + message


def _check_positions(plan: Plan, hold: Sequence[int]) -> None:
    for before, position in itertools.pairwise((-1, *hold, len(plan.results))):
        if position <= before:
            raise InvalidArgumentError(
                f"{plan.op}: hold must list positions from 0 to {len(plan.results) - 1}, each once and in order"
            )
