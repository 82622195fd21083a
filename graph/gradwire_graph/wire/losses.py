"""Calls of `value_and_grad`, to and from their messages."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradwire_graph.graph import Function
from gradwire_graph.loss import OP, check_loss, input_name
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire import calls
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph
from gradwire_graph.wire.steps import read_steps
from gradwire_proto import codec, fields, framing
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2, service_pb2

DIGEST_BYTES = 32

_Message = program_pb2.ValueAndGrad


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedPlan(Plan):
    """A loss as the client sends it."""

    graph: bytes  # serialised
    digest: bytes
    wrt: tuple[int, ...]


class _Frames(NamedTuple):
    inputs: list[tuple[str, Spec, bytes]]  # each with what comes before its contents, if they are inline
    by_digest: bytes  # the rest of a message that names its graph
    key: bytes


@once_per_plan
def _frames(plan: Plan) -> _Frames:
    assert isinstance(plan, TracedPlan)
    inputs = [(name, s, framing.tensor_header(_Message.INPUTS_FIELD_NUMBER, s)) for name, s in plan.specs.items()]
    by_digest = _Message(wrt=plan.wrt, graph_digest=plan.digest).SerializeToString()
    return _Frames(inputs, by_digest, digest_of(b"".join([header for _, _, header in inputs]) + by_digest))


def program_key(plan: TracedPlan) -> bytes:
    """Stands for all that a server compiles a program from: the graph, the inputs' specs and `wrt`."""
    return _frames(plan).key


def write_loss(
    plan: TracedPlan, arrays: Mapping[str, Array], keys: Mapping[str, bytes], *, chunked: bool, with_graph: bool
) -> bytes:
    """A serialised Call with no timeout. An input that has a key need not be among the `arrays`."""
    frames, pieces = _frames(plan), []
    for name, spec, header in frames.inputs:
        if name in keys or chunked:
            tensor = codec.write_spec(spec)
            calls.write_contents(tensor, arrays.get(name), keys.get(name, b""), chunked=chunked)
            pieces.append(framing.embed(_Message.INPUTS_FIELD_NUMBER, tensor))
        else:
            pieces += header, arrays[name].tobytes()
    if with_graph:
        pieces.append(_Message(wrt=plan.wrt, encoded_graph=plan.graph).SerializeToString())
    else:
        pieces.append(frames.by_digest)
    return b"".join([framing.header(service_pb2.Call.VALUE_AND_GRAD_FIELD_NUMBER, sum(map(len, pieces))), *pieces])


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
        message = call.value_and_grad
        fields.refuse_unknown(f"{OP}: the call", call)
        fields.refuse_unknown(f"{OP}: its message", message)
        if (count := max(len(message.inputs), len(message.steps))) > allowance.limit:
            raise allowance.exceeded_by(count)
        self.timeout, self._timed = call.timeout_seconds, call.report_timing
        calls.check_timeout(OP, self.timeout)
        self._allowance = allowance
        self._contents: dict[str, Contents] = {}
        self._chunked: list[str] = []
        self._keys: dict[str, bytes] = {}
        self._take_contents(message)
        self._graph = _take_graph(message)
        self.digest = message.graph_digest  # empty for a list of steps
        self._outline = message.SerializeToString()
        # Calls with equal keys differ only in their inputs' contents, and so run the same program.
        self.key = digest_of(self._outline)

    @property
    def has_program(self) -> bool:
        """Whether the call brings its steps, and not only their digest."""
        return self._graph is not None or not self.digest

    @property
    def program_bytes(self) -> int:
        return len(self._outline) + len(self._graph or b"")

    @property
    def inline_bytes(self) -> int:
        return sum(map(len, self._contents.values()))

    def check(self) -> CheckedLoss:
        """Reads the program, in time proportional to its length."""
        # However often it is read, its steps count against its message only once.
        allowance, self._allowance = self._allowance, StepAllowance(self._allowance.limit)
        message = _Message.FromString(self._outline)
        inputs = [Spec(*fields.read_shape_and_dtype(input_name(i), each)) for i, each in enumerate(message.inputs)]
        reader = GraphReader(inputs)
        try:
            if self._graph is None:
                function = read_steps(message, reader, allowance)
            else:
                function = read_graph(self._graph, reader, allowance)
        finally:
            reader.graph.clear()
        check_loss(function, wrt := tuple(message.wrt))
        return CheckedLoss(function, wrt, reader.step_names, max(len(node.shape) for node in reader.values))

    def received(self, plan: Plan) -> calls.Received:
        """Checks the inputs' contents against the plan of the call's program."""
        chunked = set(self._chunked)
        for name, spec in plan.specs.items():
            if name in self._contents or (spec.size == 0 and name not in chunked):
                if len(self._contents.setdefault(name, b"")) != spec.nbytes:
                    raise calls.wrong_length(OP, name, spec, self._contents[name])
            elif name not in chunked and name not in self._keys:
                raise calls.no_data(OP, name, spec)
        return calls.Received(plan, self._contents, tuple(self._chunked), self._keys, self.timeout, self._timed)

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
                self._keys[name], tensor.cache_key = calls.read_key(OP, name, tensor), b""


def _take_graph(message: program_pb2.ValueAndGrad) -> bytes | None:
    """Leaves the digest in its place."""
    case = message.WhichOneof("function")
    if case is None:
        return None
    if message.steps or message.loss:
        raise InvalidArgumentError(f"{OP}: it has a {case}, so it cannot have steps or a loss as well")
    if case == "graph_digest":
        if len(message.graph_digest) != DIGEST_BYTES:
            raise InvalidArgumentError(
                f"{OP}: graph_digest has {len(message.graph_digest)} bytes; expected {DIGEST_BYTES}"
            )
        return None
    graph = message.graph.SerializeToString() if case == "graph" else message.encoded_graph
    message.graph_digest = digest_of(graph)
    return graph
