"""The record of one run of a loss: its inputs and steps, and the user's line for each."""

import contextlib
import contextvars
import linecache
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from gradwire_graph.checks import check_tensor
from gradwire_graph.rules.program import OP, Program, Step
from gradwire_graph.rules.steps import check_step
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, UnsupportedError
from gradwire_proto.spec import Spec

_LIBRARIES = ("gradwire", "numpy", "scipy", "sklearn")
_current: contextvars.ContextVar["Trace | None"] = contextvars.ContextVar("trace", default=None)


class UntraceableError(UnsupportedError, TypeError):
    """The loss does something that a program cannot."""


class Place(NamedTuple):
    file: str
    line: int

    @classmethod
    def of_user(cls) -> "Place":
        frame: FrameType = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"at {self.file}, line {self.line}" + (f": {source}" if source else "")


def untraceable(what: str, advice: str) -> UntraceableError:
    return UntraceableError(f"{OP}: {what}; {advice}\n  {Place.of_user()}")


@dataclass(eq=False)
class Value:
    trace: "Trace"
    spec: Spec
    source: Any = None  # for an input: its array, or its Held


class _Recorded(NamedTuple):
    step: Step  # its arguments are numbered at the end, when all inputs are known
    arguments: Sequence[Value]
    results: list[Value]
    place: Place


class Traced(NamedTuple):
    program: Program
    sources: list[Any]  # of each input
    places: list[Place]  # of each step


class Trace:
    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._recorded: list[_Recorded] = []
        self._seen: dict[Hashable, Value] = {}

    @staticmethod
    def current() -> "Trace | None":
        return _current.get()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def input(self, source: Any) -> Value:
        check_tensor("an array", spec := Spec(source.shape, source.dtype), required=True)
        self._inputs.append(value := Value(self, spec, source))
        return value

    def held(self, held: Any) -> Value:
        if held._key not in self._seen:
            self._seen[held._key] = self.input(held)
        return self._seen[held._key]

    def constant(self, array: Array) -> Value:
        """A copy, since the loss may go on to change the array. One that it has not changed is sent once."""
        if array.ndim == 0:
            return self.input(array.copy())
        place = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        known = self._seen.get(place)
        if known is None or known.source.tobytes() != array.tobytes():
            known = self._seen[place] = self.input(np.array(array, order="C"))
        return known

    def record(self, op: str, arguments: Sequence[Value], **options: Hashable) -> list[Value]:
        step, place = Step(op, (), tuple(options.items())), Place.of_user()
        try:
            verdict = check_step(op, tuple(value.spec for value in arguments), step.options)
        except GradwireError as error:
            raise type(error)(f"{OP}: {step.name}: {error}\n  {place}") from None
        self._recorded.append(_Recorded(step, arguments, [Value(self, spec) for spec in verdict.results], place))
        return self._recorded[-1].results

    def finish(self, loss: Value, wrt: Sequence[Value]) -> Traced:
        """Leaves out whatever the loss does not depend on."""
        needed, kept = {loss, *wrt}, []
        for recorded in reversed(self._recorded):
            if not needed.isdisjoint(recorded.results):
                needed.update(recorded.arguments)
                kept.append(recorded)
        kept.reverse()
        inputs = [value for value in self._inputs if value in needed]
        values = [*inputs, *[result for recorded in kept for result in recorded.results]]
        number = {value: index for index, value in enumerate(values)}.__getitem__
        steps = tuple(each.step._replace(arguments=tuple(map(number, each.arguments))) for each in kept)
        program = Program(tuple(value.spec for value in inputs), steps, number(loss), tuple(map(number, wrt)))
        traced = Traced(program, [value.source for value in inputs], [each.place for each in kept])
        # Values and their trace refer to each other, and the arrays must not wait for the collector.
        self._inputs, self._recorded, self._seen = [], [], {}
        return traced
