import os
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
def cpu_backend():
    return CpuBackend(threads=3)


class Target(NamedTuple):
    client: gradwire.Client
    backend: object


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])])
def target(request):
    """A real server on each back end."""
    return request.getfixturevalue(f"{request.param}_target")


@pytest.fixture(scope="session")
def cpu_target():
    yield from _served(CpuBackend(threads=3), shared_memory=False)


@pytest.fixture(scope="session")
def cuda_target(cuda_device):
    from gradwire_server.backends.cuda import CudaBackend

    yield from _served(CudaBackend(cuda_device), shared_memory=True)


def _served(backend, **settings):
    with serving(backend, **settings) as running, gradwire.Client(running.address) as client:
        yield Target(client, backend)


@pytest.fixture(scope="session")
def address(cpu_backend):
    with serving(cpu_backend) as running:
        yield running.address


@pytest.fixture
def client(address):
    with gradwire.Client(address) as client:
        yield client


@pytest.fixture
def local():
    return LocalClient()
