"""A whole NumPy function as one op of a framework."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._adapters.program import RemoteProgram
from gradwire._adapters.remote import Remote
from gradwire._adapters.source import Source
from gradwire._client import Client
from gradwire._functions.arguments import Arguments, by_key, is_array
from gradwire._functions.results import result_leaves
from gradwire._trace.arrays.tracer import Tracer, lift
from gradwire._trace.recorder.invalid import Invalid
from gradwire._trace.transforms.staging import static_values
from gradwire._trace.trees import LEAF, Structure, flatten
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec


class Wrapped:
    """One call of the function, with the framework's tensors taken out of its arguments."""

    structure: Structure  # of its result, once it has been traced

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], tensor_type: type
    ) -> None:
        self._fn, self._arguments = fn, Arguments(len(args))
        for key, value in by_key(args, kwargs):
            leaves, structure = flatten(value)
            if not any(isinstance(leaf, tensor_type) for leaf in leaves):
                leaves, structure = [value], LEAF
            self._arguments.leaves += leaves
            self._arguments.structures[key] = structure
        self._places = [place for place, leaf in enumerate(self._arguments.leaves) if isinstance(leaf, tensor_type)]

    def take_tensors(self) -> list[Any]:
        """It keeps none, since a framework may keep this for longer than it lets a tensor live."""
        leaves = self._arguments.leaves
        tensors = [leaves[place] for place in self._places]
        for place in self._places:
            leaves[place] = None
        return tensors

    def traced(
        self, client: Client, inputs: Sequence[Spec], invalid: Invalid, allowed: Callable[[DType], DType] = np.dtype
    ) -> RemoteProgram:
        """For tensors like these. `allowed` narrows a dtype that the framework does not have."""

        def outputs(*tracers: Tracer) -> list[Tracer]:
            given = dict(zip(self._places, tracers, strict=True))
            leaves = [given.get(place, lift(x) if is_array(x) else x) for place, x in enumerate(self._arguments.leaves)]
            results, self.structure = result_leaves(self._arguments.call(self._fn, leaves))
            return [lift(x, allowed(_result_dtype(x.dtype, inputs))) for x in results]

        trace = functools.partial(RemoteProgram.traced, Remote(client, None), "wrap", outputs, inputs, invalid)
        return dataclasses.replace(trace(), source=Source(self._fn, self._other_arguments, trace))

    def _other_arguments(self) -> list[Any]:
        structures = self._arguments.structures.values()
        return [*self._arguments.leaves, *[value for each in structures for value in static_values(each)]]


def is_loss(program: RemoteProgram) -> bool:
    """Whether its gradients can come with its value, since their only cotangent is a factor."""
    first, *others = program.results
    return not others and not first.shape and first.dtype in dtypes.REAL


def _result_dtype(dtype: DType, inputs: Sequence[Spec]) -> DType:
    """In the widest precision of the tensors, so that a float32 job stays one beside float64 data."""
    real = [dtypes.real_dtype(spec.dtype) for spec in inputs if spec.dtype in dtypes.INEXACT]
    if dtype not in dtypes.INEXACT or not real:
        return dtype
    widest = real[0] if len(set(real)) == 1 else dtypes.compute_dtype(*real)
    return dtypes.compute_dtype(widest, dtypes.COMPLEX64) if dtype.kind == "c" else widest
