import pytest

from tests.support.frameworks import FRAMEWORKS, Recording


@pytest.fixture
def client(address):
    with Recording(address) as client:
        yield client


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]
