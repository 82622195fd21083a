"""A whole NumPy loss as one op of a framework."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire._adapters.backward import UnsupportedDerivativeError, in_dtype, refusal
from gradwire._client import Client
from gradwire_graph.loss import OP
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Arguments:
    """Those of one call to a wrapped loss, with the framework's tensors taken out."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensor_type: type) -> None:
        values = [*args, *kwargs.values()]
        self._keywords = list(kwargs)
        self.places = [place for place, value in enumerate(values) if isinstance(value, tensor_type)]
        self._others = [None if place in self.places else value for place, value in enumerate(values)]
        if _holds(self._others, tensor_type):
            raise InvalidArgumentError(
                f"{OP}: a tensor in a list, tuple or dict would get no gradient; pass each as an argument of its own"
            )

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        values = [*args, *kwargs.values()]
        return [values[place] for place in self.places]

    def filled(self, arrays: Sequence[Array]) -> list[Any]:
        given = dict(zip(self.places, arrays, strict=True))
        return [given.get(place, other) for place, other in enumerate(self._others)]

    def positional(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        count = len(self._others) - len(self._keywords)
        return lambda *values: fn(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))


@dataclass(frozen=True, eq=False)
class Evaluation:
    """From the arrays of the tensors to the loss and the gradients of those `wanted`, in one round trip."""

    client: Client
    fn: Callable[..., Any]
    arguments: Arguments
    inputs: tuple[Spec, ...]
    wanted: tuple[int, ...]
    batch: tuple[int, ...] = ()

    @property
    def results(self) -> tuple[Spec, ...]:
        specs = [Spec((), _loss_dtype(self.inputs)), *[self.inputs[index] for index in self.wanted]]
        return tuple(Spec(self.batch + spec.shape, spec.dtype) for spec in specs)

    def __call__(self, *arrays: Array) -> tuple[Array, ...]:
        argnums = [self.arguments.places[index] for index in self.wanted]
        function = self.client.value_and_grad(self.arguments.positional(self.fn), argnums)
        items = [self.arguments.filled([array[*item, ...] for array in arrays]) for item in np.ndindex(self.batch)]
        if self.batch:  # a program has no batch dimension, so each item is a call, and they travel together
            outcomes = [future.result() for future in [function.future(*item) for item in items]]
        else:
            outcomes = [function(*items[0])]
        rows = [(value, *gradients) for value, gradients in outcomes]
        return tuple(
            in_dtype(spec, np.array([row[index] for row in rows]).reshape(spec.shape))
            for index, spec in enumerate(self.results)
        )

    def over(self, size: int) -> "Evaluation":
        return dataclasses.replace(self, batch=(size, *self.batch))

    def refuse(self, what: str) -> UnsupportedDerivativeError:
        return refusal(OP, what)


def _holds(value: Any, kind: type) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, kind) or any(_holds(part, kind) for part in parts)


def _loss_dtype(inputs: Sequence[Spec]) -> DType:
    """The widest real precision of the tensors, so that a float32 job stays one beside float64 data."""
    real = [dtypes.real_dtype(spec.dtype) for spec in inputs if spec.dtype in dtypes.INEXACT]
    return real[0] if len(set(real)) == 1 else dtypes.compute_dtype(*real)
