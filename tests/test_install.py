"""The package as users get it: in new environments, away from the checkout."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.servers import server_process, unused_address

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
FOR_TESTS = "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"

CALLS = """
import sys, numpy as np, gradwire
with gradwire.Client(sys.argv[1]) as client:
    for n in 3, 600:
        y = 2 * np.eye(n)
        z = y + np.eye(n, k=1 + n // 3)
        assert (client.inverse_grad(z, z) == -z.T @ z @ z.T).all()
        assert (client.qr_grad.future(y / 2, y, None, y).result() == y).all()
        assert (client.lu_unpack_grad(y, y) == y).all()
        assert not client.fill_diagonal_grad(y.astype("bfloat16")).any()
        assert (client.reduce_grad("amax", y, np.full(n, 2.0), axis=0) == y).all()
    error = client.qr_grad.future(y, 0 * y, y).exception()
    assert isinstance(error, gradwire.NotDifferentiableError), error
    # A loss needs the graph package on both sides, and llvmlite on the server.
    value, gradient = client.value_and_grad(lambda x: np.sum(x * x))(np.arange(4.0))
    assert (value, gradient.tolist()) == (14, [0, 2, 4, 6])
"""

EMBEDDED = """
import gradwire, gradwire_graph, gradwire_server
from gradwire_server.backends.cuda.sources import DIRECTORY, MODULES
assert all((DIRECTORY / module.file).exists() for module in MODULES) and list(DIRECTORY.glob("*.cuh"))
assert all("site-packages" in package.__file__ for package in (gradwire, gradwire_graph, gradwire_server))
with gradwire_server.embedded() as server:
    assert gradwire.Client(server.address).inverse_grad([[2.0]], [[1.0]]) == -4
"""


class Environment:
    def __init__(self, directory, *requirements):
        self.bin = directory / "env/bin"
        self._directory = directory
        if not self.bin.exists():
            subprocess.run([sys.executable, "-m", "venv", directory / "env"], check=True)
        self.run("python", "-m", "pip", "install", "--quiet", *requirements)

    def run(self, program, *arguments, status=0):
        result = subprocess.run([self.bin / program, *arguments], cwd=self._directory, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr * bool(status)

    def packages(self):
        lines = self.run("python", "-m", "pip", "freeze").lower().replace("_", "-").splitlines()
        return {line.split("==")[0].split(" @")[0]: line for line in lines}

    def does_the_main_job(self):
        with server_process(command=[self.bin / "gradwire-server"], cwd=self._directory) as server:
            self.run("python", "-c", CALLS, server.address)
            assert "qr_grad" in self.run("gradwire", "info", server.address)
        self.run("python", "-c", EMBEDDED)

    def passes(self, *files, only):
        paths = [ROOT / "tests" / file for file in files]
        self.run("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", only, *paths)


def lowest(*requirements):
    """Pins each at the lowest version that it allows."""
    return [each.replace(">=", "==") for each in requirements if ">=" in each]


@pytest.fixture
def wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("gradwire-*.whl"))


def test_the_base_install_is_small_and_names_the_extra_that_a_server_needs(wheel, tmp_path, address):
    base = Environment(tmp_path, wheel)
    # gRPC itself needs typing-extensions.
    allowed = {"gradwire", "grpcio", "ml-dtypes", "numpy", "protobuf", "typing-extensions", "webencodings"}
    assert set(base.packages()) <= allowed
    base.run("python", "-c", CALLS, address)
    assert "gradwire[load]" in base.run("gradwire", "load", address, "--plot", "p.png", status=1)
    assert "all right" in base.run("gradwire", "load", address, "--concurrency", "1", "--duration", "0.5")
    assert "gradwire[dask]" in base.run("python", "-c", "import gradwire.dask", status=1)
    assert "gradwire[server]" in base.run("gradwire-server", "--listen", unused_address(), status=1)


def test_from_a_wheel_with_the_lowest_version_of_every_dependency(wheel, tmp_path):
    pandas = [each for each in PYPROJECT["dependency-groups"]["test"] if str(each).startswith("pandas")]
    pins = lowest(*PYPROJECT["project"]["dependencies"], *EXTRAS["server"], *EXTRAS["dask"], *pandas)
    old = Environment(tmp_path, f"{wheel}[dask]", *pins, *FOR_TESTS, "scikit-learn")
    assert old.packages()["protobuf"] == "protobuf==4.25.0"
    old.does_the_main_job()
    old.passes("test_internals.py", only="grpc or numpy or scipy or pandas")
    old.passes("test_dask.py", only="an_existing_cluster")


def test_the_adapters_with_the_lowest_version_of_each_framework(wheel, tmp_path):
    """The other tests already run with the lowest PyTorch."""
    assert lowest(*EXTRAS["torch"])[0] in PYPROJECT["dependency-groups"]["test"]
    old = Environment(tmp_path, f"{wheel}[server]", *lowest(*EXTRAS["jax"], *EXTRAS["paddle"]), *FOR_TESTS)
    old.passes("test_internals.py", only="jax or paddle")


def test_from_a_git_url_with_the_newest_protobuf(tmp_path):
    new = Environment(tmp_path, f"gradwire[server] @ git+file://localhost{ROOT}")
    assert int(new.packages()["protobuf"].split("==")[1].split(".")[0]) >= 7
    new.does_the_main_job()
