"""Programs, to and from their messages."""

from gradwire_graph.rules.program import OP, Program, Step, at_step, input_name
from gradwire_proto import codec, fields
from gradwire_proto.errors import GradwireError, InvalidArgumentError, TooLargeError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import program_pb2


class StepAllowance:
    """How many more steps one message may bring. Checking them takes time, so this is asked first."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def take(self, message: program_pb2.ValueAndGrad) -> None:
        # A step of many arguments counts for several, and so do many inputs.
        count = max(len(message.steps), len(message.inputs))
        if count <= self._left:
            count = max(count, sum(len(step.arguments) for step in message.steps) // 4)
        if count > self._left:
            shared = "" if self._left == self._limit else ", for all the programs of a message"
            raise TooLargeError(
                f"{OP}: the program has {count:,} steps or inputs; "
                f"the server's limit is {self._limit:,}{shared} (--max-program-steps)"
            )
        self._left -= count


def write_program(program: Program) -> program_pb2.ValueAndGrad:
    """Without the contents of its inputs."""
    message = program_pb2.ValueAndGrad(inputs=map(codec.write_spec, program.inputs), loss=program.loss, wrt=program.wrt)
    for step in program.steps:
        options = getattr(message.steps.add(arguments=step.arguments), step.op)
        options.SetInParent()
        fields.write_params(options, step.options)
    return message


def read_program(message: program_pb2.ValueAndGrad) -> Program:
    inputs = [
        Spec(*fields.read_shape_and_dtype(f"{OP}: {input_name(index)}", tensor))
        for index, tensor in enumerate(message.inputs)
    ]
    steps = []
    for index, step in enumerate(message.steps):
        try:
            steps.append(_read_step(step))
        except GradwireError as error:
            raise at_step(error, index, step.WhichOneof("op") or "unknown") from None
    return Program(tuple(inputs), tuple(steps), message.loss, tuple(message.wrt))


def _read_step(message: program_pb2.Step) -> Step:
    fields.refuse_unknown("it", message)
    if (op := message.WhichOneof("op")) is None:
        raise InvalidArgumentError("it has no op")
    options = getattr(message, op)
    fields.refuse_unknown("its message", options)
    names = [field.name for field in options.DESCRIPTOR.fields]
    return Step(op, tuple(message.arguments), tuple((name, fields.read_param(name, name, options)) for name in names))
