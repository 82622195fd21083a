"""Which conformance tests `make test` leaves to `make test-all`, and which only a real GPU runs.

Each new shape of item, in each dtype, is a program to compile. On the test device it is a C++ build too.
"""

import zlib
from pathlib import Path

import pytest

from gradwire_proto import dtypes
from tests.support.gpu import has_gpu
from tests.support.table import TABLE


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(target):
    """As elsewhere, but not all of CUDA's cases are slow."""
    return target


def is_typical(params):
    return "sample" in params and params["sample"] is TABLE[params["op"]].typical


def is_repeat(params):
    """A typical sample counts in every dtype. The others take the dtypes in turn, and the rest are repeats."""
    if "sample" not in params or is_typical(params):
        return False
    sample = params["sample"]
    return params["dtype"] != sample.dtypes[zlib.crc32(sample.name.encode()) % len(sample.dtypes)]


def is_quick(params):
    if params["target"] == "cuda":
        return is_typical(params) and params["dtype"] == dtypes.FLOAT64
    return not is_repeat(params)


def is_worth_emulating(item):
    """On the test device, cases that are sized for the CPU's caches, or repeat others, would take minutes."""
    params = item.callspec.params
    if params.get("n") == 170 or item.originalname == "test_results_large_enough_to_be_streamed_past_the_cache":
        return False
    if params.get("examples") == 60:
        return False
    if item.originalname == "test_calls_in_flight_together_each_get_their_own_gradient":
        return params["op"] in ("inverse_grad", "reduce_grad", "det_grad")
    return not is_repeat(params)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        if item.path.parent == Path(__file__).parent and "target" in item.fixturenames:
            if item.callspec.params["target"] == "cuda" and not has_gpu() and not is_worth_emulating(item):
                continue
            if not is_quick(item.callspec.params):
                item.add_marker(pytest.mark.slow)
        kept.append(item)
    items[:] = kept
