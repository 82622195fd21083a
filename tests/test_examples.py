import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_demo_reaches_the_optimum_of_an_svd():
    result = subprocess.run([sys.executable, ROOT / "examples/digits_projection.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    printed = dict(re.findall(r"^(.+?)  +(.+)$", result.stdout, re.MULTILINE))
    assert printed["variance kept"][:8] == printed["SVD optimum"][:8] == "67.39062"
    assert {"device", "calls", "time"} <= set(printed)
    assert "1000/1000" in result.stderr


def test_the_readmes_python_runs():
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert "gradwire.Client" in program
    subprocess.run([sys.executable, "-c", program], check=True)
