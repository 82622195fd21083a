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
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from gradwire._adapters.backward import SECOND_DERIVATIVES, Backward
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire_proto.dtypes import BFLOAT16, INEXACT, Array
from gradwire_proto.errors import UnsupportedError
from gradwire_proto.spec import Spec

Forward = Callable[..., Sequence[Tensor]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def dynamic(function: _Function) -> _Function:
    """Keeps a function, and all that it calls, out of `to_static`."""

    @functools.wraps(function)
    def untranslated(*args: Any, **kwargs: Any) -> Any:
        translator = core.set_eval_frame(None)
        try:
            if not paddle.in_dynamic_mode():
                raise UnsupportedError("gradwire.paddle works in dynamic mode only; keep it out of static graphs")
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(translator)

    return paddle.jit.marker.force_dynamic(untranslated)  # type: ignore[return-value]


@dynamic
def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `forward(*inputs)`."""
    if not paddle.is_grad_enabled() or all(x.stop_gradient or spec_of(x).dtype not in INEXACT for x in inputs):
        return tuple(forward(*inputs))
    outputs = forward(*[x.detach() for x in inputs])
    if any(spec_of(output).dtype not in INEXACT for output in outputs):
        return tuple(outputs)
    backward, place = Backward(remote, rule, tuple(map(spec_of, inputs))), inputs[0].place
    # Copies, since the caller may edit any of these in place.
    kept = [tensor.detach().clone() for tensor in rule.keep(inputs, outputs)]
    spare = [x.detach().clone() for x in inputs] if remote.fallback else []

    def gradients(*cotangents: Tensor | None) -> list[Tensor]:
        arrays = backward(*[None if x is None else to_array(x) for x in (*kept, *cotangents)])
        return _own(forward, spare, cotangents) if arrays is None else [to_tensor(array, place) for array in arrays]

    return Node(gradients, backward.refuse).connect(inputs, outputs)


class Node:
    """One use of an op. Paddle's graph owns it, out of the collector's sight, so it holds nothing downstream."""

    def __init__(self, gradients: Callable[..., Sequence[Tensor]], refusal: Callable[[str], Exception]) -> None:
        """`gradients` takes a cotangent or None for each output, and gives a gradient for each input."""
        self._compute: Any = gradients
        self._refusal = refusal
        self._has_run = False
        self._cotangents: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}

    def connect(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with paddle.amp.auto_cast(enable=False):
            return self._connect(inputs, outputs)

    def _connect(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._outputs = [(output.shape, output.dtype) for output in outputs]
        self._upstream = _thread_from(inputs)
        self._wanted = [index for index, x in enumerate(inputs) if not x.stop_gradient]
        # A product saves its factors, so Paddle frees these ones when we may free what we have saved.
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
            self._compute = None

    def _note(self, index: int, cotangent: Tensor) -> None:
        shape, dtype = self._outputs[index]
        self._cotangents[index] = cotangent.reshape(shape).astype(dtype)

    def _run(self, used: Tensor) -> None:
        self._has_run = True
        noted, self._cotangents = self._cotangents, {}
        gradients = self._compute(*[noted[index] if is_used else None for index, is_used in enumerate(used.numpy())])
        # A second derivative would go through here, and without a graph it would be zero.
        sources = _thread_from([self._upstream, *noted.values()])
        refuse = functools.partial(_refuse, self._refusal)
        self._gradients = {index: _hung_on(sources, gradients[index], refuse) for index in self._wanted}

    def _hand_over(self, index: int, _: Tensor) -> Tensor:
        return self._gradients.pop(index)


def _own(forward: Forward, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor]:
    inputs: list[Any] = [x.detach() for x in saved]
    for x in inputs:
        x.stop_gradient = False
    with paddle.enable_grad():
        outputs = list(forward(*inputs))
    # Paddle's own backward crashes unless every output has a cotangent.
    dense = [paddle.zeros_like(out) if g is None else g.detach() for out, g in zip(outputs, cotangents, strict=True)]
    paddle.autograd.backward(outputs, dense)  # `paddle.grad` crashes inside another `paddle.grad`
    return [x.grad.detach() for x in inputs]


def _refuse(refusal: Callable[[str], Exception], _: Tensor) -> None:
    raise refusal(SECOND_DERIVATIVES)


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


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, str(tensor.dtype).removeprefix("paddle."))


def to_array(tensor: Tensor) -> Array:
    array: Array = tensor.numpy()
    return array.view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else array


def to_tensor(array: Array, place: Any) -> Tensor:
    # Paddle reads uint16 as the bits of bfloat16.
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place)
