"""Gives a Paddle op the server's first and second derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import paddle
from paddle import Tensor

from gradwire._adapters.backward import Backward
from gradwire._adapters.program import UnsupportedDerivativeError
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire._internals.paddle import set_translator
from gradwire._tensors import array_of_paddle
from gradwire.paddle._node import connected, needing_gradients, present
from gradwire.paddle._tensors import spec_of, to_tensor
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import UnsupportedError

Forward = Callable[..., Sequence[Tensor]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def dynamic(function: _Function) -> _Function:
    """Keeps a function, and all that it calls, out of `to_static`."""

    @functools.wraps(function)
    def untranslated(*args: Any, **kwargs: Any) -> Any:
        translator = set_translator(None)
        try:
            if not paddle.in_dynamic_mode():
                raise UnsupportedError("gradwire.paddle works in dynamic mode only; keep it out of static graphs")
            return function(*args, **kwargs)
        finally:
            set_translator(translator)

    return paddle.jit.marker.force_dynamic(untranslated)  # type: ignore[return-value]


@dynamic
def apply(remote: Remote, rule: Rule, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `forward(*inputs)`."""
    if not paddle.is_grad_enabled() or all(x.stop_gradient or spec_of(x).dtype not in INEXACT for x in inputs):
        return tuple(forward(*inputs))
    outputs = forward(*[x.detach() for x in inputs])
    if any(spec_of(output).dtype not in INEXACT for output in outputs):
        return tuple(outputs)
    backward, wanted = Backward(remote, rule, tuple(map(spec_of, inputs))), needing_gradients(inputs)
    # The numbers of the tensors that the rule keeps, among the inputs and then the outputs.
    count = len(inputs)
    kept = rule.keep(range(count), range(count, count + len(outputs)))
    saved = {number: outputs[number - count].detach().clone() for number in kept if number >= count}

    def gradients(inputs: list[Tensor], cotangents: list[Tensor | None]) -> Sequence[Tensor]:
        call, given = backward.of(cotangents), present(cotangents).values()
        arrays = [array_of_paddle(x) for x in (*[saved[n] if n in saved else inputs[n] for n in kept], *given)]
        results = call(*arrays)
        found = (
            _own(forward, inputs, cotangents) if results is None else [to_tensor(x, inputs[0].place) for x in results]
        )
        needed = needing_gradients([*inputs, *given])

        def second(sources: list[Tensor], seeds: list[Tensor | None]) -> Sequence[Tensor]:
            by_input = {wanted[index]: array_of_paddle(seed) for index, seed in present(seeds).items()}
            totals = call.second_derivative(arrays, by_input)
            return connected(sources, [to_tensor(totals[index], sources[index].place) for index in needed], refuse)

        return connected([*inputs, *given], [found[index] for index in wanted], second)

    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedDerivativeError(
            f"{rule.gradient.name}: in Paddle an op has first and second derivatives only; use wrap for higher ones"
        )

    return tuple(connected(inputs, outputs, gradients))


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
