"""Special functions fuse, and the test device shows what CUDA's own maths and atomics would get wrong."""

import contextlib
import shutil

import numpy as np
import pytest

from gradwire_graph.graph import OPS, apply
from gradwire_proto.dtypes import FLOAT32
from gradwire_server.backends.base import DeviceError
from gradwire_server.backends.cuda import CudaBackend, sources
from gradwire_server.backends.cuda.selfcheck import calls, generated, routines, self_check
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import KernelLaunch
from gradwire_server.compiler.special import FORMULAS
from tests.support.emulator import EmulatedDevice
from tests.support.graphs import traced


@pytest.mark.parametrize("name", FORMULAS)
def test_a_special_function_is_one_kernel_with_the_work_around_it(emulated_device, cpu_backend, name):
    function = traced(lambda x, w: apply(name, *[x * 3, w][: OPS[name].arity]) * w + x, [np.empty(1000)] * 2)
    for backend in CudaBackend(emulated_device), cpu_backend:
        stages = compile_function(function, backend.target).stages
        assert [type(launch) for stage in stages for launch in stage.launches] == [KernelLaunch]


@pytest.mark.parametrize(
    ("file", "ours", "cudas", "case"),
    [
        ("maths.cuh", "if (!exact) return pow(x, y);", "return pow(x, y);", "an exact power"),
        ("generated.cuh", "!(fabs(value) < 0x1p-101f)", "true", "a scatter of subnormals"),
    ],
    ids=["power", "atomic"],
)
@pytest.mark.slow
def test_cudas_own_function_in_place_of_ours_fails_the_self_check(tmp_path, monkeypatch, file, ours, cudas, case):
    for others in calls, generated, routines:  # each would be built again, from the copy
        monkeypatch.setattr(others, "cases", lambda *_: [])
    path = shutil.copytree(sources.DIRECTORY, tmp_path / "kernels") / file
    assert path.read_text().count(ours) == 1
    path.write_text(path.read_text().replace(ours, cudas))
    with contextlib.closing(EmulatedDevice(path.parent)) as device, pytest.raises(DeviceError, match=case):
        self_check(CudaBackend(device), [FLOAT32])
