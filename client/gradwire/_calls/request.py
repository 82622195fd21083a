"""From a caller's arguments to a checked request, and from a result message to an array. No I/O."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire._arguments import as_array
from gradwire._held.array import Held
from gradwire_graph.plans import Plan, plan_call
from gradwire_proto import codec
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import InternalError, InvalidArgumentError
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2

# What a call returns: one array, or a tuple of several.
Results = Array | tuple[Array, ...]


@dataclass(slots=True)
class Request:
    plan: Plan
    arrays: dict[str, Array]  # those whose values are read; they may still share the caller's memory
    held: Mapping[str, Held]  # of those, the ones that a server may have already
    timed: bool = False  # whether to ask the server where the time went
    profiled: bool = False  # and, for a program, to which kernels
    # For a program: the user's line for each step, and what makes its results into the value that is returned.
    places: Sequence[object] = ()
    finish: Callable[[Sequence[Array]], Any] | None = None
    copied: bool = False  # whether the arrays are already safe from changes by the caller
    servers_lost: int = 0  # how many have died, or dropped the connection, while they had it

    def copy_arrays(self) -> None:
        """Makes them safe from changes by the caller."""
        if not self.copied:
            for name, array in self.arrays.items():
                if name not in self.held:
                    self.arrays[name] = np.array(array, order="C")


def build_request(op: str, tensors: Mapping[str, Any], **params: Hashable) -> Request:
    """Check a call. `tensors` are in the order of their fields, and None where absent."""
    arrays, arguments, has_stand_ins = {}, [], False
    for name, value in tensors.items():
        if type(value) is not np.ndarray or not value.dtype.isnative:
            if value is None:
                continue
            if isinstance(value, Spec | Held):
                has_stand_ins = True
            else:
                value = as_array(op, name, value)
        arrays[name] = value
        arguments.append((name, value.shape, value.dtype))
    plan = plan_call(op, tuple(arguments), tuple(params.items()))
    if not has_stand_ins and len(arrays) == len(plan.read):
        return Request(plan, arrays, {})
    held = {name: arrays[name] for name in plan.read if isinstance(arrays[name], Held)}
    for name in plan.read:
        if isinstance(arrays[name], Spec):
            raise InvalidArgumentError(f"{op}: {name} is a Spec, but its values are needed; pass the array")
    return Request(plan, {name: held[name]._array() if name in held else arrays[name] for name in plan.read}, held)


def check_result(plan: Plan, result: service_pb2.Result) -> None:
    """Raise the result's error, if it has one. Otherwise it must be the tensors that the rule promised."""
    if result.HasField("error"):
        raise codec.read_error(result.error)
    got = [(tuple(tensor.dims[:]), str(codec.DTYPES_BY_CODE.get(tensor.dtype))) for tensor in result.tensors]
    if got != (promised := [(spec.shape, str(spec.dtype)) for spec in plan.results]):
        raise InternalError(f"{plan.op}: the server's reply has the tensors {got}; expected {promised}")


def read_arrays(plan: Plan, result: service_pb2.Result) -> list[Array]:
    check_result(plan, result)
    arrays = []
    for spec, tensor in zip(plan.results, result.tensors, strict=True):
        if len(data := tensor.data) != spec.nbytes:
            raise InternalError(f"{plan.op}: the server's reply has {len(data)} bytes; expected {spec.nbytes}")
        arrays.append(new_array(spec, data))
    return arrays


def one_or_tuple(arrays: list[Array]) -> Results:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def new_array(spec: Spec, contents: Contents) -> Array:
    # NumPy's own copy would let go of the GIL, and queue for it behind the thread that is making calls.
    return np.ndarray(spec.shape, spec.dtype, bytearray(contents))
