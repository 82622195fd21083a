"""The record of one run of a loss: its graph, what each input stands for, and the user's line for each step."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.places import Place, at_user_line, user_frame
from gradwire_graph.checks import check_tensor
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.loss import estimated_work, plan_loss
from gradwire_graph.ops.shape_ops import Reshape, Slice
from gradwire_graph.wire.graphs import GraphWriter
from gradwire_graph.wire.losses import TracedPlan, digest_of
from gradwire_proto.dtypes import ALL, Array, DType
from gradwire_proto.errors import GradwireError, TooLargeError
from gradwire_proto.spec import Spec

# Given how many steps a trace has, the server's limit on them, or None if it cannot be learnt now.
StepLimit = Callable[[int], int | None]

# A shorter trace is over in milliseconds, so the server is not asked for its limit.
_FIRST_CHECKPOINT = 2048
_SCALARS = {dtype: Spec((), dtype) for dtype in ALL}
_TO_SCALAR = Reshape(())

_current: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)
current_trace = _current.get


class Traced(NamedTuple):
    plan: TracedPlan
    sources: list[Any]  # of each input: an array, a Held, or whatever else `Trace.input` was given
    places: list[Place]  # of each step


class Trace:
    def __init__(self, step_limit: StepLimit) -> None:
        self.graph = Graph()
        self._step_limit = step_limit
        self._checkpoint = _FIRST_CHECKPOINT  # the number of steps at which to look at the limit again
        self._sources: dict[Node, Any] = {}
        self._numbers: dict[Node, bytes] = {}
        self._known_inputs: dict[Hashable, Node] = {}
        # A node's origin stands for one instruction of the user's bytecode. Keeping the code keeps its id unique.
        self._origins: dict[tuple[int, int], int] = {}
        self._places: list[Place] = []
        self._code: list[CodeType] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def locate(self, skip: int = 0) -> None:
        """Has the next nodes come from where the user's code is now. `skip` frames above the caller are ours."""
        frame = user_frame(skip + 1)
        key = id(frame.f_code), frame.f_lasti
        if (origin := self._origins.get(key)) is None:
            origin = self._origins[key] = len(self._places)
            self._places.append(Place.of(frame))
            self._code.append(frame.f_code)
        self.graph.origin = origin

    def input(self, spec: Spec, source: Any) -> Node:
        check_tensor("an array", spec, required=True)
        self._sources[node := self.graph.input(spec)] = source
        return node

    def held(self, held: Any) -> Node:
        if held._key not in self._known_inputs:
            self._known_inputs[held._key] = self.input(Spec(held.shape, held.dtype), held)
        return self._known_inputs[held._key]

    def array(self, array: Array) -> Node:
        """A copy, since the loss may go on to change the array. One that it has not changed is sent once."""
        key = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        known = self._known_inputs.get(key)
        if known is None or self._sources[known].tobytes() != array.tobytes():
            known = self._known_inputs[key] = self.input(Spec(array.shape, array.dtype), np.array(array, order="C"))
        return known

    def number(self, value: Any, dtype: DType) -> Node:
        """A scalar whose value is no part of the graph, so that another value compiles nothing.

        Only uses by the same instruction share a node. If any two equal numbers did, the graph would depend on them.
        """
        data = np.asarray(value, dtype).tobytes()
        key = self.graph.origin, dtype, data
        if (node := self._known_inputs.get(key)) is None:
            if dtype not in _SCALARS:
                check_tensor("an array", Spec((), dtype), required=True)
            node = self._known_inputs[key] = self.graph.input(_SCALARS[dtype])
            self._numbers[node] = data
        return node

    def record(self, op: Op, inputs: tuple[Node, ...]) -> Step:
        try:
            step = self.graph.add(op, inputs)
        except GradwireError as error:
            raise at_user_line(type(error), f"{op.name}: {error}") from None
        # Each number will take two more steps, which pick it out of its vector.
        if (length := len(self.graph.steps) + 2 * len(self._numbers)) > self._checkpoint:
            self._check_length(length)
        return step

    def finish(self, loss: Node, wrt: Sequence[Node]) -> Traced:
        """Leaves out whatever the loss does not depend on."""
        return self._encode(self.graph.finish([loss]), wrt)

    def close(self) -> None:
        """A tracer that the loss has kept must not keep the arrays too."""
        self.graph.clear()
        self._sources, self._numbers, self._known_inputs = {}, {}, {}

    def _check_length(self, steps: int) -> None:
        limit = self._step_limit(steps)
        if limit is not None and steps > limit:
            raise at_user_line(
                TooLargeError,
                f"the loss has reached {steps:,} steps; the server's limit is {limit:,} (--max-program-steps)",
            )
        self._checkpoint = 2 * steps if limit is None else limit

    def _encode(self, function: Function, wrt: Sequence[Node]) -> Traced:
        """The numbers of each dtype travel as one vector, and the graph starts with the steps that take it apart."""
        used = {*function.outputs, *wrt, *[node for step in function.steps for node in step[0].inputs]}
        inputs = [node for node in self._sources if node in used]
        vectors: defaultdict[DType, list[Node]] = defaultdict(list)
        for node in self._numbers:
            if node in used:
                vectors[node.dtype].append(node)

        value_numbers = {node: index for index, node in enumerate(inputs)}
        specs, sources = [node.spec for node in inputs], [self._sources[node] for node in inputs]
        writer, origins = GraphWriter(len(inputs) + len(vectors)), []
        for dtype, nodes in vectors.items():
            for index, node in enumerate(nodes):
                element = writer.add(Slice((index,), (1,), (1,)), [len(specs)])
                value_numbers[node] = writer.add(_TO_SCALAR, [element])
                origins += [node.origin] * 2
            specs.append(Spec((len(nodes),), dtype))
            sources.append(np.frombuffer(b"".join([self._numbers[node] for node in nodes]), dtype))
        writer.add_steps(function.steps, value_numbers)
        origins += [step[0].origin for step in function.steps]
        graph = writer.finish([value_numbers[node] for node in function.outputs])

        plan = plan_loss(
            TracedPlan,
            specs,
            [node.spec for node in (*function.outputs, *wrt)],
            estimated_work(function),
            max([len(spec.shape) for spec in specs], default=0),
            graph=graph,
            digest=digest_of(graph),
            wrt=tuple([value_numbers[node] for node in wrt]),
        )
        return Traced(plan, sources, [self._places[origin] for origin in origins])
