import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.frameworks import Recording

ROOT = Path(__file__).parents[1]


def test_the_demo_reaches_the_optimum_of_an_svd():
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


@pytest.mark.parametrize("framework", ["jax", "paddle"])
def test_the_projections_reach_the_optimum(framework):
    program = ROOT / f"examples/{framework}_projection.py"
    result = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert re.findall(r"[\d.]+%", result.stdout) == ["67.391%"] * 2, result.stderr


def test_the_readmes_python_runs():
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert "gradwire.Client" in program
    subprocess.run([sys.executable, "-c", program], check=True)
