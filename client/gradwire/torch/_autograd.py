"""Puts the server's gradient into PyTorch's graph.

PyTorch runs the op as ever, and `_Attach` then stands between its outputs and their users. In the backward pass
`_Attach` gives the inputs the server's gradients and PyTorch's own node nothing, or in an outage the reverse.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradwire._adapters.backward import FORWARD_MODE, SECOND_DERIVATIVES, Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire_proto.dtypes import ALL, BFLOAT16, Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in ALL}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Makes `torch.compile` break its graph around the function."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


def attach(remote: Remote, rule: Rule, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`outputs`, which PyTorch has computed from `inputs`, with the server as their backward."""
    # Not `requires_grad`, which under vmap is false even for a tensor that does.
    if not torch.is_grad_enabled() or not all(x.is_floating_point() or x.is_complex() for x in (*inputs, *outputs)):
        return tuple(outputs)
    backward = Backward(remote, rule, tuple(map(spec_of, inputs)))
    return _Attach.apply(backward, *inputs, *outputs)  # type: ignore[no-any-return, no-untyped-call]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(backward: Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in tensors[len(backward.inputs) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.remote_backward = backward = inputs[0]
        ctx.save_for_backward(*backward.rule.keep(inputs[1 : 1 + len(backward.inputs)], output))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        backward: Backward = ctx.remote_backward
        if any(cotangent is not None for cotangent in cotangents):
            with contextlib.suppress(_OutageError):
                return None, *_gradients(backward, *ctx.saved_tensors, *cotangents), *[None] * len(cotangents)
        return None, *[None] * len(backward.inputs), *cotangents

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise ctx.remote_backward.refuse(FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], backward: Backward, *tensors: Tensor) -> Any:
        return over_batch(_Attach, info.batch_size, in_dims[1:], backward, tensors)


class _Gradients(torch.autograd.Function):
    """A function of its own, since `once_differentiable` would make second derivatives zero without a word."""

    @staticmethod
    def forward(backward: Backward, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        gradients = backward(*[None if tensor is None else to_array(tensor) for tensor in tensors])
        if gradients is None:
            raise _OutageError
        device = next(tensor.device for tensor in tensors if tensor is not None)
        return tuple(to_tensor(gradient, device) for gradient in gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.remote_backward = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        raise ctx.remote_backward.refuse(SECOND_DERIVATIVES)

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], backward: Backward, *tensors: Tensor | None) -> Any:
        return over_batch(_Gradients, info.batch_size, in_dims[1:], backward, tensors)


class _OutageError(Exception):
    """Carries the news of an outage out through any transforms."""


def over_batch(
    function: Any, size: int, dims: Sequence[int | None], call: Any, tensors: Sequence[Tensor | None]
) -> tuple[tuple[Tensor, ...], int]:
    stacks = [
        None if tensor is None else tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    return function.apply(call.over(size), *stacks), 0


@uncompiled
def _gradients(backward: Backward, *tensors: Tensor | None) -> Any:
    # `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap, which ignores a function's own rule.
    mapped = [tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor) for tensor in tensors]
    if not any(mapped):
        return _Gradients.apply(backward, *tensors)  # type: ignore[no-untyped-call]
    legacy: Any = torch
    legacy._C._vmapmode_increment_nesting()  # the only way to read its level is to change it
    level = legacy._C._vmapmode_decrement_nesting()
    plain: Any = [legacy._remove_batch_dim(x, level, 1, 0) if mapped[i] else x for i, x in enumerate(tensors)]
    dims = [0 if is_mapped else None for is_mapped in mapped]
    gradients, _ = over_batch(_Gradients, len(plain[mapped.index(True)]), dims, backward, plain)
    return [legacy._add_batch_dim(gradient, 0, level) for gradient in gradients]


def spec_of(tensor: Tensor) -> Spec:
    if tensor.dtype not in _DTYPES:
        raise InvalidArgumentError(f"gradwire has no gradients for {tensor.dtype}; cast the tensor to float32")
    return Spec(tensor.shape, _DTYPES[tensor.dtype])


def to_array(tensor: Tensor) -> Array:
    if tensor._is_zerotensor():  # has no memory behind it
        return np.zeros(tensor.shape, _DTYPES[tensor.dtype])
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return tensor.numpy(force=True)


def to_tensor(array: Array, device: torch.device | str) -> Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
