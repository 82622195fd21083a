"""The arrays that the self-check's cases are made of."""

import numpy as np

from gradwire_graph.graph import Graph, Node
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec

LARGE = 80  # too large for any kernel that works in shared memory
LONG = 20_001  # a reduction this long is cut into segments, and does not end on a whole pack


class Inputs:
    """Random arrays of one dtype, and a graph that takes some of them."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.graph = dtype, Graph()
        self.arrays: list[Array] = []
        self._generator = np.random.default_rng(0)

    def random(self, *shape: int) -> Array:
        real, imag = self._generator.standard_normal((2, *shape))
        return np.asarray(real + 1j * imag if self.dtype in dtypes.COMPLEX else real).astype(self.dtype)

    def well_conditioned(self, count: int, m: int, n: int) -> Array:
        return np.asarray(self.random(count, m, n) / max(m, n) ** 0.5 + 4 * np.eye(m, n)).astype(self.dtype)

    def order(self, n: int) -> Array:
        return self._generator.permutation(n).astype(np.int32)

    def node(self, array: Array) -> Node:
        self.arrays.append(array)
        return self.graph.input(Spec(array.shape, array.dtype))
