"""Which targets each conformance test runs on, and which of those runs `make test` leaves to `make test-all`."""

from pathlib import Path

import pytest

from tests.support.gpu import has_gpu
from tests.support.table import TABLE

FACTORISATIONS = ["solve_grad", "solve_triangular_grad", "cholesky_grad", "det_grad", "slogdet_grad"]


def has_kernel(item, device):
    """Whether a hand-written kernel on `device` can answer the test. The table's tests check `fused_on` itself."""
    params = item.callspec.params
    if "sample" in params:
        return device in params["sample"].fused_on
    ops = [params["op"]] if "op" in params else FACTORISATIONS if item.path.name == "test_factorisations.py" else TABLE
    return any(device in sample.fused_on for op in ops for sample in TABLE[op].samples)


def is_quick_on_cuda(item, path):
    """The test device needs a C++ build for each op and dtype that has no kernel, so only a few of those are quick."""
    params = item.callspec.params
    if path == "fused" and has_kernel(item, "cuda"):
        return item.path.name == "test_table.py" or item.originalname == "test_reductions_at_the_edges"
    return params.get("group") == "double" and params["sample"] is TABLE[params["op"]].typical


def is_worth_emulating(item, path):
    """On the test device, cases that are sized for the CPU's caches, or repeat others, would take minutes."""
    params = item.callspec.params
    if params.get("n") == 170 or item.originalname == "test_results_large_enough_to_be_streamed_past_the_cache":
        return False
    if item.originalname == "test_calls_in_flight_together_each_get_their_own_gradient":
        return path == "fused" and params["op"] in ("inverse_grad", "reduce_grad", "det_grad")
    if path == "fused" and has_kernel(item, "cuda"):
        return True
    if "group" in params:  # each dtype of a formula is a build of its own
        return params["group"] == "double" or params["sample"] is TABLE[params["op"]].typical
    return path == "fused" or not (item.path.name == "test_properties.py" or "slices" in item.originalname)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    kept = []
    for item in items:
        if item.path.parent == Path(__file__).parent and "target" in item.fixturenames:
            device, path = item.callspec.params["target"].split("-")
            if path == "formula" and not has_kernel(item, device):
                continue  # with kernels turned on, the same code runs
            if device == "cuda" and not has_gpu() and not is_worth_emulating(item, path):
                continue
            if device == "cuda" and not is_quick_on_cuda(item, path):
                item.add_marker(pytest.mark.slow)
            # Numba takes seconds for each kernel and dtype.
            needs_numba = (device, path) == ("cpu", "fused") and has_kernel(item, device)
            params = item.callspec.params
            if needs_numba and (params.get("group") != "single" or params["op"] == "reduce_grad"):
                item.add_marker(pytest.mark.slow)
        kept.append(item)
    items[:] = kept
