"""Ops that make an array from nothing."""

import numpy as np

from gradwire_graph.checks import check_dtype
from gradwire_graph.graph import Graph, Node, Op
from gradwire_proto.dtypes import INT32, INT64, Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Constant(Op):
    """A scalar. It is kept as its bytes, since 0.0 equals -0.0 and NaN does not equal itself."""

    name, arity = "constant", 0
    dtype: DType
    data: bytes

    def infer(self) -> Spec:
        if len(self.data) != self.dtype.itemsize:
            raise InvalidArgumentError(f"it has {len(self.data)} bytes of data; expected {self.dtype.itemsize}")
        return Spec((), self.dtype)

    def evaluate(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(())


class Iota(Op):
    """The integers from 0 up to a length."""

    name, arity = "iota", 0
    length: int
    dtype: DType

    def infer(self) -> Spec:
        spec = Spec((self.length,), self.dtype)
        check_dtype("the result", spec, (INT32, INT64) if self.length < 2**31 else (INT64,))
        return spec

    def evaluate(self) -> Array:
        return np.arange(self.length, dtype=self.dtype)


def value_of(node: Node) -> complex | None:
    """A constant's value, and None for any other node."""
    return node.op.evaluate().item() if isinstance(node.op, Constant) else None


def indices(graph: Graph, shape: tuple[int, ...]) -> list[Node]:
    """Each element's index along each axis, in nodes that broadcast to `shape`."""
    # With room for the sum or difference of two.
    dtype = INT32 if max(shape) < 2**30 else INT64
    return [
        graph.add(Iota(length, dtype))[0].reshape((length,) + (1,) * (len(shape) - 1 - axis))
        for axis, length in enumerate(shape)
    ]


def band(graph: Graph, rows: int, columns: int, first: int, last: int) -> Node:
    """A bool matrix that is true where first <= column - row <= last."""
    row, column = indices(graph, (rows, columns))
    first, last = (max(-rows, min(offset, columns)) for offset in (first, last))
    offset = column - row
    return offset.equals(first) if first == last else (offset >= first) & (offset <= last)


def diagonals(like: Node, first: int | None, last: int | None) -> Node:
    """The mask of some diagonals of a node's matrices. None leaves that side open."""
    rows, columns = like.shape[-2:]
    return band(like.graph, rows, columns, -rows if first is None else first, columns if last is None else last)
