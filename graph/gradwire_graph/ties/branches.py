"""Runs a function in three versions, and has each derivative choose among them: two sides, and the function as written.

`where(x > 0, sqrt(x), x * x)` at 0 has no finite derivative on one side. It is not smooth, so the branch that is taken
counts, as it does in a first derivative. That shows only in the derivative itself, so the choice is made where the
three come together: at the results in forward mode, and at the inputs in reverse mode.
"""

from collections.abc import Sequence

import numpy as np

from gradwire_graph.graph import Gradients, Node, Step, apply, where
from gradwire_graph.ops.elementwise import Elementwise
from gradwire_graph.ops.shape_ops import Concatenate
from gradwire_proto.dtypes import INEXACT, Array


class Weighed(Elementwise):
    """The three versions, along the last axis, each times its weight. Tangents are weighed afresh."""

    name, public, takes = "weighed", False, INEXACT

    def evaluate(self, *arrays: Array) -> Array:
        (versions,) = arrays
        is_one_sided = np.isfinite(versions[..., :1]) != np.isfinite(versions[..., 1:2])
        weights = np.where(is_one_sided, [0, 0, 1], [0.5, 0.5, 0])
        return np.where(weights == 0, 0, versions * weights)

    def body(self, versions: Node) -> Node:
        a, b, as_written = _unstacked(versions)
        is_one_sided = ~apply("isfinite", a).equals(apply("isfinite", b))
        sides = [where(is_one_sided, 0, side * 0.5) for side in (a, b)]
        return _stacked([*sides, where(is_one_sided, as_written, 0)])

    def vjp(self, g: Node, out: Node, versions: Node) -> Gradients:
        return [WeighsCotangent()(g)]

    def jvp(self, tangents: tuple[Node], versions: Node) -> tuple[Step, Gradients]:
        return self.results(versions), self.results(*tangents)


class WeighsCotangent(Weighed):
    """Its argument. It is the transpose of `Weighed`."""

    name = "weighs_cotangent"

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0]

    def body(self, versions: Node) -> Node:
        return versions

    def vjp(self, g: Node, out: Node, versions: Node) -> Gradients:
        return [Weighed()(g)]


def forked(x: Node) -> list[Node]:
    """A copy of an input for each version."""
    return _unstacked(WeighsCotangent()(_stacked([x] * 3)))


def joined(versions: Sequence[Node]) -> Node:
    """The mean of the two sides, or the third version where just one side is finite."""
    a, b, as_written = _unstacked(Weighed()(_stacked(versions)))
    return a + b + as_written


def _stacked(versions: Sequence[Node]) -> Node:
    return Concatenate(len(versions[0].shape))(*[x.reshape((*x.shape, 1)) for x in versions])


def _unstacked(stack: Node) -> list[Node]:
    return [stack.part(-1, at, at + 1).reshape(stack.shape[:-1]) for at in range(3)]
