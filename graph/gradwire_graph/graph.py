"""Ops, the nodes that they make, and the graphs that hold the nodes.

Arithmetic on nodes adds more nodes to their graph, so a derivative rule reads as its formula.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

import numpy as np

from gradwire_graph.checks import Shape, check_tensor
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import GradwireError, InvalidArgumentError
from gradwire_proto.spec import Spec

Operand: TypeAlias = "Node | complex"
# The results of one application of an op.
Step: TypeAlias = "tuple[Node, ...]"
# One for each input of an op. None stands for zero. A gradient may still have the shape and dtype of the result.
Gradients: TypeAlias = "Sequence[Node | None]"
# Given an op and its inputs, the nodes to use in place of its results, or None to leave it as it is.
Rewrite: TypeAlias = "Callable[..., Node | Sequence[Node] | None]"
# What stands in for `Graph.add` while a function is copied. Results beyond the op's own are ignored.
Adder: TypeAlias = "Callable[[Op, tuple[Node, ...]], Step]"

OPS: dict[str, type[Op]] = {}

_STEPS_BETWEEN_LOOKS = 256
_spec_of = operator.attrgetter("spec")
_watcher: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar("watcher", default=None)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Op:
    """All that an op means. A subclass is a frozen dataclass whose fields are the op's attributes.

    Each method takes one argument for each input. An op with several results gives, and takes, a tuple of them.
    """

    name: ClassVar[str]
    arity: ClassVar[int | None] = 1  # None for any number of inputs
    # Only public ops may come over the wire. The others trust the rules and bodies that build them.
    public: ClassVar[bool] = True
    # Whether a step stays even if nothing reads its results.
    is_kept: ClassVar[bool] = False
    # Whether it is linear in all its floating inputs together, as `add` is and `multiply` is not.
    is_linear: ClassVar[bool] = False
    # Whether its derivative is zero everywhere, as that of `floor` is.
    stops_derivatives: ClassVar[bool] = False

    # Checks the inputs' specs, and gives the result's.
    infer: ClassVar[Callable[..., Spec | tuple[Spec, ...]]]
    # The result, from NumPy arrays. It may be missing if there is a body.
    evaluate: ClassVar[Callable[..., Any]]
    # The result, from nodes, in terms of simpler ops. Only a composite op has one.
    body: ClassVar[Callable[..., Node | Sequence[Node]]]
    # The inputs' gradients, from the cotangent, the result and the inputs. Without it, the body is differentiated.
    vjp: ClassVar[Callable[..., Gradients]]
    # What to differentiate in place of a body whose care for special values would hide its derivative.
    smooth_body: ClassVar[Callable[..., Node | Sequence[Node]]]
    # The results and their tangents, from the inputs' tangents and the inputs. Without it, `vjp` is transposed.
    jvp: ClassVar[Callable[..., tuple[Step, Gradients]]]
    # Given the tangents that come of transposing `vjp`, and the results, the tangents with checks that they exist.
    check_tangents: ClassVar[Callable[..., Gradients]]
    # The result, from inputs that all have one more axis in front. Without it, the body is batched.
    batch: ClassVar[Callable[..., Node | Sequence[Node]]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if not cls.attributes():
            cls.__hash__ = lambda op: id(type(op))  # type: ignore[method-assign, assignment]
        if "name" in vars(cls):
            OPS[cls.name] = cls

    @classmethod
    def attributes(cls) -> dict[str, Any]:
        """The type of each attribute."""
        return {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    def flops(self, *inputs: Spec) -> int:
        """The arithmetic that it takes, where that outweighs moving its inputs and results."""
        return 0

    def __call__(self, *inputs: Node) -> Node:
        return inputs[0].graph.add(self, inputs)[0]

    def results(self, *inputs: Node) -> Step:
        return inputs[0].graph.add(self, inputs)


class Stackwise(Op):
    """An op that treats any leading axes of its inputs as a batch."""

    def batch(self, *inputs: Node) -> Node | Sequence[Node]:
        return self.results(*inputs)


class Input(Op):
    name, arity, public = "input", 0, False


_INPUT = Input()


class Node:
    """An array that is yet to be computed. It never changes, and it hashes by identity."""

    __slots__ = "dtype", "graph", "inputs", "number", "op", "origin", "shape", "spec"
    __array_ufunc__ = None

    def __init__(self, graph: Graph, op: Op, inputs: tuple[Node, ...], spec: Spec, number: int) -> None:
        self.graph, self.op, self.inputs = graph, op, inputs
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype
        self.number = number  # of its step; the results of one step share it
        self.origin = graph.origin

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("divide", other, self)

    def __neg__(self) -> Node:
        return apply("negative", self)

    def __abs__(self) -> Node:
        return apply("absolute", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("greater", self, other)

    def __ge__(self, other: Operand) -> Node:
        return apply("greater_equal", self, other)

    def __and__(self, other: Node) -> Node:
        return apply("logical_and", self, other)

    def __or__(self, other: Node) -> Node:
        return apply("logical_or", self, other)

    def __invert__(self) -> Node:
        return apply("logical_not", self)

    def __matmul__(self, other: Node) -> Node:
        return _op("matmul")(self, other)

    def equals(self, other: Operand) -> Node:
        return apply("equal", self, other)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real(self) -> Node:
        return apply("real", self) if self.is_complex else self

    @property
    def imag(self) -> Node:
        return apply("imag", self) if self.is_complex else self.graph.full(self.shape, 0, self.dtype)

    def conj(self) -> Node:
        return apply("conjugate", self) if self.is_complex else self

    def astype(self, dtype: DType) -> Node:
        """To a real dtype, a complex node gives its real part."""
        x = self if dtype.kind == "c" else self.real
        return x if x.dtype == dtype else _op("cast", dtype)(x)

    def reshape(self, shape: Shape) -> Node:
        return self if shape == self.shape else _op("reshape", shape)(self)

    def broadcast_to(self, shape: Shape) -> Node:
        return self if shape == self.shape else _op("broadcast", shape)(self)

    def transpose(self, axes: Shape) -> Node:
        return _op("transpose", axes)(self)

    @property
    def mT(self) -> Node:
        rank = len(self.shape)
        return self.transpose((*range(rank - 2), rank - 1, rank - 2))

    @property
    def mH(self) -> Node:
        return self.conj().mT

    def part(self, axis: int, start: int, stop: int) -> Node:
        """A range of one axis."""
        starts, dims = [0] * len(self.shape), list(self.shape)
        starts[axis], dims[axis] = start, stop - start
        return self if tuple(dims) == self.shape else _op("slice", tuple(starts), (1,) * len(dims), tuple(dims))(self)

    def reduce(self, kind: str, *axes: int, keepdims: bool = False) -> Node:
        axes = tuple(sorted(axis % len(self.shape) for axis in axes))
        out = _op(kind, axes)(self)
        return out.reshape(kept_shape(self.shape, axes)) if keepdims else out


class Function(NamedTuple):
    """A finished graph: the steps that its outputs need, each after those that it reads."""

    inputs: tuple[Node, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Node, ...]


class Graph:
    """A graph that is being built. An op applied twice to the same inputs gives the same nodes.

    `rewrites` holds, by the name of an op, the rules to try whenever that op is applied. As a context manager, it marks
    an error with the step that its nodes were then coming from, and lets go of its nodes however the block ends.
    """

    def __init__(self, rewrites: Mapping[str, Sequence[Rewrite]] | None = None) -> None:
        self.inputs: list[Node] = []
        self.steps: list[Step] = []
        # Each new node takes this. It is an index into whatever the builder knows of where nodes come from.
        self.origin = 0
        self._rewrites = rewrites or {}
        self._known: dict[tuple[Op, tuple[Node, ...]], Step] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GradwireError) and not error._step:
            error._step = self.origin + 1
        self.clear()

    def input(self, spec: Spec) -> Node:
        self.inputs.append(node := Node(self, _INPUT, (), spec, -1))
        return node

    def child(self) -> Graph:
        """An empty graph for a subgraph of this one."""
        child = Graph(self._rewrites)
        child.origin = self.origin
        return child

    def add(self, op: Op, inputs: tuple[Node, ...] = ()) -> Step:
        """Raises a GradwireError if the op cannot take these inputs."""
        key = op, inputs
        step = self._known.get(key)
        if step is None:
            step = self._known[key] = (self._rewrites and self._rewritten(op, inputs)) or self._append(op, inputs)
        return step

    def constant(self, value: Any, dtype: DType) -> Node:
        return self.add(_op("constant", dtype, np.array(value, dtype).tobytes()))[0]

    def full(self, shape: Shape, value: Any, dtype: DType) -> Node:
        return self.constant(value, dtype).broadcast_to(shape)

    def replay(self, function: Function, inputs: Sequence[Node], add: Adder | None = None) -> list[Node]:
        """Adds the steps of another graph, with these nodes as its inputs, and gives its outputs."""
        copies = self.copy_steps(function, inputs, add or self.add)
        return [copies[node] for node in function.outputs]

    def copy_steps(self, function: Function, inputs: Sequence[Node], add: Adder) -> dict[Node, Node]:
        """As `replay`, but gives the copy of every node."""
        origin, copies = self.origin, dict(zip(function.inputs, inputs, strict=True))
        for step in function.steps:
            self.origin = step[0].origin
            results = add(step[0].op, tuple([copies[node] for node in step[0].inputs]))
            copies.update(zip(step, results, strict=False))
        self.origin = origin
        return copies

    def finish(self, outputs: Sequence[Node], keep: Callable[[Op], bool] | None = None) -> Function:
        """Drops the steps that the outputs do not need, unless their ops are kept. Nothing may be added afterwards."""
        needed, kept = {node.number for node in outputs}, []
        for step in reversed(self.steps):
            if step[0].number in needed or step[0].op.is_kept or (keep and keep(step[0].op)):
                for node in step[0].inputs:
                    needed.add(node.number)
                kept.append(step)
        function = Function(tuple(self.inputs), tuple(reversed(kept)), tuple(outputs))
        self.clear()
        return function

    def finish_as_copy(self, function: Function, add: Adder | None = None) -> Function:
        """For an empty graph: the function again, with each of its steps put through `add`."""
        return self.finish(self.replay(function, [self.input(node.spec) for node in function.inputs], add))

    def clear(self) -> None:
        """Nodes refer to their graph, and that cycle would keep them all until the collector came."""
        self.inputs, self.steps, self._known = [], [], {}

    def _rewritten(self, op: Op, inputs: tuple[Node, ...]) -> Step | None:
        for rewrite in self._rewrites.get(op.name, ()):
            if (nodes := rewrite(op, *inputs)) is not None:
                return as_step(nodes)
        return None

    def _append(self, op: Op, inputs: tuple[Node, ...]) -> Step:
        specs = (infer if op.arity is None else _cached_infer)(op, *map(_spec_of, inputs))
        number = len(self.steps)
        if number % _STEPS_BETWEEN_LOOKS == 0 and (watch := _watcher.get()):
            watch(number)
        if len(specs) == 1:  # as for nearly every step, and this is twice as quick
            step: Step = (Node(self, op, inputs, specs[0], number),)
        else:
            step = tuple([Node(self, op, inputs, spec, number) for spec in specs])
        self.steps.append(step)
        return step


def infer(op: Op, *inputs: Spec) -> tuple[Spec, ...]:
    """The specs of an op's results, once it has checked its inputs."""
    if op.arity not in (None, len(inputs)):
        raise InvalidArgumentError(f"it has {len(inputs)} arguments; expected {op.arity}")
    specs = op.infer(*inputs)
    specs = specs if isinstance(specs, tuple) else (specs,)
    for spec in specs:
        check_tensor("the result", spec, required=True)
    return specs


# An entry has at most three inputs and a few shapes, so this stays within a few megabytes.
_cached_infer = functools.lru_cache(maxsize=4096)(infer)


def transformed(function: Function, rewrites: Mapping[str, Sequence[Rewrite]]) -> Function:
    with Graph(rewrites) as graph:
        return graph.finish_as_copy(function)


def expand(op: Op, *inputs: Node) -> Node | Sequence[Node] | None:
    """The rewrite of a composite op to its body. A body never sees a result that is empty."""
    if not hasattr(op, "body"):
        return None
    specs = infer(op, *[node.spec for node in inputs])
    if not any(spec.size for spec in specs):
        return [inputs[0].graph.full(spec.shape, 0, spec.dtype) for spec in specs]
    return op.body(*inputs)


@contextlib.contextmanager
def watching(watch: Callable[[int], None]) -> Iterator[None]:
    """Now and then, tells `watch` the length of any graph that this thread is building. It raises to stop that."""
    token = _watcher.set(watch)
    try:
        yield
    finally:
        _watcher.reset(token)


def as_step(nodes: Node | Sequence[Node]) -> Step:
    return (nodes,) if isinstance(nodes, Node) else tuple(nodes)


def apply(name: str, *operands: Operand) -> Node:
    """An elementwise op. Numbers take the dtype of the nodes, and real nodes that of complex ones."""
    return _op(name)(*_promoted(operands))


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return _op("where")(condition, *_promoted((chosen, other)))


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    """The shape after a reduction that keeps its axes."""
    return tuple([1 if axis in axes else dim for axis, dim in enumerate(shape)])


def _promoted(operands: Sequence[Operand]) -> list[Node]:
    nodes = [each for each in operands if isinstance(each, Node)]
    graph, dtype = nodes[0].graph, nodes[0].dtype
    if nodes[-1].dtype != dtype:
        dtype = dtypes.compute_dtype(dtype, nodes[-1].dtype)
    return [each.astype(dtype) if isinstance(each, Node) else graph.constant(each, dtype) for each in operands]


def _op(name: str, *attributes: Any) -> Op:
    """By name, since the ops' own modules import this one."""
    return OPS[name](*attributes)
