"""A forward op's parameters, for its rule. They are checked here, so that an error is at the user's line."""

from collections.abc import Sequence
from typing import Any

from gradwire._adapters.rules import Rule
from gradwire._arguments import Diagonal, integers, reduced_axes
from gradwire_graph.checks import Shape
from gradwire_proto.dtypes import Array


def torch_axes(kind: str, shape: Sequence[int], dim: Any) -> Shape:
    """As in PyTorch and Paddle: an empty list is every axis too, and a scalar has an axis 0."""
    axes = () if dim is None else integers(kind, "axis", dim)
    whole = not axes or (len(shape) == 0 and axes in ((0,), (-1,)))
    return reduced_axes(kind, shape, None if whole else axes)


def diagonal(shape: Sequence[int], offset: Any, wrap: Any, batch_dims: Any) -> tuple[Rule, Array]:
    """The rule, and a mask of the filled elements that leaves out the batch dimensions."""
    elements = Diagonal.checked(shape, offset, wrap, batch_dims)
    return Rule.of("fill_diagonal_grad", **elements._asdict()), elements.mask(shape)
