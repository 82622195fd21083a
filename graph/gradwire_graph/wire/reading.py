"""Reads a Call from any client.

A call's inline contents and its timeout are taken out of its message first. What is left is its form, which repeats
from call to call, and so is checked only once.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gradwire_graph.guards import Guards
from gradwire_graph.loss import EVALUATE, OP, in_program, input_name
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, plan_call
from gradwire_graph.wire.calls import KEY_BYTES, given_tensors
from gradwire_graph.wire.graphs import StepAllowance
from gradwire_graph.wire.losses import DIGEST_BYTES, digest_of
from gradwire_graph.wire.sources import GradientSource, LossSource, Source
from gradwire_proto import fields
from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import InvalidArgumentError, UnsupportedError
from gradwire_proto.v1 import service_pb2, tensor_pb2

_GUARDS = {guards.value: guards for guards in Guards if guards != Guards.SIDES}
_RESERVED_FIELDS = 2, 3  # `steps` and `loss`, which ValueAndGrad once had in place of a graph
# Only a form this short is remembered, which keeps them all within about 30 MiB.
_MAX_KEPT_FORM_BYTES, _KEPT_FORMS = 1024, 2048


class Form(NamedTuple):
    """What a call says, apart from its inline contents and its timeout."""

    source: Source
    inline: tuple[str, ...]
    chunked: tuple[str, ...]  # the tensors that are to follow, in order
    absent: tuple[str, ...]  # the tensors that are neither
    keys: Mapping[str, bytes]  # of held tensors: to store if their contents come, else to look up
    timed: bool
    profiled: bool


class Incoming(NamedTuple):
    form: Form
    contents: dict[str, Contents]  # of the tensors that came inline
    timeout: float  # zero for none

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
    """It empties the message of its contents, and of any graph."""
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
        for index, tensor in enumerate(inputs):
            if data := tensor.data:
                contents[input_name(index)], tensor.data = data, b""
        graph = _take_graph(message)

    timeout, call.timeout_seconds = call.timeout_seconds, 0
    rest = call.SerializeToString()
    form = _remembered_form(rest) if len(rest) <= _MAX_KEPT_FORM_BYTES else _form_of(call)
    if not timeout >= 0:
        raise InvalidArgumentError(f"{op}: timeout_seconds is {timeout}; expected zero or more")
    if graph is not None:
        named = form.source
        assert isinstance(named, LossSource)
        form = form._replace(source=LossSource(op, named.outline, named.digest, named.guards, graph, allowance))
    return Incoming(form, contents, timeout)


def _take_graph(message: Any) -> bytes | None:
    """Leaves the digest in its place."""
    case = message.WhichOneof("function")
    if case in (None, "graph_digest"):
        return None
    graph: bytes = message.graph.SerializeToString() if case == "graph" else message.encoded_graph
    message.graph_digest = digest_of(graph)
    return graph


@functools.lru_cache(maxsize=_KEPT_FORMS)
def _remembered_form(serialised: bytes) -> Form:
    return _form_of(service_pb2.Call.FromString(serialised))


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
    absent = tuple([name for name, tensor in tensors.items() if not (tensor.chunked or tensor.HasField("data"))])
    keys = {name: _key_of(op, name, tensor) for name, tensor in tensors.items() if tensor.cache_key}
    source: Source
    if is_gradient:
        source = _gradient_source(op, message, tensors)
        keys = {name: key for name, key in keys.items() if name in source.plan.read}
    else:
        source = _loss_source(op, message)
    return Form(source, inline, chunked, absent, keys, call.report_timing, call.report_profile)


def _gradient_source(op: str, message: Any, tensors: Mapping[str, tensor_pb2.Tensor]) -> GradientSource:
    specs = tuple((name, *fields.read_shape_and_dtype(f"{op}: {name}", each)) for name, each in tensors.items())
    params = tuple((name, fields.read_param(f"{op}: {name}", name, message)) for name in GRADIENTS[op].params)
    return GradientSource(op, plan_call(op, specs, params))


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


def _no_op(call: service_pb2.Call) -> Exception:
    known = ", ".join([*GRADIENTS, OP, EVALUATE])
    if (number := fields.unknown_field(call)) is not None:
        return UnsupportedError(f"unknown op (field {number} of Call): {fields.NEWER}, which has {known}")
    return InvalidArgumentError(f"the call has no op; expected one of {known}")
