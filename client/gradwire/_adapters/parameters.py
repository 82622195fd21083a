"""From a forward op's parameters to its rule. They are checked here, so that the error is at the user's line."""

from collections.abc import Sequence
from typing import Any

from gradwire._adapters.rules import FillDiagonal, Reduction
from gradwire._arguments import Diagonal, integers, reduced_axes
from gradwire_proto.dtypes import Array


def numpy_reduction(kind: str, shape: Sequence[int], axis: Any) -> Reduction:
    """None is every axis, and an empty list is none."""
    return Reduction(kind, reduced_axes(kind, shape, axis))


def torch_reduction(kind: str, shape: Sequence[int], dim: Any) -> Reduction:
    """As in PyTorch and Paddle: an empty list is every axis too, and a scalar has an axis 0."""
    axes = () if dim is None else integers(kind, "axis", dim)
    whole = not axes or (len(shape) == 0 and axes in ((0,), (-1,)))
    return numpy_reduction(kind, shape, None if whole else axes)


def diagonal(shape: Sequence[int], offset: Any, wrap: Any, batch_dims: Any) -> tuple[FillDiagonal, Array]:
    """The rule, and a mask of the filled elements that leaves out the batch dimensions."""
    elements = Diagonal.checked(shape, offset, wrap, batch_dims)
    return FillDiagonal(*elements), elements.mask(shape)
