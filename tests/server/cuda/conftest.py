import numpy as np
import pytest

from gradwire_proto.dtypes import contents_of
from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.compiler import compile_function
from tests.support.graphs import traced


@pytest.fixture(scope="session")
def backend(cuda_device):
    return CudaBackend(cuda_device)


@pytest.fixture(scope="session")
def runner(backend):
    return backend.runner(urgent=False)


@pytest.fixture
def evaluate(backend, runner):
    """The results of a function of nodes, compiled and run on some arrays."""

    def evaluate(build, *arrays):
        function = traced(build, arrays)
        program = backend.load(compile_function(function, backend.target))
        results = runner.run_program(ProgramRun(program, list(map(contents_of, arrays)), lambda: None))
        return [np.ndarray(node.shape, node.dtype, each) for node, each in zip(function.outputs, results, strict=True)]

    return evaluate
