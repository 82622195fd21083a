import contextlib
import os
import threading
import zlib
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import gradwire
from gradwire_server.backends.cpu import CpuBackend
from tests.support.gpu import has_gpu
from tests.support.local import LocalClient
from tests.support.servers import serving

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A developer's own settings must not steer the tests to a real server.
for name in [name for name in os.environ if name.startswith("GRADWIRE_")]:
    del os.environ[name]
# JAX only gives expected values here. On a GPU, each worker's would take three quarters of the card.
os.environ["JAX_PLATFORMS"] = "cpu"


def pytest_report_header():
    return f"CUDA back end: on {'the GPU' if has_gpu() else 'the test device (no GPU here)'}"


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if has_gpu() or not _repeats_on_the_test_device(item)]


def _repeats_on_the_test_device(item):
    """Each case there is a C++ build. The dtypes share their code, and many of NumPy's functions the same ops."""
    if not item.get_closest_marker("cuda"):
        return False
    if item.originalname == "test_a_rule_holds_across_its_range":
        return item.callspec.params["dtype"] in "dF"
    return item.nodeid.startswith("tests/numpy/test_table.py") and zlib.crc32(item.name.encode()) % 2


@pytest.fixture(autouse=True)
def _no_compiler_left_running():
    """Numba changes the filters of warnings while it compiles, and they are shared with the next test."""
    yield
    for thread in threading.enumerate():
        if thread.name == "numba":
            thread._target.__self__.wait()


@pytest.fixture
def on_gpu():
    return has_gpu()


@pytest.fixture(scope="session")
def emulated_device():
    from tests.support.emulator import EmulatedDevice

    device = EmulatedDevice()
    yield device
    device.close()


@pytest.fixture(scope="session")
def cuda_device(request):
    if not has_gpu():
        return request.getfixturevalue("emulated_device")
    from gradwire_server.backends.cuda.cupy_device import CupyDevice

    return CupyDevice(0)


@pytest.fixture(scope="session")
def formula_backend():
    return CpuBackend(threads=3)


class Target(NamedTuple):
    client: gradwire.Client
    backend: object
    fused: bool


@pytest.fixture(
    scope="session",
    params=[
        "cpu-formula",
        pytest.param("cpu-fused", marks=pytest.mark.xdist_group("numba")),
        pytest.param("cuda-formula", marks=pytest.mark.cuda),
        pytest.param("cuda-fused", marks=pytest.mark.cuda),
    ],
)
def target(request, targets):
    """A real server on each back end, with fused kernels and shared memory off, and with both on."""
    if request.param not in targets.made:
        device, path = request.param.split("-")
        if device == "cuda":
            from gradwire_server.backends.cuda import CudaBackend

            backend = CudaBackend(request.getfixturevalue("cuda_device"))
        else:
            backend = CpuBackend(threads=3)
        running = targets.enter_context(serving(backend, shared_memory=path == "fused"))
        client = targets.enter_context(gradwire.Client(running.address))
        targets.made[request.param] = Target(client, backend, path == "fused")
    return targets.made[request.param]


@pytest.fixture(scope="session")
def targets():
    """Keeps each server, with its compiled kernels, in whatever order pytest takes the parameters."""
    with contextlib.ExitStack() as stack:
        stack.made = {}
        yield stack


@pytest.fixture(scope="session")
def address(formula_backend):
    with serving(formula_backend) as running:
        yield running.address


@pytest.fixture
def client(address):
    with gradwire.Client(address) as client:
        yield client


@pytest.fixture
def local():
    return LocalClient()
