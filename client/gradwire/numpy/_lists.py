"""A list or tuple of plain numbers, which `client.grad` and `client.value_and_grad` take as one array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, lift
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.user_code.places import untraceable
from gradwire_graph.checks import MAX_RANK
from gradwire_graph.graph import Node

_SEQUENCES = list, tuple


def is_one_array(argument: Any) -> bool:
    """Whether it is a list or tuple of numbers, perhaps nested, that lose nothing by sharing a shape and a dtype."""
    if type(argument) not in _SEQUENCES:
        return False
    level = list(argument)
    for _ in range(MAX_RANK):  # a list may contain itself
        if not all(type(each) in _SEQUENCES and len(each) == len(level[0]) for each in level):
            break
        level = [item for each in level for item in each]
    kinds = set(map(type, level))
    if not all(kind in (bool, int, float, complex) or issubclass(kind, np.number | np.bool_) for kind in kinds):
        return False
    dtypes = set(map(np.dtype, kinds))
    letters = [dtype.kind for dtype in dtypes]
    return len(dtypes) == 1 if "c" in letters else letters.count("f") <= 1


class TracedList(Tracer):
    """It is an array, except that it refuses the operators which mean something else for a list."""

    def __init__(self, node: Node, kind: type) -> None:
        super().__init__(node)
        self._kind = kind

    def _real_class(self) -> Any:
        return self._kind

    def _traced_in(self, trace: Trace) -> Node:
        return trace.visible(self._node)

    def __getitem__(self, index: Any) -> Any:
        part = lift(self)[index]
        is_for_list = type(index) is slice or _is_integer(index)
        return TracedList(part._node, self._kind) if is_for_list and part.ndim else part

    def __bool__(self) -> bool:
        return len(self) > 0

    def copy(self, order: str = "C") -> Any:
        """Unlike the argument, it may be edited."""
        twin = TracedList(lift(self)._node, self._kind)
        twin._owned = True
        return twin


def _is_sequence(operand: Any) -> bool:
    return isinstance(operand, (TracedList, *_SEQUENCES))


def _is_integer(operand: Any) -> bool:
    if isinstance(operand, Tracer):
        return not operand._array and operand.dtype.kind in "iu"
    return isinstance(operand, int | np.integer)


def _operator(name: str, is_ambiguous: Callable[[Any], bool]) -> Callable[..., Any]:
    def method(self: TracedList, other: Any) -> Any:
        if is_ambiguous(other):
            raise untraceable(
                f"a {self._kind.__name__} of plain numbers is one array here, for which this operator differs",
                "pass an array for arithmetic, or write list(p) to join, repeat or compare lists",
            )
        return getattr(Tracer, name)(self, other)

    return method


for _name in "add", "radd", "iadd", "eq", "ne", "lt", "le", "gt", "ge":
    setattr(TracedList, f"__{_name}__", _operator(f"__{_name}__", _is_sequence))
for _name in "mul", "rmul", "imul":
    setattr(TracedList, f"__{_name}__", _operator(f"__{_name}__", _is_integer))
