"""What the transforms share: from Python functions and trees to subgraphs, and back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradwire._trace.arrays.labels import library_of
from gradwire._trace.arrays.tracer import Tracer, is_number, lift, literal, located_trace, steps
from gradwire._trace.recorder.scopes import Closure, Scope
from gradwire._trace.trees import Structure, flatten
from gradwire._trace.user_code.places import misuse, untraceable
from gradwire_graph.graph import Node, Op
from gradwire_graph.subgraph import Subgraph
from gradwire_proto.dtypes import BOOL
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Type(NamedTuple):
    """All that a function can see of a traced value."""

    spec: Spec
    weak: bool = False
    array: bool = False

    @classmethod
    def of(cls, x: Tracer) -> "Type":
        return cls(x._spec, x._weak, x._array)

    def tracer(self, node: Node) -> Tracer:
        return Tracer(node, self.weak and not node.shape, self.array)

    def __str__(self) -> str:
        return f"{self.spec.dtype}{list(self.spec.shape)}"


class Staged(NamedTuple):
    """A function that has been traced."""

    closure: Closure
    outputs: list[Type]

    def apply(self, make: Callable[[Subgraph], Op], arguments: Sequence[Tracer], *others: Tracer) -> list[Tracer]:
        """Records the op that `make` gives. Its inputs are the function's, and then the others."""
        captured = list(self.closure.captures)
        if not arguments and not captured:  # an op finds its graph through its inputs
            captured = [literal(0, BOOL)._node]
        results = steps(make(self.closure.subgraph(captured)), *arguments, *map(Tracer, captured), *others)
        return [*retyped(self.outputs, results), *results[len(self.outputs) :]] if self.outputs else []


def stage(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Type], orders: int = 0, values: Sequence[Tracer] = ()
) -> Staged:
    """The function takes and gives leaves. The transform will differentiate it so many times.

    If it runs on just one set of `values` for its first arguments, Python may branch on those.
    """
    trace, (scope, inputs) = located_trace(), scope_for(arguments, values)
    scope.variables |= {x._node for x in inputs if orders > 0}
    with trace.inside(scope, orders):
        outputs = [*map(as_tracer, function(*inputs))]
    return Staged(trace.closure(scope, [x._node for x in outputs]), [*map(Type.of, outputs)])


def scope_for(arguments: Sequence[Type], values: Sequence[Tracer] = ()) -> tuple[Scope, list[Tracer]]:
    """A scope for a function, and the arguments to call it with."""
    scope = Scope()
    inputs = [scope.graph.input(each.spec) for each in arguments]
    scope.outside |= {node: x._node for node, x in zip(inputs, values, strict=False)}
    return scope, [*map(Type.tracer, arguments, inputs)]


class Flat:
    """A function that gives a tree, as one that gives its leaves. Once called, it knows the tree's structure."""

    structure: Structure

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *leaves: Any) -> list[Any]:
        outputs, self.structure = flatten(self._function(*leaves))
        return outputs


def as_tracer(leaf: Any) -> Tracer:
    """For a value that enters or leaves a transform."""
    return as_result(without_labels(leaf))


def without_labels(leaf: Any) -> Any:
    if library_of(leaf) and leaf.ndim:
        raise untraceable(f"an array of {library_of(leaf)} would lose its labels in a transform", "use to_numpy()")
    return leaf


def as_result(leaf: Any) -> Tracer:
    """Unlike `lift`, it remembers a Python number as one, so that its dtype yields to that of an array."""
    node = lift(leaf)._node
    if isinstance(leaf, Tracer):
        return Type.of(leaf).tracer(node)
    return Tracer(node, weak=is_number(leaf), array=isinstance(leaf, np.ndarray))


def retyped(types: Sequence[Type], results: Sequence[Tracer]) -> list[Tracer]:
    """The first results, as the values that they stand for."""
    return [each.tracer(x._node) for each, x in zip(types, results, strict=False)]


def matching(tree: Any, structure: Structure, types: Sequence[Type], name: str, why: str) -> list[Tracer]:
    """The leaves of a tangent or cotangent, which takes the dtypes of what it belongs to. None stands for zero."""
    parts, found = structure.parts_of(tree, name, why, lambda part: part is None), []
    leaves = [leaf for leaf, part in parts for _ in range(part.size)]
    for index, (leaf, like) in enumerate(zip(leaves, types, strict=True)):
        x = zeros(like.spec) if leaf is None else lift(leaf)
        if x.shape != like.spec.shape or (x.dtype.kind == "c" and like.spec.dtype.kind != "c"):
            raise misuse(f"{name}{structure.paths()[index]} is {Type.of(x)}; expected {like}, {why}")
        found.append(lift(x, like.spec.dtype))
    return found


def static_values(structure: Structure) -> list[Any]:
    """The functions and the like in a tree, and the classes of its parts."""
    return [structure.kind, structure.static, *[each for child in structure.children for each in static_values(child)]]


def zeros(spec: Spec) -> Any:
    return lift(np.broadcast_to(literal(0, spec.dtype), spec.shape))


def named_after(transform: str, function: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """A decorator for what a transform returns. It also checks that the transform was given a function."""
    check_function(transform, function)
    return functools.wraps(function, updated=())  # type: ignore[return-value]


def check_function(transform: str, function: Any) -> None:
    if not callable(function):
        raise InvalidArgumentError(f"{transform}: fn is {function!r}; expected a function")
