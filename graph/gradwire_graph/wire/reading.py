"""Reads a Call from any client.

A call's inline contents, its names and its timeout are taken out of its message first. What is left is its form, which
repeats from call to call, and so is checked only once.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gradwire_graph.checks import check_tensor
from gradwire_graph.guards import Guards
from gradwire_graph.loss import EVALUATE, OP, in_program, input_name
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, plan_call
from gradwire_graph.wire.calls import KEY_BYTES, given_tensors
from gradwire_graph.wire.graphs import StepAllowance, read_specs
from gradwire_graph.wire.held_results import FETCH, MAX_FETCHED, NAME_BYTES, plan_fetch
from gradwire_graph.wire.losses import DIGEST_BYTES, digest_of
from gradwire_graph.wire.sources import FetchSource, GradientSource, LossSource, Source
from gradwire_proto import fields
from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError, UnsupportedError
from gradwire_proto.v1 import service_pb2, tensor_pb2

_GUARDS = {guards.value: guards for guards in Guards if guards != Guards.SIDES}
_RESERVED_FIELDS = 2, 3  # `steps` and `loss`, which ValueAndGrad once had in place of a graph
# Many short forms are remembered and a few long ones, which keeps them all within about 100 MiB.
_MAX_SHORT_FORM_BYTES, _SHORT_FORMS = 1024, 2048
_MAX_LONG_FORM_BYTES, _LONG_FORMS = 64 << 10, 16


class Form(NamedTuple):
    """What a call says, apart from its inline contents, its names and its timeout."""

    source: Source
    inline: tuple[str, ...]
    chunked: tuple[str, ...]  # the tensors that are to follow, in order
    absent: tuple[str, ...]  # the tensors that are neither, and are no held results
    keys: Mapping[str, bytes]  # of held tensors: to store if their contents come, else to look up
    references: Mapping[str, tuple[int, int]]  # to held results: the index of a name in `reads`, and a position
    hold: tuple[int, ...]
    timed: bool
    profiled: bool


class Names(NamedTuple):
    """As in the schema."""

    name: bytes = b""
    reads: Sequence[bytes] = ()
    releases: Sequence[tuple[bytes, Sequence[int]]] = ()
    server_id: bytes = b""


NO_NAMES = Names()


class Incoming(NamedTuple):
    form: Form
    contents: dict[str, Contents]  # of the tensors that came inline
    timeout: float  # zero for none
    names: Names

    def check_contents(self, plan: Plan) -> None:
        """A loss has a plan only once its program has been found."""
        form, contents, specs = self.form, self.contents, plan.specs
        for name in form.inline:
            if (length := len(contents.setdefault(name, b""))) != (spec := specs[name]).nbytes:
                raise InvalidArgumentError(
                    f"{plan.op}: {name} has {length} bytes of data; expected {spec.nbytes}, "
                    f"for shape {spec.shape} and dtype {spec.dtype}"
                )
        for name in form.absent:
            if not specs[name].size:
                contents[name] = b""
            elif name not in form.keys and name in plan.read:
                raise InvalidArgumentError(
                    f"{plan.op}: {name} has no data; expected {specs[name].nbytes} bytes, as its values are read"
                )


def read_call(call: service_pb2.Call, allowance: StepAllowance) -> Incoming:
    """It empties the message of its contents, its names and any graph."""
    op: Any = call.WhichOneof("op")
    if op is None:
        raise _no_op(call)
    message, graph = getattr(call, op), None
    contents: dict[str, Contents] = {}
    if op in GRADIENTS:
        for name in GRADIENTS[op].tensors:
            tensor = getattr(message, name)
            if data := tensor.data:
                contents[name], tensor.data = data, b""
    else:
        if (count := len(inputs := message.inputs)) > allowance.limit:
            raise in_program(allowance.exceeded_by(count), op)
        if op == FETCH and count > MAX_FETCHED:
            raise TooLargeError(f"{op}: it has {count:,} inputs; the limit is {MAX_FETCHED:,}")
        for index, tensor in enumerate(inputs):
            if data := tensor.data:
                contents[input_name(index)], tensor.data = data, b""
        graph = None if op == FETCH else _take_graph(message)

    names = _take_names(op, call) if call.HasField("names") else NO_NAMES
    timeout, call.timeout_seconds = call.timeout_seconds, 0
    if len(rest := call.SerializeToString()) <= _MAX_SHORT_FORM_BYTES:
        form = _short_form(rest)
    else:
        form = _long_form(rest) if len(rest) <= _MAX_LONG_FORM_BYTES else _form_of(call)
    if form.hold:
        _checked_name(op, names.name)
    if not timeout >= 0:
        raise InvalidArgumentError(f"{op}: timeout_seconds is {timeout}; expected zero or more")
    if graph is not None:
        named = form.source
        assert isinstance(named, LossSource)
        form = form._replace(source=LossSource(op, named.outline, named.digest, named.guards, graph, allowance))
    return Incoming(form, contents, timeout, names)


def read_releases(where: str, releases: Iterable[service_pb2.ReleasedResults]) -> list[tuple[bytes, Sequence[int]]]:
    found: list[tuple[bytes, Sequence[int]]] = []
    for release in releases:
        fields.refuse_unknown(f"{where}: a release", release)
        found.append((_checked_name(where, release.name), release.positions[:]))
    return found


def _take_names(op: str, call: service_pb2.Call) -> Names:
    message = call.names
    fields.refuse_unknown(f"{op}: names", message)
    reads = [_checked_name(op, name) for name in message.reads]
    names = Names(message.name, reads, read_releases(op, message.releases), message.server_id)
    call.ClearField("names")
    return names


def _checked_name(where: str, name: bytes) -> bytes:
    if len(name) != NAME_BYTES:
        raise InvalidArgumentError(f"{where}: the name of a call has {len(name)} bytes; expected {NAME_BYTES}")
    return name


def _take_graph(message: Any) -> bytes | None:
    """Leaves the digest in its place."""
    case = message.WhichOneof("function")
    if case in (None, "graph_digest"):
        return None
    graph: bytes = message.graph.SerializeToString() if case == "graph" else message.encoded_graph
    message.graph_digest = digest_of(graph)
    return graph


def _parsed_form(serialised: bytes) -> Form:
    return _form_of(service_pb2.Call.FromString(serialised))


_short_form = functools.lru_cache(_SHORT_FORMS)(_parsed_form)
_long_form = functools.lru_cache(_LONG_FORMS)(_parsed_form)


def _form_of(call: service_pb2.Call) -> Form:
    op: Any = call.WhichOneof("op")
    message = getattr(call, op)
    fields.refuse_unknown(f"{op}: the call", call)
    if op == OP and fields.unknown_field(message) in _RESERVED_FIELDS:
        raise UnsupportedError(
            f"{op}: the server no longer takes a loss as `steps` and `loss`; upgrade the client, or send a `graph`"
        )
    fields.refuse_unknown(f"{op}: its message", message)

    is_gradient = op in GRADIENTS
    tensors = given_tensors(op, message) if is_gradient else _numbered(message.inputs)
    inline = tuple([name for name, tensor in tensors.items() if tensor.HasField("data")])
    chunked = tuple([name for name, tensor in tensors.items() if tensor.chunked])
    references = {name: _reference_of(op, name, x) for name, x in tensors.items() if x.HasField("held_result")}
    given = {*inline, *chunked, *references}
    absent = tuple([name for name in tensors if name not in given])
    keys = {name: _key_of(op, name, tensor) for name, tensor in tensors.items() if tensor.cache_key}
    source: Source
    if is_gradient:
        source = _gradient_source(op, message, tensors)
        keys = {name: key for name, key in keys.items() if name in source.plan.read}
        references = {name: each for name, each in references.items() if name in source.plan.read}
    elif op == FETCH:
        source = _fetch_source(message, len(references))
    else:
        source = _loss_source(op, message)
    if (hold := tuple(call.hold)) and not isinstance(source, LossSource):
        raise InvalidArgumentError(f"{op}: only {OP} and {EVALUATE} can hold their results")
    return Form(source, inline, chunked, absent, keys, references, hold, call.report_timing, call.report_profile)


def _gradient_source(op: str, message: Any, tensors: Mapping[str, tensor_pb2.Tensor]) -> GradientSource:
    specs = tuple((name, *fields.read_shape_and_dtype(f"{op}: {name}", each)) for name, each in tensors.items())
    params = tuple((name, fields.read_param(f"{op}: {name}", name, message)) for name in GRADIENTS[op].params)
    return GradientSource(op, plan_call(op, specs, params))


def _fetch_source(message: Any, references: int) -> FetchSource:
    if not 0 < references == len(message.inputs):
        raise InvalidArgumentError(f"{FETCH}: expected one or more inputs, each with a held_result")
    try:
        for index, spec in enumerate(specs := read_specs(message.inputs)):
            check_tensor(input_name(index), spec, required=True)
    except GradwireError as error:
        raise in_program(error, FETCH) from None
    return FetchSource(FETCH, plan_fetch(specs))


def _loss_source(op: str, message: Any) -> LossSource:
    if message.guards not in _GUARDS:
        raise UnsupportedError(f"{op}: guards has the unknown value {message.guards}: {fields.NEWER}")
    if not message.HasField("graph_digest"):
        raise InvalidArgumentError(f"{op}: it has no graph")
    if (length := len(message.graph_digest)) != DIGEST_BYTES:
        raise InvalidArgumentError(f"{op}: graph_digest has {length} bytes; expected {DIGEST_BYTES}")
    for tensor in message.inputs:
        tensor.ClearField("contents")
        tensor.ClearField("cache_key")
    return LossSource(op, message.SerializeToString(), message.graph_digest, _GUARDS[message.guards])


def _numbered(tensors: Iterable[tensor_pb2.Tensor]) -> dict[str, tensor_pb2.Tensor]:
    return {input_name(index): tensor for index, tensor in enumerate(tensors)}


def _key_of(op: str, name: str, tensor: tensor_pb2.Tensor) -> bytes:
    if len(key := tensor.cache_key) != KEY_BYTES:
        raise InvalidArgumentError(f"{op}: {name} has a cache_key of {len(key)} bytes; expected {KEY_BYTES}")
    return key


def _reference_of(op: str, name: str, tensor: tensor_pb2.Tensor) -> tuple[int, int]:
    if tensor.cache_key:
        raise InvalidArgumentError(f"{op}: {name} has both a held_result and a cache_key")
    fields.refuse_unknown(f"{op}: the held_result of {name}", result := tensor.held_result)
    return result.call, result.position


def _no_op(call: service_pb2.Call) -> Exception:
    known = ", ".join([*GRADIENTS, OP, EVALUATE, FETCH])
    if (number := fields.unknown_field(call)) is not None:
        return UnsupportedError(f"unknown op (field {number} of Call): {fields.NEWER}, which has {known}")
    return InvalidArgumentError(f"the call has no op; expected one of {known}")
