"""Calls built by hand from the schema, as a client in another language would build them."""

import numpy as np

import gradwire
from gradwire._functions.function import TracedFunction
from gradwire_graph.wire.losses import write_loss
from gradwire_proto.v1 import gradients_pb2, service_pb2, tensor_pb2
from tests.support.local import LocalClient


def tensor(value, **contents):
    dtype = tensor_pb2.Dtype.Value(f"DTYPE_{value.dtype.name.upper()}")
    if isinstance(value, np.ndarray) and not contents:
        contents = {"data": value.tobytes()}
    return tensor_pb2.Tensor(dtype=dtype, dims=value.shape, **contents)


def call(op, **arguments):
    fields = {
        name: tensor(value) if isinstance(value, np.ndarray | gradwire.Spec) else value
        for name, value in arguments.items()
    }
    if "kind" in fields:
        fields["kind"] = gradients_pb2.Reduction.Value(f"REDUCTION_{fields['kind'].upper()}")
        fields["axes"] = np.atleast_1d(fields.pop("axis")).tolist()
    return service_pb2.Call(**{op: fields})


def traced_call(loss, *arguments):
    """What the client would send for the gradient by the first argument."""
    request = TracedFunction.of_loss(loss)(LocalClient(), *arguments)
    return service_pb2.Call.FromString(write_loss(request.plan, request.arrays, {}, {}, chunked=False, with_graph=True))


def inverse_call(y):
    return call("inverse_grad", out=y, out_grad=y)


def array(result):
    assert not result.HasField("error"), result.error
    (message,) = result.tensors
    dtype = tensor_pb2.Dtype.Name(message.dtype).removeprefix("DTYPE_").lower()
    return np.frombuffer(message.data, dtype).reshape(message.dims)


def compute(stub, *calls):
    return stub.Compute(service_pb2.ComputeRequest(calls=calls), timeout=60).results
