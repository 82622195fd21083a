"""From a caller's arguments to a checked request, and from a result message to an array. No I/O."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire_proto import codec
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.errors import InternalError, InvalidArgumentError
from gradwire_proto.rules import plan_call
from gradwire_proto.rules.base import Plan
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2


@dataclass(slots=True)
class Request:
    plan: Plan
    arrays: dict[str, Array]  # those whose values are read; they may still share the caller's memory
    timed: bool = False  # whether to ask the server where the time went


def build_request(op: str, tensors: Mapping[str, Any], **params: Hashable) -> Request:
    """Check a call. `tensors` are in the order of their fields, and None where absent."""
    arrays, arguments, has_specs = {}, [], False
    for name, value in tensors.items():
        if type(value) is not np.ndarray or not value.dtype.isnative:
            if value is None:
                continue
            value = _as_array(op, name, value)
            has_specs |= isinstance(value, Spec)
        arrays[name] = value
        arguments.append((name, value.shape, value.dtype))
    plan = plan_call(op, tuple(arguments), tuple(params.items()))
    if has_specs or len(arrays) > len(plan.read):
        arrays = {name: arrays[name] for name in plan.read}
        for name, value in arrays.items():
            if isinstance(value, Spec):
                raise InvalidArgumentError(f"{op}: {name} is a Spec, but its values are needed; pass the array")
    return Request(plan, arrays)


def integer(op: str, name: str, value: Any) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArgumentError(f"{op}: {name} is {value!r}; expected an integer")


def integers(op: str, name: str, value: Any) -> tuple[int, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
    return tuple([integer(op, name, each) for each in (value if several else (value,))])


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidArgumentError(f"{op}: {name} is {value!r}; expected True or False")
    return bool(value)


def _as_array(op: str, name: str, value: Any) -> Array | Spec:
    if isinstance(value, Spec):
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise InvalidArgumentError(f"{op}: {name} is a masked array, whose mask would be lost; use .filled()")
        try:
            # DLPack comes second because it drops the flag by which PyTorch marks a view as negated.
            dlpack_only = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            value = np.from_dlpack(value) if dlpack_only else np.asarray(value)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InvalidArgumentError(f"{op}: {name} cannot be read as an array: {error}") from error
    array: Array = value
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def check_result(plan: Plan, result: service_pb2.Result) -> Spec:
    """Raise the result's error, if it has one. Otherwise it must be the tensor that the rule promised."""
    if result.HasField("error"):
        raise codec.read_error(result.error)
    (spec,), tensors = plan.results, result.tensors
    if len(tensors) != 1 or (tensor := tensors[0]).dtype != codec.DTYPE_CODES[spec.dtype]:
        raise InternalError(f"{plan.op}: the server's reply is not one tensor of dtype {spec.dtype}")
    if (shape := tuple(tensor.dims[:])) != spec.shape:
        raise InternalError(f"{plan.op}: the server's reply has shape {shape}; expected {spec.shape}")
    return spec


def read_result(plan: Plan, result: service_pb2.Result) -> Array:
    spec, data = check_result(plan, result), result.tensors[0].data
    if len(data) != spec.nbytes:
        raise InternalError(f"{plan.op}: the server's reply has {len(data)} bytes; expected {spec.nbytes}")
    return new_array(spec, data)


def new_array(spec: Spec, contents: Contents) -> Array:
    # NumPy's own copy would let go of the GIL, and queue for it behind the thread that is making calls.
    return np.ndarray(spec.shape, spec.dtype, bytearray(contents))
