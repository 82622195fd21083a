"""One op's backward pass, from arrays to arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire._adapters.program import RemoteProgram
from gradwire._adapters.remote import Remote
from gradwire._adapters.rules import Rule
from gradwire._calls.request import Request, build_request
from gradwire._trace.arrays.tracer import Tracer, lift, steps
from gradwire._trace.transforms.derivatives import vjp
from gradwire._trace.transforms.staging import zeros
from gradwire_graph.ops.gradients import Gradient
from gradwire_proto.dtypes import Array, round_into
from gradwire_proto.spec import Spec


@dataclass(frozen=True)
class Backward:
    """It takes the arrays that the rule keeps, and then the cotangents of those outputs that are `given` one."""

    remote: Remote
    rule: Rule
    results: tuple[Spec, ...]  # those of the op's inputs
    given: tuple[bool, ...] = ()
    batch: tuple[tuple[int, frozenset[int]], ...] = ()  # each axis of vmap's: its size, and the arrays that lack it

    def __call__(self, *arrays: Array) -> tuple[Array, ...] | None:
        def request(client: Any) -> Request:
            op, tensors = self._applied_to(arrays)
            return build_request(op.name, tensors, **{name: getattr(op, name) for name in op.params})

        result = self.remote.call(request)
        if result is None:
            return None
        return tuple(map(_in_dtype, self.results, result if isinstance(result, tuple) else [result]))

    def of(self, cotangents: Sequence[Any]) -> "Backward":
        """For a cotangent or None for each output."""
        return dataclasses.replace(self, given=tuple([each is not None for each in cotangents]))

    def over(self, size: int, mapped: Sequence[bool]) -> "Backward":
        """An empty `mapped` means all."""
        results = tuple(Spec((size, *spec.shape), spec.dtype) for spec in self.results)
        shared = frozenset(index for index, is_mapped in enumerate(mapped) if not is_mapped)
        return dataclasses.replace(self, results=results, batch=((size, shared), *self.batch))

    def program(self, inputs: Sequence[Spec]) -> RemoteProgram:
        return RemoteProgram.traced(self.remote, self.rule.gradient.name, self._traced, inputs)

    def transposed(self, kept: Sequence[Spec], outputs: Sequence[Spec]) -> RemoteProgram:
        """Forward mode: from the kept arrays and the inputs' tangents to the outputs' tangents."""

        def tangents(*arrays: Tracer) -> Any:
            _, transpose = vjp(lambda *g: self.of(g)._traced(*arrays[: len(kept)], *g), *map(zeros, outputs))
            return transpose(arrays[len(kept) :])

        return RemoteProgram.traced(self.remote, self.rule.gradient.name, tangents, [*kept, *self.results])

    def second_derivative(self, arrays: Sequence[Array], seeds: Mapping[int, Array]) -> list[Array]:
        """From cotangents of the gradients, by input, to the gradients of the op's inputs and of the given cotangents.

        What the kept outputs owe to the inputs is included, for a framework that cannot go back through those.
        """
        count, outputs = len(self.results), len(self.given)
        kept = self.rule.keep(range(count), range(count, count + outputs))
        program = self.program([Spec(x.shape, x.dtype) for x in arrays]).vjp(range(len(arrays)), list(seeds))
        partials = program(*arrays, *seeds.values())
        assert partials is not None
        by_number = dict(zip(kept, partials, strict=False))
        totals = [by_number.get(index, np.zeros(spec.shape, spec.dtype)) for index, spec in enumerate(self.results)]
        if through := [by_number[number] for number in kept if number >= count]:
            again = dataclasses.replace(self, remote=program.remote, given=(True,) * outputs)
            totals = [*map(np.add, totals, again(*arrays[: len(kept)], *through) or ())]
        return [*totals, *partials[len(kept) :]]

    def _applied_to(self, arrays: Sequence[Any]) -> tuple[Gradient, dict[str, Any]]:
        """The call's op and tensors. It has no notion of an array that a batch shares, so each is repeated."""
        for axis, (size, shared) in enumerate(self.batch):
            arrays = [_repeated(x, axis, size) if index in shared else x for index, x in enumerate(arrays)]
        count = len(arrays) - sum(self.given)
        rest = iter(arrays[count:])
        cotangents = [next(rest) if given else None for given in self.given]
        tensors = self.rule.tensors(self.results, arrays[:count], cotangents)
        return self.rule.op_for(tensors, len(self.batch)), tensors

    def _traced(self, *arrays: Tracer) -> list[Tracer]:
        op, tensors = self._applied_to(arrays)
        gradients = steps(op, *[zeros(x) if isinstance(x, Spec) else x for x in tensors.values()])
        return [lift(x, spec.dtype) for x, spec in zip(gradients, self.results, strict=True)]


def _repeated(x: Any, axis: int, size: int) -> Any:
    return np.broadcast_to(np.expand_dims(x, axis), (*x.shape[:axis], size, *x.shape[axis:]))


def _in_dtype(spec: Spec, gradient: Array) -> Array:
    """Under mixed precision an op's outputs, and so its gradient, may be wider than its input."""
    if gradient.dtype == spec.dtype:
        return gradient
    with np.errstate(over="ignore"):
        round_into(rounded := np.empty(spec.shape, spec.dtype), gradient)
    return rounded
