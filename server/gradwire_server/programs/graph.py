"""Values that are yet to be computed. Arithmetic on them records instructions, so a rule reads as its formula."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from gradwire_graph.rules.steps import FUNCTIONS, Shape, broadcast_shapes
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec
from gradwire_server.ops.base import Primitives, Stack
from gradwire_server.ops.layout import Signature


class Machine(Protocol):
    """A back end, as a program uses it. Arrays stay on its device."""

    @property
    def primitives(self) -> Primitives: ...

    def gradient(self, signature: Signature, count: int, inputs: list[Stack | None]) -> list[Stack]:
        """A gradient's results, and then its faults if it can have any, from contiguous stacks."""

    def rounded(self, a: Stack, dtype: DType) -> Stack:
        """The nearest values that a 16-bit dtype has, as float32."""

    def catch_up(self) -> None:
        """Wait for what has been queued."""


def storage_dtype(dtype: DType) -> DType:
    """A 16-bit value is kept as float32, and so is its cotangent."""
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


# Puts a fault into words, given the item's index and its code.
Explain: TypeAlias = Callable[[int, int], str]
Operand: TypeAlias = "Node | complex"


@dataclass(frozen=True, eq=False)
class Instruction:
    run: Callable[..., Sequence[Stack]]  # takes the machine and the arguments, which it may not change
    arguments: Sequence["Node"]
    results: Sequence["Node"]
    step: int  # the index of the program's step that it belongs to
    workspace: int
    explain: Explain | None  # with this, `run` returns the faults after the results


class Graph:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.step = 0

    def emit(
        self,
        run: Callable[..., Sequence[Stack]],
        arguments: Sequence["Node"],
        specs: Sequence[Spec],
        *,
        workspace: int = 0,
        explain: Explain | None = None,
    ) -> list["Node"]:
        if not any(spec.size for spec in specs):  # no primitive ever sees an empty array
            run, arguments, workspace, explain = _zeros(specs), (), 0, None
        results = [Node(self, spec) for spec in specs]
        self.instructions.append(Instruction(run, arguments, results, self.step, workspace, explain))
        return results

    def one(self, run: Callable[..., Stack], arguments: Sequence["Node"], spec: Spec, workspace: int = 0) -> "Node":
        """An instruction with one result, whose `run` takes the primitives."""
        return self.emit(lambda m, *arrays: [run(m.primitives, *arrays)], arguments, [spec], workspace=workspace)[0]

    def full(self, shape: Shape, value: complex, dtype: DType) -> "Node":
        return self.one(lambda be: be.xp.full((), value, dtype), [], Spec((), dtype)).broadcast(shape)


class Node:
    def __init__(self, graph: Graph, spec: Spec) -> None:
        self.graph, self.spec, self.shape, self.dtype = graph, spec, spec.shape, spec.dtype

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: Operand) -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)

    def conj(self) -> "Node":
        return apply("conjugate", self) if self.dtype in dtypes.COMPLEX else self

    def cast(self, dtype: DType) -> "Node":
        """To a real dtype, a complex value gives its real part."""
        x = apply("real", self) if self.dtype in dtypes.COMPLEX and dtype not in dtypes.COMPLEX else self
        return x if x.dtype == dtype else self.graph.one(lambda be, a: be.cast(a, dtype), [x], Spec(x.shape, dtype))

    def reshape(self, shape: Shape) -> "Node":
        return self if shape == self.shape else self._moved(lambda be, a: a.reshape(shape), shape)

    def broadcast(self, shape: Shape) -> "Node":
        return self if shape == self.shape else self._moved(lambda be, a: be.xp.broadcast_to(a, shape), shape)

    def transpose(self, axes: Shape) -> "Node":
        return self._moved(lambda be, a: a.transpose(axes), tuple(self.shape[axis] for axis in axes))

    def reduce(self, function: str, axes: Shape) -> "Node":
        """The axes are kept."""
        shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(self.shape))
        if self.spec.size == 0:
            return self.graph.full(shape, int(function == "prod"), self.dtype)
        if shape == self.shape:
            return self
        spec = Spec(shape, self.dtype)
        return self.graph.one(lambda be, a: be.reduce(function, a, axes), [self], spec, 2 * spec.nbytes)

    def stacked(self) -> "Node":
        """Its matrices, with one batch dimension."""
        return self.reshape((math.prod(self.shape[:-2]), *self.shape[-2:]))

    def _moved(self, run: Callable[..., Stack], shape: Shape) -> "Node":
        return self.graph.one(run, [self], Spec(shape, self.dtype))


def apply(function: str, *operands: Operand) -> Node:
    """An elementwise function. Scalars take the dtype of the nodes, and real nodes that of complex ones."""
    conditions, values = operands[: function == "where"], operands[function == "where" :]
    nodes = [operand for operand in values if isinstance(operand, Node)]
    graph, dtype = nodes[0].graph, np.result_type(*[node.dtype for node in nodes])
    arguments: list[Any] = [
        *conditions,
        *[each.cast(dtype) if isinstance(each, Node) else graph.full((), each, dtype) for each in values],
    ]
    spec = Spec(broadcast_shapes(*[each.shape for each in arguments]), FUNCTIONS[function].result(dtype))
    return graph.one(lambda be, *arrays: be.elementwise(function, *arrays), arguments, spec)


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return apply("where", condition, chosen, other)


# Takes a cotangent or None for each of a step's results, and gives a gradient or None for each of its arguments.
# A gradient may still have the shape and dtype of the result. What is never used is never computed.
Pullback: TypeAlias = Callable[..., Sequence[Node | None]]
Lowered: TypeAlias = tuple[Sequence[Node], Pullback]


def _zeros(specs: Sequence[Spec]) -> Callable[[Machine], list[Stack]]:
    return lambda machine: [machine.primitives.xp.zeros(spec.shape, spec.dtype) for spec in specs]
