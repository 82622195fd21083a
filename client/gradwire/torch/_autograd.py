"""Puts the server's derivatives of an op into PyTorch's graph.

PyTorch runs the op as ever, and `_Attach` then stands between its outputs and their users. In the backward pass
`_Attach` gives the inputs the server's gradients and PyTorch's own node nothing, or in an outage the reverse.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire._adapters.backward import Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire.torch._remote import OutageError, call_server, present, spec_of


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
        return tuple(output.detach() for output in tensors[len(backward.results) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.remote_backward = backward = inputs[0]
        ctx.outputs, ctx.device = [*map(spec_of, output)], output[0].device
        kept = backward.rule.keep(inputs[1 : 1 + len(backward.results)], output)
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        backward: Backward = ctx.remote_backward
        if given := present(cotangents):
            with contextlib.suppress(OutageError):
                gradients = call_server(backward.of(cotangents), *ctx.saved_tensors, *given.values())
                return None, *gradients, *[None] * len(cotangents)
        return None, *[None] * len(backward.results), *cotangents

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        backward: Backward = ctx.remote_backward
        kept, count = ctx.saved_tensors, len(backward.results)
        changes = [
            torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype.name), device=ctx.device) if x is None else x
            for x, spec in zip(tangents, backward.results, strict=False)
        ]
        with contextlib.suppress(OutageError):
            return tuple(call_server(backward.transposed([*map(spec_of, kept)], ctx.outputs), *kept, *changes))
        return tangents[count:]

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], backward: Backward, *tensors: Tensor) -> Any:
        stacks = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        return _Attach.apply(backward.over(info.batch_size, ()), *stacks), 0  # type: ignore[no-untyped-call]
