"""Puts the server's gradient into Paddle's graph.

A PyLayer would be the usual way, but its second backward pass, as `retain_graph` and `jacobian` need, ends in a
segmentation fault. So the outputs are tied to the inputs by ops that move no values, and hooks do the work:

    input -> entry -> hub -> one tie for each output -> output

Going back, each output's hook notes its cotangent, the hub's calls the server, and each entry's hands over a gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from gradwire._adapters.backward import Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire_proto.dtypes import BFLOAT16, INEXACT, Array
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec

Forward = Callable[..., Sequence[Tensor]]

_DTYPES = {getattr(paddle, dtype.name): dtype for dtype in INEXACT}


def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `forward(*inputs)`."""
    if not paddle.in_dynamic_mode():
        raise UnsupportedError("gradwire.paddle works in dynamic mode only; keep it out of static graphs")
    if not paddle.is_grad_enabled() or all(x.stop_gradient or x.dtype not in _DTYPES for x in inputs):
        return tuple(forward(*inputs))
    outputs = forward(*[x.detach() for x in inputs])
    if any(output.dtype not in _DTYPES for output in outputs):
        return tuple(outputs)
    with paddle.amp.auto_cast(enable=False):
        return _Node(remote, rule, forward, inputs, outputs).tie(inputs, outputs)


class _Node:
    """One use of an op. Paddle's graph owns it, out of the collector's sight, so it holds nothing downstream."""

    def __init__(
        self, remote: Remote, rule: Rule, forward: Forward, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self._backward = Backward(remote, rule, tuple(Spec(x.shape, _DTYPES[x.dtype]) for x in inputs))
        self._forward = forward
        self._outputs = [(output.shape, output.dtype) for output in outputs]
        # Copies, since the caller may edit any of these in place.
        self._kept = [tensor.detach().clone() for tensor in rule.keep(inputs, outputs)]
        self._inputs = [x.detach().clone() for x in inputs] if remote.fallback else []
        self._upstream = _tie_to(inputs)
        self._wanted = [index for index, x in enumerate(inputs) if not x.stop_gradient]
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def tie(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        entries = [_hooked(inputs[i].clone(), functools.partial(self._hand_over, i)) for i in self._wanted]
        hub = _hooked(paddle.concat([paddle.zeros([len(outputs)], "float32"), _tie_to(entries)]), self._run)
        # A one reaches the hub from each output that a backward pass goes through.
        ties = [_hooked(hub[i : i + 1].clone(), paddle.ones_like)[:0] for i in range(len(outputs))]
        return tuple(_tied(output, ties[i], functools.partial(self._note, i)) for i, output in enumerate(outputs))

    def _note(self, index: int, cotangent: Tensor) -> None:
        shape, dtype = self._outputs[index]
        self._cotangents[index] = cotangent.reshape(shape).astype(dtype)

    def _run(self, used: Tensor) -> None:
        noted, self._cotangents = self._cotangents, {}
        cotangents = [noted[index] if is_used else None for index, is_used in enumerate(used.numpy())]
        arrays = self._backward(*[None if x is None else to_array(x) for x in (*self._kept, *cotangents)])
        gradients = self._own(cotangents) if arrays is None else [to_tensor(a, used.place) for a in arrays]
        # A second derivative would go through here, and without a graph it would be zero.
        sources = _tie_to([self._upstream, *noted.values()])
        refuse = functools.partial(_refuse, self._backward)
        self._gradients = {index: _tied(gradients[index], sources, refuse) for index in self._wanted}

    def _hand_over(self, index: int, _: Tensor) -> Tensor:
        return self._gradients.pop(index)

    def _own(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        inputs: list[Any] = [x.detach() for x in self._inputs]
        for x in inputs:
            x.stop_gradient = False
        with paddle.enable_grad():
            outputs = list(self._forward(*inputs))
        # Paddle's own backward crashes unless every output has a cotangent.
        dense = [
            paddle.zeros_like(out) if g is None else g.detach() for out, g in zip(outputs, cotangents, strict=True)
        ]
        paddle.autograd.backward(outputs, dense)  # `paddle.grad` crashes inside another `paddle.grad`
        return [x.grad.detach() for x in inputs]


def _refuse(backward: Backward, _: Tensor) -> None:
    raise backward.refuse("second derivatives, and forward mode by way of them, are")


def _hooked(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Tensor:
    if not tensor.stop_gradient:
        tensor.register_hook(hook)
    return tensor


def _tie_to(tensors: Sequence[Tensor]) -> Tensor:
    """An empty vector that depends on all of `tensors`."""
    return paddle.concat([_flat(tensor)[:0].astype("float32") for tensor in tensors])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape([math.prod(tensor.shape)])  # `flatten` refuses `create_graph`


def _tied(value: Tensor, tie: Tensor, hook: Callable[[Tensor], Any]) -> Tensor:
    """`value`, made to depend on `tie`. `hook` gets its cotangent, flat, after any hooks of the caller's."""
    dtype = paddle.float32 if value.dtype == paddle.bfloat16 else value.dtype  # concat has no bfloat16 backward
    joined = paddle.concat([_flat(value).astype(dtype), tie.astype(dtype)])
    return _hooked(joined, hook).reshape(value.shape).astype(value.dtype)


def to_array(tensor: Tensor) -> Array:
    array: Array = tensor.numpy()
    return array.view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else array


def to_tensor(array: Array, place: Any) -> Tensor:
    # Paddle reads uint16 as the bits of bfloat16.
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place)
