import pytest


@pytest.fixture(
    scope="session", params=["cpu-formula", pytest.param("cuda-fused", marks=[pytest.mark.cuda, pytest.mark.slow])]
)
def target(target):
    return target
