import concurrent.futures
import contextlib
import itertools
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gradwire
from tests.support.frameworks import Recording
from tests.support.servers import server_process

ROOT = Path(__file__).parents[1]


GAUSSIAN_PROCESS = runpy.run_path(ROOT / "examples/gaussian_process.py")


def test_the_demo_ends_at_scikit_learns_likelihood():
    result = subprocess.run([sys.executable, ROOT / "examples/gaussian_process.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"  (-\d+\.\d\d)", result.stdout) == ["-478.42"] * 2


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_gaussian_process_matches_scikit_learn(target, seed):
    x, y = GAUSSIAN_PROCESS["standardised_data"]()
    theta = np.random.default_rng(seed).standard_normal(12)
    loss, held = GAUSSIAN_PROCESS["negative_log_likelihood"], [target.client.hold(each) for each in (x, y)]
    value, gradient = target.client.value_and_grad(loss)(theta, *held)
    right, right_gradient = GAUSSIAN_PROCESS["by_scikit_learn"](theta, x, y)
    np.testing.assert_allclose([value, loss(theta, *held), *gradient], [right, right, *right_gradient], rtol=1e-8)


def test_a_server_killed_in_mid_fit_changes_nothing():
    fit, data, steps = GAUSSIAN_PROCESS["fit"], GAUSSIAN_PROCESS["standardised_data"](), itertools.count(1)
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor() as pool:
        first, restarts = stack.enter_context(server_process()), []

        def restart():
            first.kill()
            first.wait()
            stack.enter_context(server_process(listen=first.address))

        client = stack.enter_context(gradwire.Client(first.address))
        calm = fit(client, *data)
        interrupted = fit(client, *data, lambda _: next(steps) == 5 and restarts.append(pool.submit(restart)))
        restarts[0].result()
    assert interrupted.nit == calm.nit > 10
    np.testing.assert_allclose([interrupted.fun, *interrupted.x], [calm.fun, *calm.x], rtol=1e-9)


@pytest.mark.slow
def test_the_digits_projection_reaches_the_optimum_of_an_svd():
    result = subprocess.run([sys.executable, ROOT / "examples/digits_projection.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    printed = dict(re.findall(r"^(.+?)  +(.+)$", result.stdout, re.MULTILINE))
    assert printed["variance kept"][:8] == printed["SVD optimum"][:8] == "67.39062"
    assert {"device", "calls", "time"} <= set(printed)
    assert "1000/1000" in result.stderr


def test_the_flow_follows_the_loss_curve_of_the_all_local_run(address):
    train = runpy.run_path(ROOT / "examples/torch_flow.py")["train"]
    with Recording(address) as client:
        remote, local = train(client), train(None)
    assert Counter(plan.op for plan in client.sent) == {"inverse_grad": 2 * len(local), "qr_grad": 2 * len(local)}
    assert local[-1] < local[0] - 0.5
    np.testing.assert_allclose(remote, local, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "paddle"])
def test_the_projections_reach_the_optimum(framework):
    program = ROOT / f"examples/{framework}_projection.py"
    result = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert re.findall(r"[\d.]+%", result.stdout) == ["67.391%"] * 2, result.stderr


def test_the_readmes_python_runs():
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert "gradwire.Client" in program
    subprocess.run([sys.executable, "-c", program], check=True)
