"""Tensors and errors, to and from their messages."""

from gradwire_proto import dtypes, errors
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec
from gradwire_proto.v1 import service_pb2, tensor_pb2

DTYPE_CODES: dict[DType, tensor_pb2.Dtype] = {
    dtype: getattr(tensor_pb2, f"DTYPE_{dtype.name.upper()}") for dtype in dtypes.ALL
}
DTYPES_BY_CODE: dict[int, DType] = {code: dtype for dtype, code in DTYPE_CODES.items()}

_REASONS: dict[type[errors.GradwireError], service_pb2.Reason] = {
    errors.InvalidArgumentError: service_pb2.REASON_INVALID_ARGUMENT,
    errors.NotDifferentiableError: service_pb2.REASON_NOT_DIFFERENTIABLE,
    errors.UnsupportedError: service_pb2.REASON_UNSUPPORTED,
    errors.TooLargeError: service_pb2.REASON_TOO_LARGE,
    errors.UnavailableError: service_pb2.REASON_UNAVAILABLE,
    errors.DeadlineExceededError: service_pb2.REASON_DEADLINE_EXCEEDED,
    errors.NotHeldError: service_pb2.REASON_NOT_HELD,
    errors.OutOfRangeError: service_pb2.REASON_OUT_OF_RANGE,
    errors.ErrstateError: service_pb2.REASON_FLOATING_POINT,
    errors.InternalError: service_pb2.REASON_INTERNAL,
}
_ERRORS_BY_REASON = {reason: kind for kind, reason in _REASONS.items()}


def write_spec(spec: Spec) -> tensor_pb2.Tensor:
    return tensor_pb2.Tensor(dtype=DTYPE_CODES[spec.dtype], dims=spec.shape)


def write_error(error: errors.GradwireError) -> service_pb2.Error:
    reason = _REASONS.get(type(error), service_pb2.REASON_INTERNAL)
    if isinstance(error, errors.NotHeldError):
        return service_pb2.Error(reason=reason, message=str(error), cache_keys=error.keys, server_id=error.server_id)
    return service_pb2.Error(reason=reason, message=str(error), step=error._step, fault=error._fault)


def read_error(message: service_pb2.Error) -> errors.GradwireError:
    if message.reason == service_pb2.REASON_NOT_HELD:
        return errors.NotHeldError(message.message, tuple(message.cache_keys), message.server_id)
    error = _ERRORS_BY_REASON.get(message.reason, errors.InternalError)(message.message)
    error._step, error._fault = message.step, message.fault
    return error
