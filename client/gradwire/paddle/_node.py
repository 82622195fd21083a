"""Puts a backward pass of our own into Paddle's graph.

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

# From copies of the inputs, and a cotangent or None for each output, to the gradients of the inputs that need one.
Gradients = Callable[[list[Tensor], list[Any]], Sequence[Tensor]]


def connected(inputs: Sequence[Tensor], outputs: Sequence[Tensor], gradients: Gradients) -> Sequence[Tensor]:
    """The outputs, as functions of the inputs."""
    if not outputs or not needing_gradients(inputs):
        return outputs
    with paddle.amp.auto_cast(enable=False):
        return _Node(gradients).connect(inputs, outputs)


def needing_gradients(tensors: Sequence[Tensor]) -> list[int]:
    return [index for index, x in enumerate(tensors) if paddle.is_grad_enabled() and not x.stop_gradient]


def present(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}


class _Node:
    """One use of an op. Paddle's graph owns it, out of the collector's sight, so it holds nothing downstream."""

    def __init__(self, gradients: Gradients) -> None:
        self._compute: Any = gradients
        self._has_run = False
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def connect(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._outputs = [(output.shape, output.dtype) for output in outputs]
        # Copies, since the caller may edit them in place. A second derivative goes back through them.
        self._compute = functools.partial(self._compute, [x.clone() for x in inputs])
        self._wanted = needing_gradients(inputs)
        # A product saves its factors, so Paddle frees these ones when we may free what we have saved.
        ones = np.ones(len(outputs), np.float32)
        weakref.finalize(ones, self._free)

        entries = [_hooked(inputs[i].clone(), functools.partial(self._hand_over, i)) for i in self._wanted]
        hub = paddle.concat([paddle.zeros([len(outputs)], "float32"), _thread_from(entries)])
        hub = _hooked(hub * paddle.from_dlpack(ones), self._run)
        # The gradient that comes back through this factor needs a gradient itself just when `create_graph` is set.
        hub = hub * paddle.to_tensor(1.0, "float32", hub.place, stop_gradient=False)
        results = []
        for index, output in enumerate(outputs):
            # A one reaches the hub from each output that a backward pass goes through.
            spoke = _hooked(hub[index : index + 1].clone(), paddle.ones_like)
            results.append(_hung_on(_thread_from([spoke]), output, functools.partial(self._note, index)))
        return tuple(results)

    def _free(self) -> None:
        if self._has_run:  # `recompute` frees saved tensors at once, and still comes back to us
            self._compute = None

    def _note(self, index: int, cotangent: Tensor) -> None:
        shape, dtype = self._outputs[index]
        self._cotangents[index] = cotangent.reshape(shape).astype(dtype)

    def _run(self, used: Tensor) -> None:
        self._has_run = True
        noted, self._cotangents = self._cotangents, {}
        with paddle.set_grad_enabled(not used.stop_gradient):
            gradients = self._compute([noted[index] if is_used else None for index, is_used in enumerate(used.numpy())])
        self._gradients = dict(zip(self._wanted, gradients, strict=True))

    def _hand_over(self, index: int, _: Tensor) -> Tensor:
        return self._gradients.pop(index)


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
