import numpy as np
import pytest

from gradwire_graph.graph import Graph
from gradwire_proto.dtypes import contents_of
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import Loader


@pytest.fixture(scope="session")
def loader():
    return Loader(Pool(3), 256 << 20)


@pytest.fixture
def traced():
    """The graph of a function of nodes, given arrays or specs for its inputs."""

    def trace(function, *arrays):
        graph = Graph()
        outputs = function(*[graph.input(Spec(array.shape, array.dtype)) for array in arrays])
        return graph.finish(outputs if isinstance(outputs, list) else [outputs])

    return trace


@pytest.fixture
def run(loader):
    def run(executable, *arrays):
        results = loader.load(executable).run([contents_of(array) for array in arrays], lambda: None)
        return [
            np.ndarray(spec.shape, spec.dtype, each) for spec, each in zip(executable.outputs, results, strict=True)
        ]

    return run
