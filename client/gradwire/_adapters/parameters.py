"""From a forward op's parameters to its rule. They are checked here, so that the error is at the user's line."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._adapters.rules import FillDiagonal, Reduction
from gradwire._request import flag, integer, integers
from gradwire_proto.dtypes import FLOAT32, Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.rules import plan_call
from gradwire_proto.rules.reductions import sorted_axes


def numpy_reduction(kind: str, shape: Sequence[int], axis: Any) -> Reduction:
    """None is every axis, and an empty list is none."""
    try:
        return Reduction(kind, sorted_axes(tuple(shape), None if axis is None else integers(kind, "axis", axis)))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{kind}: {str(error).removeprefix(f'{kind}: ')}") from None


def torch_reduction(kind: str, shape: Sequence[int], dim: Any) -> Reduction:
    """As in PyTorch and Paddle: an empty list is every axis too, and a scalar has an axis 0."""
    axes = () if dim is None else integers(kind, "axis", dim)
    whole = not axes or (len(shape) == 0 and axes in ((0,), (-1,)))
    return numpy_reduction(kind, shape, None if whole else axes)


def diagonal(shape: Sequence[int], offset: Any, wrap: Any, batch_dims: Any) -> tuple[FillDiagonal, Array]:
    """The rule, and a mask of the filled cells that leaves out the batch dimensions."""
    op = FillDiagonal.method
    params = {
        "offset": integer(op, "offset", offset),
        "wrap": flag(op, "wrap", wrap),
        "batch_dims": integer(op, "batch_dims", batch_dims),
    }
    try:
        rule = FillDiagonal(**plan_call(op, (("out_grad", tuple(shape), FLOAT32),), tuple(params.items())).params)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(str(error).replace(op, "fill_diagonal").replace("out_grad", "x")) from None

    mask = np.zeros(tuple(shape)[rule.batch_dims :], bool)
    rows, n = np.arange(len(mask)), mask.shape[-1]
    steps = rows % (n + 1) if rule.wrap else rows
    inside = (steps < n) & (steps + rule.offset >= 0) & (steps + rule.offset < n)
    mask[(*[rows[inside]] * (mask.ndim - 1), steps[inside] + rule.offset)] = True
    return rule, mask
