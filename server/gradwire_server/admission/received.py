"""A call that the server has read and checked, and has a program for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradwire_graph.plans import Plan
from gradwire_graph.wire.reading import NO_NAMES, Form, Incoming, Names
from gradwire_proto.dtypes import Contents
from gradwire_server.backends.base import HeldTensor
from gradwire_server.engine.compiled import Compiled


@dataclass(slots=True)
class Received:
    form: Form
    plan: Plan
    compiled: Compiled | None  # a fetch needs none, and nor does a call with no items
    contents: dict[str, Contents]  # of the tensors that have come
    chunked: tuple[str, ...]  # the tensors that are yet to follow, in order
    timeout: float  # zero for none
    held: Mapping[str, HeldTensor]  # what the server has found for the form's keys and references
    sent: Plan  # its plan, with only the results that go back
    names: Names = NO_NAMES
    compile_seconds: float = 0.0
    destinations: Sequence[memoryview] = ()  # where its results must go, if they are not to be sent

    @property
    def keys(self) -> Mapping[str, bytes]:
        return self.form.keys

    def with_contents_of(self, other: Incoming) -> "Received":
        """Another call of the same form."""
        other.check_contents(self.plan)
        return Received(
            self.form, self.plan, self.compiled, other.contents, self.chunked, other.timeout, self.held, self.sent
        )
