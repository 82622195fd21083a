"""A fixed path that leads away from a function's inputs, and how each value starts to move along it.

The path is x + t·d + t²·e/2, with d and e in no special direction. Two values that are equal at t = 0, and not all
around it, differ in some derivative by t. The first such derivative says which of them becomes the larger.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_graph import forward
from gradwire_graph.graph import Function, Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.ops.sources import indices
from gradwire_graph.subgraph import Subgraph, pruned, subgraph_of
from gradwire_graph.transforms import Transform
from gradwire_proto.dtypes import FLOAT64
from gradwire_proto.spec import Spec


class Sides(NamedTuple):
    """How the path decides ties."""

    orders: int  # how many slopes it looks at
    # Whether it decides only ties of two. The mean of two sides cannot share a gradient evenly among three.
    pairs_only: bool
    # Whether a norm at zero gets its true second derivative, which takes a backward pass. Otherwise that is NaN.
    rounds_cones: bool

    def at(self, tied: Node, x: Node) -> Node:
        """The way that x moves where there is a tie, and zero elsewhere."""
        return where(tied, drift(x, self.orders), 0)


class Along(Transform):
    """Calls a function, and fills in each `Slope` in it. Each forward-mode pass fills in those of one more order."""

    name, public = "along", False
    function: Subgraph
    moving: tuple[int, ...]  # the inputs that the path moves
    orders: int
    side: int  # 1, or −1 for the opposite path

    def check(self, *inputs: Spec) -> Sequence[Spec]:
        return self.function.outputs

    def apply(self, *inputs: Node) -> Sequence[Node]:
        count = len(inputs)

        def call(*nodes: Node) -> Sequence[Node]:
            return nodes[0].graph.replay(self.function.function, nodes[:count])

        def one_pass(function: Function, *nodes: Node) -> Sequence[Node]:
            """The nodes are x, d and e. The tangent of x is d, and that of d is e."""
            d, e = nodes[count : count + len(self.moving)], nodes[count + len(self.moving) :]
            by_input = dict(zip(self.moving, d, strict=True))
            return forward.jvp(nodes[0].graph, function, nodes, [*map(by_input.get, range(count)), *e])[0]

        moved = [inputs[index] for index in self.moving]
        arguments = [*inputs, *[_scattered(x, seed) * self.side for seed, x in enumerate(moved + moved)]]
        function = subgraph_of(call, arguments).function
        for _ in range(self.orders):
            function = pruned(subgraph_of(functools.partial(one_pass, function), arguments).function)
        return inputs[0].graph.replay(function, arguments)


class Slope(Stackwise):
    """A derivative of its argument along the path. One that `Along` has not filled in is zero."""

    name, public = "slope", False
    order: int

    def infer(self, x: Spec) -> Spec:
        return x

    def body(self, x: Node) -> Node:
        return x.graph.full(x.shape, 0, x.dtype)

    def jvp(self, tangents: tuple[Node], x: Node) -> tuple[Step, Gradients]:
        return tangents if self.order == 1 else Slope(self.order - 1).results(*tangents), [None]


class Steered(Stackwise):
    """(x, a slope): x, with that slope in place of its own, which might be NaN or be refused."""

    name, arity, public = "steered", 2, False
    passes: int  # those of `Along` that are still to come

    def infer(self, x: Spec, slope: Spec) -> Spec:
        return x

    def body(self, x: Node, slope: Node) -> Node:
        return x

    def jvp(self, tangents: Gradients, x: Node, slope: Node) -> tuple[Step, Gradients]:
        return (x if self.passes == 1 else Steered(self.passes - 1)(x, slope),), [slope]


def slopes(x: Node, orders: int) -> list[Node]:
    """From the first order up. One that is NaN decides nothing, so it is given as zero."""
    found = [Slope(order)(x) for order in range(1, orders + 1)]
    return [where(apply("isnan", slope), 0, slope) for slope in found]


def drift(x: Node, orders: int) -> Node:
    """The first slope that is not zero. So it is positive where x rises, and zero where x stays as it is."""
    return functools.reduce(lambda first, later: where(first.equals(0), later, first), slopes(x, orders))


def _scattered(like: Node, seed: int) -> Node:
    """Numbers between −1 and 1 that follow no pattern which a loss might cancel, and are the same on every call."""
    position = indices(like.graph, (like.spec.size,))[0].astype(FLOAT64).reshape(like.shape)

    def part(offset: float) -> Node:
        return apply("sin", apply("sin", position + offset) * 1000).astype(like.real.dtype)

    offset = (seed + 1) * 2**0.5
    return apply("complex", part(offset), part(offset + 0.5)) if like.is_complex else part(offset)
