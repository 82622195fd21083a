"""Calls of `value_and_grad` and `evaluate`, to and from their messages."""

import copy
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire_graph.graph import Function
from gradwire_graph.guards import Guards
from gradwire_graph.loss import EVALUATE, OP, check_loss, in_program, input_name
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire import calls
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph, read_specs
from gradwire_proto import codec, fields, framing
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import GradwireError, InvalidArgumentError, UnsupportedError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2, service_pb2

DIGEST_BYTES = 32

# The fields of Evaluate are some of these, with the same numbers.
_Message = program_pb2.ValueAndGrad
_INPUTS = _Message.INPUTS_FIELD_NUMBER
_RESERVED_FIELDS = 2, 3  # `steps` and `loss`, which ValueAndGrad once had in place of a graph
_GUARDS = {guards.value: guards for guards in Guards if guards != Guards.SIDES}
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
    plan: TracedPlan, arrays: Mapping[str, Array], keys: Mapping[str, bytes], *, chunked: bool, with_graph: bool
) -> bytes:
    """A serialised Call with no timeout. An input that has a key need not be among the `arrays`."""
    frames, pieces = _frames(plan), list[bytes]()
    for name, spec, header, key_header in frames.inputs:
        if name not in arrays:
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


def write_by_digest(plan: TracedPlan, arrays: Mapping[str, Array] | None, keys: Mapping[str, bytes]) -> bytes:
    """The usual call, which names its graph and its held inputs. Without `arrays`, the others are marked as chunked."""
    frames = _frames(plan)
    pieces: list[bytes] = []
    for name, spec, header, key_header in frames.inputs:
        if name in keys:
            pieces += key_header, keys[name]
        elif arrays is None:
            pieces.append(_chunked_input(spec))
        else:
            pieces += header, arrays[name].tobytes()
    pieces.append(frames.by_digest)
    message = b"".join(pieces)
    return framing.header(_FIELD_NUMBERS[plan.op], len(message)) + message


def pieces_by_digest(plan: Plan, keys: Mapping[str, bytes], message: Any) -> list[bytes | str]:
    """What `write_by_digest` joins to name a message's graph, with a name in place of each inline input's contents."""
    pieces: list[bytes | str] = []
    for name, spec in plan.specs.items():
        pieces += (_key_header(spec), keys[name]) if name in keys else (framing.tensor_header(_INPUTS, spec), name)
    wrt = message.wrt if plan.op == OP else ()
    pieces.append(_Message(wrt=wrt, guards=message.guards, graph_digest=message.graph_digest).SerializeToString())
    length = sum([len(piece) if isinstance(piece, bytes) else plan.specs[piece].nbytes for piece in pieces])
    return [framing.header(_FIELD_NUMBERS[plan.op], length), *pieces]


class CheckedLoss(NamedTuple):
    function: Function
    wrt: tuple[int, ...]
    step_names: list[str]  # by the origin of a node
    rank: int  # the most dimensions of any value


class LossCall:
    """A call from any client, taken apart just far enough to look up its program. That is quick, unlike `check`.

    It takes the inputs' contents and the graph out of the message, and leaves the graph's digest there.
    """

    def __init__(self, call: service_pb2.Call, allowance: StepAllowance) -> None:
        self.op = op = OP if call.HasField(OP) else EVALUATE
        message = getattr(call, op)
        fields.refuse_unknown(f"{op}: the call", call)
        if op == OP and fields.unknown_field(message) in _RESERVED_FIELDS:
            raise UnsupportedError(
                f"{op}: the server no longer takes a loss as `steps` and `loss`; upgrade the client, or send a `graph`"
            )
        fields.refuse_unknown(f"{op}: its message", message)
        if (count := len(message.inputs)) > allowance.limit:
            raise in_program(allowance.exceeded_by(count), op)
        self.timeout, self._timed, self._profiled = call.timeout_seconds, call.report_timing, call.report_profile
        calls.check_timeout(op, self.timeout)
        if message.guards not in _GUARDS:
            raise UnsupportedError(f"{op}: guards has the unknown value {message.guards}: {fields.NEWER}")
        self.guards = _GUARDS[message.guards]
        self._allowance = allowance
        self._contents: dict[str, Contents] = {}
        self._chunked: list[str] = []
        self._keys: dict[str, bytes] = {}
        self._take_contents(message)
        self._graph = _take_graph(op, message)
        self.digest = message.graph_digest
        self._outline = message.SerializeToString()
        # Calls with equal keys differ only in their inputs' contents, and so run the same program.
        self.key = digest_of(op.encode() + self._outline)

    @property
    def has_program(self) -> bool:
        """Whether the call brings its graph, and not only the graph's digest."""
        return self._graph is not None

    @property
    def program_bytes(self) -> int:
        return len(self._outline) + len(self._graph or b"")

    @property
    def inline_bytes(self) -> int:
        return sum(map(len, self._contents.values()))

    def with_guards(self, guards: Guards) -> "LossCall":
        """The same program, without the contents of its inputs."""
        message, other = _Message.FromString(self._outline), copy.copy(self)
        message.guards = other.guards = guards  # type: ignore[assignment]
        other._outline, other._contents, other._keys = message.SerializeToString(), {}, {}
        other._allowance = StepAllowance(self._allowance.limit)
        other.key = digest_of(self.op.encode() + other._outline)
        return other

    def check(self) -> CheckedLoss:
        """Reads the program, in time proportional to its length."""
        assert self._graph is not None
        # However often it is read, its steps count against its message only once.
        allowance, self._allowance = self._allowance, StepAllowance(self._allowance.limit)
        message, step_names = _Message.FromString(self._outline), list[str]()
        try:
            with GraphReader(read_specs(message.inputs), step_names) as reader:
                function = read_graph(self._graph, reader, allowance)
            if self.op == OP:
                check_loss(function, message.wrt)
            elif not function.outputs:
                raise InvalidArgumentError("the graph has no outputs")
        except GradwireError as error:
            raise in_program(error, self.op, step_names) from None
        return CheckedLoss(function, tuple(message.wrt), step_names, reader.rank)

    def received(self, plan: Plan) -> calls.Received:
        """Checks the inputs' contents against the plan of the call's program."""
        chunked = set(self._chunked)
        for name, spec in plan.specs.items():
            if name in self._contents or (spec.size == 0 and name not in chunked):
                if len(self._contents.setdefault(name, b"")) != spec.nbytes:
                    raise calls.wrong_length(self.op, name, spec, self._contents[name])
            elif name not in chunked and name not in self._keys:
                raise calls.no_data(self.op, name, spec)
        return calls.Received(
            plan, self._contents, tuple(self._chunked), self._keys, self.timeout, self._timed, profiled=self._profiled
        )

    def _take_contents(self, message: program_pb2.ValueAndGrad) -> None:
        for index, tensor in enumerate(message.inputs):
            name, case = input_name(index), tensor.WhichOneof("contents")
            if case == "data":
                self._contents[name] = tensor.data
            elif tensor.chunked:
                self._chunked.append(name)
            if case:
                tensor.ClearField(case)
            if tensor.cache_key:
                self._keys[name], tensor.cache_key = calls.read_key(self.op, name, tensor), b""


def _take_graph(op: str, message: program_pb2.ValueAndGrad) -> bytes | None:
    """Leaves the digest in its place."""
    case = message.WhichOneof("function")
    if case is None:
        raise InvalidArgumentError(f"{op}: it has no graph")
    if case == "graph_digest":
        if (length := len(message.graph_digest)) != DIGEST_BYTES:
            raise InvalidArgumentError(f"{op}: graph_digest has {length} bytes; expected {DIGEST_BYTES}")
        return None
    graph = message.graph.SerializeToString() if case == "graph" else message.encoded_graph
    message.graph_digest = digest_of(graph)
    return graph
