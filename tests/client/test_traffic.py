"""What a step of training costs on the wire, once its data is held."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import gradwire
from tests.support.relay import relay

EXAMPLE = Path(__file__).parents[2] / "examples/gaussian_process.py"


def test_a_step_of_the_gaussian_process_is_one_small_round_trip(address):
    loss, rng = runpy.run_path(str(EXAMPLE))["negative_log_likelihood"], np.random.default_rng(0)
    x, y = rng.standard_normal((300, 10)), rng.standard_normal(300)
    with relay(address) as (relayed, traffic), gradwire.Client(relayed) as client:
        step, held = client.value_and_grad(loss), [client.hold(x), client.hold(y)]
        step(np.zeros(12), *held)
        assert traffic.nbytes > x.nbytes
        for theta in rng.uniform(0, 1, (3, 12)):
            nbytes, messages = traffic.nbytes, traffic.messages()
            value, _ = step(theta, *held)
            assert traffic.messages() - messages == 1
            assert traffic.nbytes - nbytes < 10_000
            assert value == pytest.approx(loss(theta, x, y), rel=1e-10)
