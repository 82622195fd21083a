"""A whole NumPy loss as one op."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from gradwire._adapters.backward import refusal
from gradwire._adapters.loss import Arguments, Evaluation
from gradwire._client import Client
from gradwire.paddle._autograd import Node, dynamic, spec_of, to_array, to_tensor
from gradwire_graph.loss import OP


def wrap(client: Client, fn: Callable[..., Any]) -> Callable[..., Tensor]:
    """`fn`, a loss for `Client.value_and_grad`, as a differentiable function of tensors.

    The forward pass is the one round trip, and brings the gradients of the tensors that need them.
    """

    @dynamic
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        arguments = Arguments(args, kwargs, Tensor)
        tensors = arguments.tensors(args, kwargs)
        specs = tuple(map(spec_of, tensors))
        wanted = tuple(index for index, x in enumerate(tensors) if paddle.is_grad_enabled() and not x.stop_gradient)
        value, *gradients = Evaluation(client, fn, arguments, specs, wanted)(*map(to_array, tensors))
        loss, places = to_tensor(value, tensors[0].place if tensors else None), [tensors[i].place for i in wanted]
        if not wanted:
            return loss

        def scaled(g: Tensor) -> list[Tensor]:
            products = [(to_array(g) * each).astype(each.dtype) for each in gradients]
            return list(map(to_tensor, products, places))

        return Node(scaled, lambda what: refusal(OP, what)).connect([tensors[index] for index in wanted], [loss])[0]

    return wrapped
