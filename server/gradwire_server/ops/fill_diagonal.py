"""Where the elements that `fill_diagonal_grad` sets to zero lie, in the terms that its kernels take."""

import math
from typing import NamedTuple

from gradwire_graph.checks import Shape
from gradwire_proto.dtypes import Array


class Diagonal(NamedTuple):
    """The filled elements of a flattened item: `length` of them, `step` apart from `first`, every `period`."""

    first: int
    step: int
    length: int
    period: int

    @classmethod
    def of(cls, shape: Shape, offset: int, wrap: bool) -> "Diagonal":
        rows, n = shape[0], shape[-1]
        step = sum(n**power for power in range(len(shape)))
        # The element of row i is in column i + offset, which must exist.
        start, stop = max(0, -offset), min(rows, n, n - offset)
        period = n * (n + 1) if wrap and rows > n + 1 else math.prod(shape)
        return cls(start * step + offset, step, stop - start, period) if start < stop else cls(0, step, 0, period)

    def zero(self, items: Array) -> None:
        """Set the filled elements of a contiguous stack of flattened items to zero."""
        count, size = items.shape
        elements = slice(self.first, self.first + self.length * self.step, self.step)
        whole = size - size % self.period
        items[:, :whole].reshape(count, -1, self.period)[:, :, elements] = 0
        items[:, whole:][:, elements] = 0
