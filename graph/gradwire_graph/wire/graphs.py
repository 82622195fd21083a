"""Graphs, to and from their messages."""

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from gradwire_graph.checks import check_tensor
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.loss import OP, at_step, input_name
from gradwire_graph.wire.attributes import printable, read_op, write_op
from gradwire_proto import fields, framing
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import graph_pb2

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
    start, length = write_op(op), arguments * _VALUE_BYTES
    if arguments:
        start += framing.header(graph_pb2.GraphStep.ARGUMENTS_FIELD_NUMBER, length)
    opening = framing.header(graph_pb2.Graph.STEPS_FIELD_NUMBER, len(start) + length)
    return opening + start, struct.Struct(f"<{arguments}I").pack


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
            f"{OP}: the program has {count:,} steps or inputs; "
            f"the server's limit is {self.limit:,}{shared} (--max-program-steps)"
        )


class GraphReader:
    """Builds a function from steps that name their values by number."""

    def __init__(self, inputs: Sequence[Spec]) -> None:
        for index, spec in enumerate(inputs):
            check_tensor(input_name(index), spec, required=True)
        self.graph = Graph()
        self.values = [self.graph.input(spec) for spec in inputs]
        self.step_names: list[str] = []  # a node's origin is an index into these

    def add(self, name: str, arguments: Sequence[int], build: Callable[[tuple[Node, ...]], Step]) -> None:
        """Adds the results that `build` makes of the arguments. An error names the step."""
        self.graph.origin = len(self.step_names)
        self.step_names.append(sys.intern(name))
        try:
            self.values += build(tuple([self._argument(number) for number in arguments]))
        except GradwireError as error:
            raise at_step(error, len(self.step_names), name) from None

    def finish(self, outputs: Sequence[int]) -> Function:
        for number in outputs:
            if not 0 <= number < len(self.values):
                raise InvalidArgumentError(f"the loss is value {number}, but there are only {len(self.values)}")
        return self.graph.finish([self.values[number] for number in outputs])

    def _argument(self, number: int) -> Node:
        if not 0 <= number < len(self.values):
            raise InvalidArgumentError(f"it refers to value {number}, but only {len(self.values)} come before it")
        return self.values[number]


def read_graph(data: bytes, reader: GraphReader, allowance: StepAllowance) -> Function:
    """From a serialised Graph that any client has sent."""
    message = _parse(data, allowance.limit)
    allowance.take(message.steps, max(len(reader.values), len(message.outputs)))
    # Most steps differ from an earlier one only in their arguments.
    ops: dict[bytes, Op] = {}
    for number, step in enumerate(message.steps, start=1):
        arguments = step.arguments[:]
        step.ClearField("arguments")
        if (op := ops.get(key := step.SerializeToString())) is None:
            try:
                op = ops[key] = read_op(step)
            except GradwireError as error:
                raise at_step(error, number, printable(step.op)) from None
        reader.add(op.name, arguments, functools.partial(reader.graph.add, op))
    return reader.finish(message.outputs)


def _parse(data: bytes, max_steps: int) -> graph_pb2.Graph:
    most = _FIELDS_PER_STEP * max_steps
    if len(data) > _UNCOUNTED_BYTES and framing.count_fields(data, graph_pb2.Graph.DESCRIPTOR, most) > most:
        raise TooLargeError(
            f"the graph has more than {most:,} fields, {_FIELDS_PER_STEP} for each step that "
            "the server's limit allows (--max-program-steps)"
        )
    try:
        message = graph_pb2.Graph.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidArgumentError("encoded_graph is not a valid Graph") from None
    fields.refuse_unknown("the graph", message)
    return message
