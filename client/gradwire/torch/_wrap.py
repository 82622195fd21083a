"""A whole NumPy loss as one op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire._adapters.backward import FORWARD_MODE, SECOND_DERIVATIVES
from gradwire._adapters.loss import Arguments, Evaluation
from gradwire._client import Client
from gradwire.torch._autograd import over_batch, spec_of, to_array, to_tensor, uncompiled


def wrap(client: Client, fn: Callable[..., Any]) -> Callable[..., Tensor]:
    """`fn`, a loss for `Client.value_and_grad`, as a differentiable function of tensors.

    The forward pass is the one round trip, and brings the gradients of the tensors that need them.
    """

    @uncompiled
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        arguments = Arguments(args, kwargs, Tensor)
        tensors = arguments.tensors(args, kwargs)
        specs = tuple(map(spec_of, tensors))
        wanted = tuple(index for index, x in enumerate(tensors) if torch.is_grad_enabled() and _needs_gradient(x))
        evaluation = Evaluation(client, fn, arguments, specs, wanted)
        return _Loss.apply(evaluation, *tensors)[0]  # type: ignore[no-any-return, no-untyped-call]

    return wrapped


class _Loss(torch.autograd.Function):
    """The gradients are outputs too, so that a second derivative comes back here and can be refused."""

    @staticmethod
    def forward(evaluation: Evaluation, *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays = list(map(to_array, tensors))
        with torch.enable_grad():  # so that PyTorch refuses NumPy a parameter that the loss has closed over
            value, *gradients = evaluation(*arrays)
        devices = [tensors[index].device for index in evaluation.wanted]
        return to_tensor(value, tensors[0].device if tensors else "cpu"), *map(to_tensor, gradients, devices)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.evaluation = inputs[0]
        ctx.save_for_backward(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *second: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(each is not None for each in second):
            raise ctx.evaluation.refuse(SECOND_DERIVATIVES)
        results: list[Tensor | None] = [None] * len(ctx.evaluation.inputs)
        for index, gradient in zip(ctx.evaluation.wanted, ctx.saved_tensors if g is not None else (), strict=False):
            scale = g.to(gradient.device).reshape((*g.shape, *[1] * (gradient.ndim - g.ndim)))  # type: ignore[union-attr]
            results[index] = (scale * gradient).to(gradient.dtype)
        return None, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise ctx.evaluation.refuse(FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], evaluation: Evaluation, *tensors: Tensor) -> Any:
        return over_batch(_Loss, info.batch_size, in_dims[1:], evaluation, tensors)


def _needs_gradient(x: Tensor) -> bool:
    """For any of the transforms that it is under, each of which wraps it."""
    functorch = torch._C._functorch
    return x.requires_grad or (functorch.is_functorch_wrapped_tensor(x) and _needs_gradient(functorch.get_unwrapped(x)))
