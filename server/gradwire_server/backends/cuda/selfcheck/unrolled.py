"""A named node for each mechanism of the kernels of sweeps, of rows, of pairs and of loops.

Each case has a number of rows of its own, so that it gets a kernel of its own.
"""

from collections.abc import Iterator

import numpy as np

from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import Node, apply
from gradwire_graph.ops.indexing import Gather, Scatter
from gradwire_server.backends.cuda.selfcheck.inputs import Inputs


def cases(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    """For a real dtype."""

    def random(*shape: int) -> Node:
        return inputs.node(inputs.random(*shape))

    long, deep = random(19, 1101), random(23, 70, 10)
    yield "sweeps along rows", long - long.reduce("logsumexp", 1, keepdims=True)
    yield "sweeps down columns", deep - deep.reduce("max", 1, keepdims=True)

    short = random(301, 3)
    yield "short rows through shared memory", short * (short * short).reduce("sum", 1, keepdims=True)

    wide, weights = random(203, 70), random(70, 5)
    scores = wide @ weights * 0.1
    yield "thin products with several threads for each row", wide.mT @ (scores - scores.reduce("max", 1, keepdims=True))

    picks = inputs.node((np.arange(407, dtype=np.int32) ** 2) % 11)
    picked = Gather()(random(11, 20), picks)
    yield "a scatter of rows", Scatter(11)(picked * picked.reduce("sum", 1, keepdims=True), picks)

    apart = random(275, 1, 2) - random(290, 2)
    near = apply("exp", -(apart * apart).reduce("sum", 2))
    yield "a sum over pairs", near.reduce("sum", 0, 1)
    yield "the row totals of pairs", near.reduce("sum", 1)
    yield "the column totals of pairs", near.reduce("sum", 0)

    loop = Loop(inputs.graph, 9, reverse=True)
    state = apply("tanh", loop.carry(random(37, 2)) * 0.5 + loop.row_of(random(9, 37, 2)))
    last, every = loop.finish([state], [state.reduce("sum", 1)])
    yield "the carry of a small loop", last
    yield "the rows of a small loop", every
