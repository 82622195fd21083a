"""A value from one computation, with the derivatives of another."""

import numpy as np

from gradwire_graph.graph import Gradients, Node
from gradwire_graph.ops.elementwise import Elementwise, StopGradient
from gradwire_proto.dtypes import Array


class Pinned(Elementwise):
    name, arity, public = "pinned", 2, False

    def evaluate(self, *arrays: Array) -> Array:
        return np.broadcast_arrays(*arrays)[0]

    def body(self, value: Node, like: Node) -> Node:
        return value.broadcast_to(self.infer(value.spec, like.spec).shape)

    def vjp(self, g: Node, out: Node, value: Node, like: Node) -> Gradients:
        return None, g


def pinned(value: Node, like: Node) -> Node:
    return Pinned()(StopGradient()(value), like)
