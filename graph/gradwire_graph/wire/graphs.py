"""Graphs, to and from their messages."""

import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

from google.protobuf.message import DecodeError

from gradwire_graph import failures
from gradwire_graph.checks import check_tensor
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.loss import input_name
from gradwire_graph.subgraph import MAX_DEPTH, HigherOrder, Subgraph
from gradwire_graph.wire.attributes import printable, read_op, write_op
from gradwire_proto import codec, fields, framing
from gradwire_proto.errors import InvalidArgumentError, TooLargeError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import graph_pb2, tensor_pb2

# A step has about this many fields at most, as `framing.count_fields` counts them.
_FIELDS_PER_STEP = 32
# Parsed, two bytes can take a hundred, so a message larger than this has its fields counted first.
_UNCOUNTED_BYTES = 4 << 20
_VALUE_BYTES = 4  # of a value's number


class GraphWriter:
    """Serialises a Graph by hand, since building its message would take longer than tracing it."""

    def __init__(self, inputs: int) -> None:
        self._values = inputs
        self._pieces: list[bytes] = []
        self._packers: dict[tuple[Op, int], tuple[bytes, Callable[..., bytes]]] = {}

    def add(self, op: Op, arguments: Sequence[int], results: int = 1) -> int:
        """Returns the number of the step's first result."""
        key = op, len(arguments)
        start, pack = self._packers.get(key) or self._packers.setdefault(key, _packer(*key))
        self._pieces += start, pack(*arguments)
        self._values += results
        return self._values - results

    def add_steps(self, steps: Sequence[Step], numbers: dict[Node, int]) -> None:
        """`numbers` has those of the nodes that the steps start from, and gains those of their results."""
        number_of = numbers.__getitem__
        for step in steps:
            number = self.add(step[0].op, [*map(number_of, step[0].inputs)], len(step))
            for node in step:
                numbers[node] = number
                number += 1

    def finish(self, outputs: Sequence[int]) -> bytes:
        return b"".join([*self._pieces, graph_pb2.Graph(outputs=outputs).SerializeToString()])


def _packer(op: Op, arguments: int) -> tuple[bytes, Callable[..., bytes]]:
    """All of a step that comes before its arguments, and the function that writes those."""
    start, length = write_op(op, _write_subgraph), arguments * _VALUE_BYTES
    if arguments:
        start += framing.header(graph_pb2.GraphStep.ARGUMENTS_FIELD_NUMBER, length)
    opening = framing.header(graph_pb2.Graph.STEPS_FIELD_NUMBER, len(start) + length)
    return opening + start, struct.Struct(f"<{arguments}I").pack


def _write_subgraph(subgraph: Subgraph) -> bytes:
    function = subgraph.function
    writer, numbers = GraphWriter(len(function.inputs)), {node: index for index, node in enumerate(function.inputs)}
    writer.add_steps(function.steps, numbers)
    graph = writer.finish([numbers[node] for node in function.outputs])
    inputs = graph_pb2.Subgraph(inputs=map(codec.write_spec, subgraph.inputs)).SerializeToString()
    return inputs + framing.header(graph_pb2.Subgraph.GRAPH_FIELD_NUMBER, len(graph)) + graph


def origins_of(steps: Sequence[Step]) -> list[int]:
    """In the order in which a reader counts steps: each comes before those of its subgraphs."""
    origins = []
    for step in steps:
        origins.append(step[0].origin)
        if isinstance(op := step[0].op, HigherOrder):
            for subgraph in op.subgraphs().values():
                origins += origins_of(subgraph.function.steps)
    return origins


class StepAllowance:
    """How many more steps one message may bring. Checking them takes time, so this is asked first."""

    def __init__(self, limit: int) -> None:
        self.limit = self._left = limit

    def take(self, steps: Sequence[Any], others: int) -> None:
        """A program counts for the most of its steps, its `others` such as inputs, and a quarter of its arguments."""
        count = max(len(steps), others)
        if count <= self._left:  # or else even counting the arguments would take too long
            count = max(count, sum(len(step.arguments) for step in steps) // 4)
        if count > self._left:
            raise self.exceeded_by(count)
        self._left -= count

    def exceeded_by(self, count: int) -> TooLargeError:
        shared = "" if self._left == self.limit else ", for all the programs of a message"
        return TooLargeError(
            f"the program has {count:,} steps or inputs; "
            f"the server's limit is {self.limit:,}{shared} (--max-program-steps)"
        )


class GraphReader:
    """Builds a function from steps that name their values by number. It is a context manager, as its graph is."""

    def __init__(self, inputs: Sequence[Spec], step_names: list[str]) -> None:
        for index, spec in enumerate(inputs):
            check_tensor(input_name(index), spec, required=True)
        self.graph = Graph()
        self.values = [self.graph.input(spec) for spec in inputs]
        self.graph.origin = -1
        self.step_names = step_names  # a node's origin is an index into these
        self.rank = 0  # the most dimensions of any value, once it has finished

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.graph.__exit__(kind, error, traceback)

    def begin_step(self, name: str) -> None:
        self.graph.origin = len(self.step_names)
        self.step_names.append(sys.intern(name))

    def arguments(self, numbers: Sequence[int]) -> tuple[Node, ...]:
        for number in numbers:
            if number >= len(self.values):
                raise InvalidArgumentError(f"it refers to value {number}, but only {len(self.values)} come before it")
        return tuple([self.values[number] for number in numbers])

    def finish(self, outputs: Sequence[int]) -> Function:
        self.graph.origin = -1  # an error from here on is no step's
        for number in outputs:
            if number >= len(self.values):
                raise InvalidArgumentError(f"an output is value {number}, but there are only {len(self.values)}")
        self.rank = max([self.rank, *[len(node.shape) for node in self.values]])
        return self.graph.finish([self.values[number] for number in outputs], keep=failures.can_fail)


def read_graph(data: bytes, reader: GraphReader, allowance: StepAllowance) -> Function:
    """From a serialised Graph that any client has sent."""
    return failures.prepared(_read(_parse(data, allowance.limit), reader, allowance, depth=0))


def _read(message: graph_pb2.Graph, reader: GraphReader, allowance: StepAllowance, depth: int) -> Function:
    def read_subgraph(subgraph: graph_pb2.Subgraph) -> Subgraph:
        if depth == MAX_DEPTH:
            raise TooLargeError(f"subgraphs may be nested only {MAX_DEPTH} deep")
        fields.refuse_unknown("its subgraph", subgraph)
        if len(subgraph.inputs) > allowance.limit:
            raise allowance.exceeded_by(len(subgraph.inputs))
        with GraphReader(read_specs(subgraph.inputs), reader.step_names) as inner:
            function = _read(subgraph.graph, inner, allowance, depth + 1)
        reader.rank = max(reader.rank, inner.rank)
        return Subgraph(function)

    fields.refuse_unknown("the graph", message)
    allowance.take(message.steps, max(len(reader.values), len(message.outputs)))
    # Most steps differ from an earlier one only in their arguments.
    ops: dict[bytes, Op] = {}
    for step in message.steps:
        arguments = step.arguments[:]
        step.ClearField("arguments")
        op = ops.get(key := step.SerializeToString())
        reader.begin_step(op.name if op else printable(step.op))
        if op is None:
            op = read_op(step, read_subgraph)
            if not isinstance(op, HigherOrder):  # the steps of a subgraph must be counted each time
                ops[key] = op
        reader.values += reader.graph.add(op, reader.arguments(arguments))
    return reader.finish(message.outputs)


def read_specs(inputs: Sequence[tensor_pb2.Tensor]) -> list[Spec]:
    return [Spec(*fields.read_shape_and_dtype(input_name(index), each)) for index, each in enumerate(inputs)]


def _parse(data: bytes, max_steps: int) -> graph_pb2.Graph:
    most = _FIELDS_PER_STEP * max_steps
    if len(data) > _UNCOUNTED_BYTES and framing.count_fields(data, graph_pb2.Graph.DESCRIPTOR, most) > most:
        raise TooLargeError(
            f"the graph has more than {most:,} fields, {_FIELDS_PER_STEP} for each step that "
            "the server's limit allows (--max-program-steps)"
        )
    try:
        return graph_pb2.Graph.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArgumentError("encoded_graph is not a valid Graph") from None
