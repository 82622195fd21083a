"""Every sample of every op, through a real server, on each back end."""

import inspect
import re

import numpy as np
import pytest

import gradwire
from gradwire_graph.ops.gradients import GRADIENTS, KINDS
from gradwire_proto import codec, dtypes
from gradwire_proto.v1 import gradients_pb2, service_pb2
from tests.support import wire
from tests.support.oracle import Problem, assert_close
from tests.support.samples import REDUCERS
from tests.support.servers import bare_stub
from tests.support.table import TABLE, each_sample, ones

bad_inputs = pytest.mark.parametrize(
    ("op", "bad"),
    [pytest.param(op, bad, id=f"{op}-{index}") for op, row in TABLE.items() for index, bad in enumerate(row.bad)],
)


@pytest.mark.parametrize(
    ("op", "sample", "dtype"),
    [
        pytest.param(op, sample, dtype, id=f"{op}-{sample.name}-{dtype}")
        for op, sample in each_sample()
        for dtype in sample.dtypes
    ],
)
def test_every_dtype_matches_pytorch(target, op, sample, dtype):
    problem = Problem(sample, dtype)
    assert_close(getattr(target.client, op)(**problem.arguments()), problem.by_torch(), dtype)


@pytest.mark.parametrize("sample", [pytest.param(sample, id=f"{op}-{sample.name}") for op, sample in each_sample()])
def test_pytorch_matches_finite_differences(sample):
    """In doubles every target agrees with PyTorch far more closely than this, so it holds for them too."""
    for dtype in {dtypes.FLOAT64, dtypes.COMPLEX128} & set(sample.dtypes):
        problem = Problem(sample, dtype)
        dx = problem.by_torch()
        if dx.size <= 30:
            np.testing.assert_allclose(dx, problem.by_differences(), rtol=0, atol=1e-7 * np.abs(dx).max(initial=1))
        for _ in range(2 if dx.size else 0):
            direction = problem.random_direction()
            slope = np.vdot(dx, direction).real
            assert slope == pytest.approx(problem.slope(direction), abs=1e-7 * max(np.linalg.norm(dx), 1))


@bad_inputs
def test_bad_input_through_the_client(client, op, bad):
    with pytest.raises(bad.error, match=f"^{op}: .*{bad.words}"):
        getattr(client, op)(**bad.arguments)


@bad_inputs
def test_bad_input_through_a_bare_stub_fails_alone(address, op, bad):
    good = wire.inverse_call(2 * ones(1, 1))
    with bare_stub(address) as stub:
        before, refused, after = wire.compute(stub, good, wire.call(op, **bad.arguments), good)
    error = codec.read_error(refused.error)
    assert type(error) is bad.error
    assert re.match(f"{op}: .*{bad.words}", str(error))
    assert wire.array(before) == wire.array(after) == -8


def test_the_lists_of_ops_agree():
    messages = {field.name: field.message_type for field in service_pb2.Call.DESCRIPTOR.oneofs_by_name["op"].fields}
    methods = {name for name in dir(gradwire.Client) if name.endswith("_grad")}
    assert set(messages) - {"evaluate", "fetch"} == methods == {*GRADIENTS, "value_and_grad"}
    assert set(GRADIENTS) == set(TABLE)

    client = gradwire.Client()
    for op, definition in GRADIENTS.items():
        fields = sorted(messages[op].fields, key=lambda field: field.number)
        assert definition.tensors == tuple(field.name for field in fields if field.message_type)
        assert definition.params == tuple(field.name for field in fields if not field.message_type)
        parameters = {name.replace("axis", "axes") for name in inspect.signature(getattr(client, op)).parameters}
        assert parameters == {field.name for field in fields}


def test_the_lists_of_reductions_agree():
    on_the_wire = {
        name.removeprefix("REDUCTION_").lower() for name, number in gradients_pb2.Reduction.items() if number
    }
    assert on_the_wire == set(KINDS) == set(REDUCERS)
    assert len(KINDS) == 11
