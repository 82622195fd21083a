"""What the gradient ops share: named arguments, some of them optional, and mixed dtypes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, TypeVar

from gradwire_graph.checks import Shape
from gradwire_graph.graph import Node, Stackwise, Step, as_step, infer
from gradwire_proto.dtypes import FLOAT64, INEXACT, DType, compute_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_Argument = TypeVar("_Argument")


class Gradient(Stackwise):
    """A `*_grad` call. Its tensors and attributes are named as in its message, and its methods take them by name."""

    arity = None
    tensors: ClassVar[tuple[str, ...]]  # in the order of their field numbers
    required: ClassVar[tuple[str, ...]]
    params: ClassVar[tuple[str, ...]] = ()
    dtypes: ClassVar[tuple[DType, ...]] = INEXACT
    fault: ClassVar[str | None] = None  # the key in `FAULTS` of how a matrix can fail

    # The tensor that each input is. It may be left empty if they are the required ones.
    given: tuple[str, ...] = field(default=(), kw_only=True)

    # Checks the tensors' specs, with None for those that are absent, and gives the results'.
    check: ClassVar[Callable[..., Spec | tuple[Spec, ...]]]
    # The results, from nodes that are all in the dtype to compute in.
    formula: ClassVar[Callable[..., Node | Sequence[Node]]]

    @classmethod
    def of(cls, **tensors: Node | None) -> Step:
        """Applies the op to those tensors that are not None."""
        given = {name: node for name in cls.tensors if (node := tensors.get(name)) is not None}
        return cls(given=tuple(given)).results(*given.values())

    @property
    def names(self) -> tuple[str, ...]:
        return self.given or self.required

    @property
    def unread(self) -> tuple[str, ...]:
        """The tensors of which only the shape and dtype matter."""
        return ()

    @property
    def moves_only(self) -> bool:
        """Whether each element of the result is one of a cotangent, or zero."""
        return False

    def named(self, inputs: Sequence[_Argument]) -> dict[str, _Argument | None]:
        return dict.fromkeys(self.tensors) | dict(zip(self.names, inputs, strict=True))

    def infer(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        known = [name for name in self.tensors if name in self.names or name in self.required]
        if len(inputs) != len(self.names) or sorted(known) != sorted(self.names):
            raise InvalidArgumentError(
                f"it has {len(inputs)} arguments, given as {list(self.names)}; expected a name for each from "
                f"{list(self.tensors)}, with all of {list(self.required)}"
            )
        return self.check(**self.named(inputs))

    def wire_params(self, *inputs: Spec) -> dict[str, Any]:
        """The attributes, in the form that goes on the wire."""
        return {name: getattr(self, name) for name in self.params}

    def as_items(self, *inputs: Spec) -> tuple[int, "Gradient", list[Shape]]:
        """How many items a call has, the op for one of them, and the shape of one item of each input.

        Unless an op says otherwise, an item is one matrix of the result, with whatever goes with it.
        """
        batch = infer(self, *inputs)[0].shape[:-2]
        return math.prod(batch), self, [spec.shape[len(batch) :] for spec in inputs]

    def body(self, *inputs: Node) -> Sequence[Node]:
        dtype = infer(self, *[node.spec for node in inputs])[0].dtype
        compute = dtype if self.moves_only else compute_dtype(*[node.dtype for node in inputs])
        return [node.astype(dtype) for node in self.computed_in(compute, inputs)]

    def computed_in(self, dtype: DType, inputs: Sequence[Node]) -> Step:
        return as_step(self.formula(**cast_all(self.named(inputs), dtype)))


def cast_all(tensors: Mapping[str, Node | None], dtype: DType) -> dict[str, Any]:
    return {name: None if node is None else node.astype(dtype) for name, node in tensors.items()}


def in_double(x: Node) -> Node:
    return x.astype(compute_dtype(x.dtype, FLOAT64))
