"""The gradients that only select elements of their cotangents."""

import math
from typing import Any

from gradwire_graph.checks import Shape, check_cotangent_dtype, check_matrix, check_shape
from gradwire_graph.graph import Node, where
from gradwire_graph.ops.gradient_op import Gradient
from gradwire_graph.ops.shape_ops import Concatenate, FillDiagonal, check_fillable
from gradwire_graph.ops.sources import band
from gradwire_proto.dtypes import ALL, compute_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class _Mask(Gradient):
    @property
    def moves_only(self) -> bool:
        return True


class LuUnpackGrad(_Mask):
    name = "lu_unpack_grad"
    tensors, required = ("l_grad", "u_grad", "x"), ()

    @property
    def unread(self) -> tuple[str, ...]:
        return ("x",)

    def check(self, l_grad: Spec | None, u_grad: Spec | None, x: Spec | None) -> Spec:
        if x is None:
            x = _packed(l_grad, u_grad)
        check_matrix("x", x)
        *batch, m, n = x.shape
        k = min(m, n)
        for name, grad, shape in (("l_grad", l_grad, (*batch, m, k)), ("u_grad", u_grad, (*batch, k, n))):
            if grad is not None:
                check_cotangent_dtype(name, grad, "x", x)
                check_shape(name, grad, shape, f"as x has shape {x.shape}")
        return x

    def formula(self, l_grad: Node | None, u_grad: Node | None, x: Node | None) -> Node:
        """dA is dL below the diagonal, and dU on and above it."""
        like = x or l_grad
        assert like is not None
        m, n = like.shape[-2], (x or u_grad or like).shape[-1]
        batch, k = like.shape[:-2], min(m, n)
        lower = l_grad or like.graph.full((*batch, m, k), 0, like.dtype)
        upper = u_grad or like.graph.full((*batch, k, n), 0, like.dtype)
        square = where(band(like.graph, k, k, 0, k), upper.part(-1, 0, k), lower.part(-2, 0, k))
        if m > n:
            return Concatenate(len(batch))(square, lower.part(-2, k, m))
        return Concatenate(len(batch) + 1)(square, upper.part(-1, k, n)) if n > m else square


class FillDiagonalGrad(_Mask):
    name, params, dtypes = "fill_diagonal_grad", ("offset", "wrap", "batch_dims"), ALL
    tensors = required = ("out_grad",)
    offset: int
    wrap: bool
    batch_dims: int

    def check(self, out_grad: Spec) -> Spec:
        check_fillable("out_grad", out_grad, self.batch_dims)
        return out_grad

    def wire_params(self, *inputs: Spec) -> dict[str, Any]:
        # Any offset past the last column fills nothing, and this way it fits the wire's 64 bits.
        n = inputs[0].shape[-1]
        return super().wire_params() | {"offset": max(-n, min(self.offset, n))}

    def as_items(self, *inputs: Spec) -> tuple[int, Gradient, list[Shape]]:
        batch, item = inputs[0].shape[: self.batch_dims], inputs[0].shape[self.batch_dims :]
        if math.prod(item) == 1:
            item = (1, 1)  # leaves room for the axis of a stack, whatever the rank
        return math.prod(batch), FillDiagonalGrad(self.offset, self.wrap, 0), [item]

    def batch(self, *inputs: Node) -> Node:
        return FillDiagonalGrad(self.offset, self.wrap, self.batch_dims + 1)(*inputs)

    def formula(self, out_grad: Node) -> Node:
        zero = out_grad.graph.constant(0, out_grad.dtype)
        return FillDiagonal(self.offset, self.wrap, self.batch_dims)(out_grad, zero)


def _packed(l_grad: Spec | None, u_grad: Spec | None) -> Spec:
    """The matrix that factors with these cotangents were unpacked from."""
    if l_grad is None or u_grad is None:
        absent = "l_grad" if l_grad is None else "u_grad"
        raise InvalidArgumentError(f"x is missing; without {absent}, only x can give the result's shape")
    check_matrix("l_grad", l_grad)
    check_matrix("u_grad", u_grad)
    *batch, m, k = l_grad.shape
    n = u_grad.shape[-1]
    if u_grad.shape != (*batch, k, n) or k != min(m, n):
        raise InvalidArgumentError(
            f"l_grad has shape {l_grad.shape} and u_grad {u_grad.shape}; "
            "expected (..., m, k) and (..., k, n) with k = min(m, n)"
        )
    same = l_grad.dtype == u_grad.dtype
    return Spec((*batch, m, n), l_grad.dtype if same else compute_dtype(l_grad.dtype, u_grad.dtype))
