"""Warns when Python decides a tie under a higher derivative, as `if x > 0` and `x[x > 0]` do at 0.

The server takes both sides of the ties in a graph. But a branch that Python has chosen leaves no trace of the other.
"""

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, lift
from gradwire._trace.recorder.trace import Trace
from gradwire._trace.recorder.values import in_order
from gradwire._trace.user_code.places import warn_at
from gradwire_graph.graph import Node
from gradwire_proto.dtypes import BOOL, INEXACT, REAL

_COMPARISONS = "less", "less_equal", "greater", "greater_equal"


def warn_of_fixed_ties(trace: Trace, node: Node) -> None:
    """Python has read this node's value."""
    if trace.order < 2 or node.dtype != BOOL:
        return
    masks = in_order(node, lambda each: [x for x in each.inputs if x.dtype not in INEXACT])
    for a, b in [each.inputs for each in masks if each.op.name in _COMPARISONS]:
        if a.dtype in REAL and (trace.carries_gradient(a) or trace.carries_gradient(b)):
            is_tied = lift(np.any(lift(Tracer(a)) == Tracer(b)))
            if trace.value_of(is_tied._node):
                what = "Python decides a comparison of equal values here, so higher derivatives see only one side"
                warn_at(None, f"{what}; write it with np.where")
