"""Which functions there are, beside the array API, autograd and the docs."""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import scipy.stats

from gradwire._trace.dispatch.table import HANDLERS, numpy_function
from tests.support.functions import ROWS

# A host that runs only the GPU's tests need not have these.
array_api_strict = pytest.importorskip("array_api_strict")
autograd = pytest.importorskip("autograd")
ROOT = Path(__file__).parents[2]


def test_every_function_has_a_row():
    present = {name for name in HANDLERS if name.startswith("scipy.") or numpy_function(name)}
    assert {name for row in ROWS for name in row.names} == present


def is_supported(function):
    return any(function is numpy_function(name) for name in HANDLERS)


def test_the_whole_array_api_is_supported(local):
    # These take no array, so NumPy's own serve.
    plain = {"broadcast_shapes", "finfo", "iinfo", "isdtype", "__array_namespace_info__"}
    for standard, ours in (array_api_strict, np), (array_api_strict.linalg, np.linalg), (array_api_strict.fft, np.fft):
        names = {name for name in standard.__all__ if inspect.isfunction(getattr(standard, name))}
        assert not [
            name for name in names - plain if "array_api_strict" not in name and not is_supported(getattr(ours, name))
        ]

    def through_the_namespace(x):
        xp = x.__array_namespace__()
        assert all(hasattr(xp, name) for name in plain)
        return xp.sort(xp.concat([x, xp.asarray([xp.finfo(x.dtype).eps, x[0]])]), descending=True).to_device(x.device)

    assert local.function(through_the_namespace)(np.array([1.0, 2])).tolist() == [2, 1, 1, 2.0**-52]


def test_what_autograd_differentiates_is_supported_but_for_what_the_docs_name():
    for module in "numpy", "scipy.linalg", "scipy.stats":
        importlib.import_module(f"autograd.{module}")  # which fills its registry
    distributions = {
        getattr(scipy.stats, name.split(".")[2]): name.split(".")[2] for name in HANDLERS if ".stats." in name
    }
    supported, missing = 0, set()
    for primitive in autograd.core.primitive_vjps:
        function = getattr(primitive, "fun", primitive)
        module, name = getattr(function, "__module__", None) or "", function.__name__
        if module.startswith("autograd") and name != "convolve":
            continue  # its own helpers, which no user calls
        names = [f"scipy.{each}.{name}" for each in ("special", "linalg")]
        if (owner := getattr(function, "__self__", None)) in distributions:
            names = [f"scipy.stats.{distributions[owner]}.{name}"]
        if (
            is_supported(function)
            or name == "astype"
            or (not module.startswith("autograd") and any(map(HANDLERS.get, names)))
        ):
            supported += 1
        else:
            missing.add(name)
    page = (ROOT / "docs/functions.md").read_text().partition("## What is missing")[2]
    assert supported >= 170
    assert not [name for name in missing if f"{name}`" not in page]


def test_the_list_in_the_docs_is_current():
    listed = subprocess.run(
        [sys.executable, ROOT / "scripts/list-functions"], capture_output=True, text=True, check=True
    )
    assert listed.stdout in (ROOT / "docs/functions.md").read_text(), "run scripts/list-functions, and paste its output"
