"""What can be checked of NVRTC and of CuPy's bindings with no GPU."""

import ast
import functools
import inspect
import os
import re

import pytest

from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.selfcheck import self_check
from gradwire_server.backends.cuda.sources import DIRECTORY, MODULES
from tests.support.emulator import arrays

if not os.environ.get("CI"):
    pytest.importorskip("cupy")

import cupy

from gradwire_server.backends.cuda import cupy_device
from gradwire_server.backends.cuda.nvrtc import compile_module


def test_every_source_file_is_a_module():
    assert {module.file for module in MODULES} == {path.name for path in DIRECTORY.glob("*.cu")}


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("module", MODULES, ids=lambda module: f"{module.file}-{module.dtype}")
def test_every_kernel_compiles_without_warnings(module, architecture):
    code, log = compile_module(module, architecture)
    assert code.startswith(b"\x7fELF")
    assert {name.decode() for name in re.findall(rb"\.nv\.constant0\.(\w+)", code)} == set(module.kernels)
    assert "warning" not in log


def test_a_gpu_newer_than_the_compiler_gets_ptx_that_keeps_subnormals():
    code, _ = compile_module(next(module for module in MODULES if module.file == "elementwise.cu"), 990)
    assert b".entry cast" in code
    assert b".ftz" not in code


def test_the_test_devices_namespace_is_part_of_cupys():
    assert [name for name in vars(arrays.namespace()) if not hasattr(cupy, name)] == []
    assert [name for name in arrays.METHODS if not hasattr(cupy.ndarray, name)] == []


def test_every_name_that_the_device_takes_from_cupy_exists():
    nodes = ast.walk(ast.parse(inspect.getsource(cupy_device)))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    paths = [name.split(".")[1:] for name in names if re.fullmatch(r"cupy(\.\w+)+", name)]
    assert len(paths) > 10
    for path in paths:
        functools.reduce(getattr, path, cupy)


def test_the_libraries_take_the_arguments_that_the_back_end_gives(emulated_device, on_gpu):
    if on_gpu:
        pytest.skip("on a GPU the calls are made for real")
    self_check(CudaBackend(emulated_device))
    for library, binding, count in (
        (cupy_device.cublas, emulated_device.binding, 16),
        (cupy_device.cusolver, emulated_device.solver_binding, 20),
    ):
        calls = dict(binding.calls)
        assert len(calls) == count
        for name, arguments in calls.items():
            # With no driver, a call that gets past Cython's checks fails in the runtime. Any other is a TypeError.
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
                getattr(library, name)(*arguments)
