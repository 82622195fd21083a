"""Puts the server's gradient into Paddle's graph.

A PyLayer would be the usual way, but its second backward pass, as `retain_graph` and `jacobian` need, ends in a
segmentation fault. So the outputs are tied to the inputs by ops that move no values, and hooks do the work:

    input -> entry -> hub -> a spoke for each output -> output

Going back, each output's hook notes its cotangent, the hub's calls the server, and each entry's hands over a gradient.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from gradwire._adapters.backward import Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire_proto.dtypes import BFLOAT16, INEXACT, Array
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec

Forward = Callable[..., Sequence[Tensor]]

_DTYPES = {getattr(paddle, dtype.name): dtype for dtype in INEXACT}


@paddle.jit.marker.force_dynamic
def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `forward(*inputs)`."""
    # `to_static` would otherwise go on to translate each function that this one calls.
    translator = core.set_eval_frame(None)
    try:
        return _apply(remote, rule, forward, inputs)
    finally:
        core.set_eval_frame(translator)


def _apply(remote: Remote, rule: Rule, forward: Forward, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not paddle.in_dynamic_mode():
        raise UnsupportedError("gradwire.paddle works in dynamic mode only; keep it out of static graphs")
    if not paddle.is_grad_enabled() or all(x.stop_gradient or x.dtype not in _DTYPES for x in inputs):
        return tuple(forward(*inputs))
    outputs = forward(*[x.detach() for x in inputs])
    if any(output.dtype not in _DTYPES for output in outputs):
        return tuple(outputs)
    with paddle.amp.auto_cast(enable=False):
        return _Node(remote, rule, forward, inputs, outputs).connect(inputs, outputs)


class _Node:
    """One use of an op. Paddle's graph owns it, out of the collector's sight, so it holds nothing downstream."""

    def __init__(
        self, remote: Remote, rule: Rule, forward: Forward, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self._backward = Backward(remote, rule, tuple(Spec(x.shape, _DTYPES[x.dtype]) for x in inputs))
        self._forward = forward
        self._outputs = [(output.shape, output.dtype) for output in outputs]
        self._upstream = _thread_from(inputs)
        self._wanted = [index for index, x in enumerate(inputs) if not x.stop_gradient]
        self._has_run = False
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def connect(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # Copies, since the caller may edit any of these in place.
        self._kept = [tensor.detach().clone() for tensor in self._backward.rule.keep(inputs, outputs)]
        self._inputs = [x.detach().clone() for x in inputs] if self._backward.remote.fallback else []
        # A product saves its factors, so Paddle frees these ones when we may free the copies.
        ones = np.ones(len(outputs), np.float32)
        weakref.finalize(ones, self._free)

        entries = [_hooked(inputs[i].clone(), functools.partial(self._hand_over, i)) for i in self._wanted]
        hub = paddle.concat([paddle.zeros([len(outputs)], "float32"), _thread_from(entries)])
        hub = _hooked(hub * paddle.from_dlpack(ones), self._run)
        results = []
        for index, output in enumerate(outputs):
            # A one reaches the hub from each output that a backward pass goes through.
            spoke = _hooked(hub[index : index + 1].clone(), paddle.ones_like)
            results.append(_hung_on(_thread_from([spoke]), output, functools.partial(self._note, index)))
        return tuple(results)

    def _free(self) -> None:
        if self._has_run:  # `recompute` frees saved tensors at once, and still comes back to us
            self._kept = self._inputs = []

    def _note(self, index: int, cotangent: Tensor) -> None:
        shape, dtype = self._outputs[index]
        self._cotangents[index] = cotangent.reshape(shape).astype(dtype)

    def _run(self, used: Tensor) -> None:
        self._has_run = True
        noted, self._cotangents = self._cotangents, {}
        cotangents = [noted[index] if is_used else None for index, is_used in enumerate(used.numpy())]
        arrays = self._backward(*[None if x is None else to_array(x) for x in (*self._kept, *cotangents)])
        gradients = self._own(cotangents) if arrays is None else [to_tensor(a, used.place) for a in arrays]
        # A second derivative would go through here, and without a graph it would be zero.
        sources = _thread_from([self._upstream, *noted.values()])
        refuse = functools.partial(_refuse, self._backward)
        self._gradients = {index: _hung_on(sources, gradients[index], refuse) for index in self._wanted}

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


def _thread_from(tensors: Sequence[Tensor]) -> Tensor:
    """An empty vector that depends on all of `tensors`."""
    return paddle.concat([_flat(tensor)[:0].astype("float32") for tensor in tensors])


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape([math.prod(tensor.shape)])  # `flatten` refuses `create_graph`


def _hung_on(thread: Tensor, value: Tensor, hook: Callable[[Tensor], Any]) -> Tensor:
    """`value`, made to depend on `thread`. `hook` gets its cotangent, flat, after any hooks of the caller's."""
    dtype = paddle.float32 if value.dtype == paddle.bfloat16 else value.dtype  # concat has no bfloat16 backward
    joined = paddle.concat([_flat(value).astype(dtype), thread.astype(dtype)])
    return _hooked(joined, hook).reshape(value.shape).astype(value.dtype)


def to_array(tensor: Tensor) -> Array:
    array: Array = tensor.numpy()
    return array.view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else array


def to_tensor(array: Array, place: Any) -> Tensor:
    # Paddle reads uint16 as the bits of bfloat16.
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place)
