"""Messages framed by hand must be the messages that protobuf would build."""

import numpy as np
import pytest

from gradwire._calls.request import build_request
from gradwire_graph.wire import calls
from gradwire_proto import framing
from gradwire_proto.v1 import service_pb2 as pb
from tests.support import wire


@pytest.mark.parametrize("n", [0, 1, 15, 16, 2047, 2048, 300_000])
@pytest.mark.parametrize("kind", ["amax", "sum"])
def test_a_call_and_its_result(n, kind):
    x, g = np.arange(2.0 * n).reshape(n, 2), np.ones(n, "bfloat16")
    request = build_request("reduce_grad", {"x": x, "out_grad": g}, kind=kind, axes=(-1,))
    call = calls.write_call(request.plan, request.arrays, timed=True)

    expected = wire.call("reduce_grad", kind=kind, x=x, out_grad=g, axis=1)
    expected.timeout_seconds, expected.report_timing = 2.5, True
    if kind == "sum":
        expected.reduce_grad.x.ClearField("data")
    assert pb.ComputeRequest.FromString(framing.call_header(1, len(call), 2.5) + call) == pb.ComputeRequest(
        calls=[expected]
    )

    response = pb.ComputeResponse(results=[{"tensors": [wire.tensor(x)]}])
    assert calls.result_header(request.plan) + x.tobytes() == response.SerializeToString()
