"""The gradient of filling a diagonal: the cotangent, with the filled cells set to zero."""

import math
from typing import NamedTuple

from gradwire_graph.rules.base import Plan
from gradwire_server.ops.base import Op, Outcome, Primitives, Stack
from gradwire_server.ops.layout import Layout, Shape, Signature


class Diagonal(NamedTuple):
    """The filled cells of a flattened item: `length` of them, `step` apart from `first`, every `period`."""

    first: int
    step: int
    length: int
    period: int

    @classmethod
    def of(cls, shape: Shape, offset: int, wrap: bool) -> "Diagonal":
        rows, n = shape[0], shape[-1]
        step = sum(n**power for power in range(len(shape)))
        # The cell of row i is in column i + offset, which must exist.
        start, stop = max(0, -offset), min(rows, n, n - offset)
        period = n * (n + 1) if wrap and rows > n + 1 else math.prod(shape)
        return cls(start * step + offset, step, stop - start, period) if start < stop else cls(0, step, 0, period)

    def zero(self, items: Stack) -> None:
        """Set the filled cells of a contiguous stack of flattened items to zero."""
        count, size = items.shape
        cells = slice(self.first, self.first + self.length * self.step, self.step)
        whole = size - size % self.period
        items[:, :whole].reshape(count, -1, self.period)[:, :, cells] = 0
        items[:, whole:][:, cells] = 0


def layout(plan: Plan) -> Layout:
    shape = plan.specs["out_grad"].shape[plan.params["batch_dims"] :]
    diagonal = Diagonal.of(shape, plan.params["offset"], plan.params["wrap"])
    flat = (math.prod(shape),)
    return Layout.of(plan, {"out_grad": flat}, flat, params=diagonal, temporaries=1, moves_only=True)


def formula(be: Primitives, signature: Signature, dy: Stack) -> Outcome:
    dx = dy.copy()
    Diagonal(*signature.params).zero(dx)
    return Outcome((dx,))


OP = Op(layout, formula)
