"""The start of a trace, to compare with that of another trace of the same function."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._trace.recorder.recording import Argument
from gradwire._trace.recorder.scopes import Scope
from gradwire_graph.graph import Node


class Prefix:
    """All that comes before a step. A trace only grows, so it takes no more than noting how long each list is."""

    def __init__(
        self, scopes: Sequence[Scope], reads: Sequence[Node], sources: Mapping[Node, Any], arguments: Mapping[int, Any]
    ) -> None:
        self._scopes = [(each.graph.inputs, each.graph.steps, each.outside) for each in scopes]
        self._lengths = [(len(inputs), len(steps)) for inputs, steps, _ in self._scopes]
        self._reads, self._sources, self._arguments = reads, sources, arguments

    def repeats(self, other: "Prefix") -> bool:
        """Whether the two have the same steps and numbers, and their next steps read the same values."""
        if self._lengths != other._lengths:
            return False
        (steps, values), (other_steps, other_values) = self._contents(), other._contents()
        return steps == other_steps and all(map(_same, values, other_values))

    def _contents(self) -> tuple[list[Any], list[Any]]:
        """The steps, with a number in place of each node, and the values of the inputs."""
        numbers: dict[Node | None, int] = {None: -1}
        described: list[Any] = []
        values = []
        for (inputs, steps, outside), (input_count, step_count) in zip(self._scopes, self._lengths, strict=True):
            for node in inputs[:input_count]:
                numbers[node] = len(numbers)
                described.append((node.spec, numbers.get(outside.get(node))))
                source = self._sources.get(node)
                values.append(self._arguments[source.number] if type(source) is Argument else source)
            for step in steps[:step_count]:
                described.append((step[0].op, [*map(numbers.get, step[0].inputs)]))
                for node in step:
                    numbers[node] = len(numbers)
        return [*described, [*map(numbers.get, self._reads)]], values


def _same(a: Any, b: Any) -> bool:
    """Each is an array, a held array, the bytes of a number, or None."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.tobytes() == b.tobytes()
    return a is b or (type(a) is type(b) is bytes and a == b)
