"""What a server compiles a call's program from: a gradient's op, or the graph of a loss. A fetch has none."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from gradwire_graph.graph import Function
from gradwire_graph.guards import Guards
from gradwire_graph.loss import OP, check_loss, in_program
from gradwire_graph.plans import Plan
from gradwire_graph.wire.graphs import GraphReader, StepAllowance, read_graph, read_specs
from gradwire_graph.wire.losses import digest_of
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.v1 import program_pb2


class GradientSource(NamedTuple):
    op: str
    plan: Plan


class FetchSource(NamedTuple):
    op: str
    plan: Plan


class CheckedLoss(NamedTuple):
    function: Function
    wrt: tuple[int, ...]
    step_names: list[str]  # by the origin of a node
    rank: int  # the most dimensions of any value


@dataclass(eq=False)
class LossSource:
    """It is known just well enough to look up its program. That is quick, unlike `check`."""

    op: str
    outline: bytes  # its message, with the specs alone of its inputs, and the digest in place of its graph
    digest: bytes
    guards: Guards
    graph: bytes | None = None  # serialised, if the call brought it
    allowance: StepAllowance | None = None  # of the message that brought it

    def __post_init__(self) -> None:
        # Calls with equal keys differ only in their inputs' contents, and so run the same program.
        self.key = digest_of(self.op.encode() + self.outline)

    @property
    def nbytes(self) -> int:
        return len(self.outline) + len(self.graph or b"")

    def with_guards(self, guards: Guards) -> "LossSource":
        message = program_pb2.ValueAndGrad.FromString(self.outline)
        message.guards = guards  # type: ignore[assignment]
        allowance = self.allowance and StepAllowance(self.allowance.limit)
        return replace(self, outline=message.SerializeToString(), guards=guards, allowance=allowance)

    def check(self) -> CheckedLoss:
        """Reads the program, in time proportional to its length."""
        assert self.graph is not None
        assert self.allowance is not None
        # However often it is read, its steps count against its message only once.
        allowance, self.allowance = self.allowance, StepAllowance(self.allowance.limit)
        # The fields of Evaluate are some of these, with the same numbers.
        message, step_names = program_pb2.ValueAndGrad.FromString(self.outline), list[str]()
        try:
            with GraphReader(read_specs(message.inputs), step_names) as reader:
                function = read_graph(self.graph, reader, allowance)
            if self.op == OP:
                check_loss(function, message.wrt)
            elif not function.outputs:
                raise InvalidArgumentError("the graph has no outputs")
        except GradwireError as error:
            raise in_program(error, self.op, step_names) from None
        return CheckedLoss(function, tuple(message.wrt), step_names, reader.rank)


Source: TypeAlias = GradientSource | LossSource | FetchSource
