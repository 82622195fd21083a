import pytest

from tests.support.clients import Recording
from tests.support.frameworks import FRAMEWORKS


@pytest.fixture
def client(address):
    with Recording(address) as client:
        yield client


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]
