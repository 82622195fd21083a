import pytest


@pytest.fixture(
    scope="session", params=["cpu-formula", pytest.param("cuda-fused", marks=[pytest.mark.cuda, pytest.mark.slow])]
)
def target(target):
    """Few losses reach a hand-written kernel, so turning those on or off would mostly run the same code twice."""
    return target
