"""Derivatives in which an element that has no part in the result contributes exactly zero, and never 0·inf.

`masks` works out which elements have a part, and `insertion` puts the `ops` that enforce it around each step.
The function then goes through the usual differentiation, in either mode.
"""

from gradwire_graph.guards.insertion import guarded, guarded_by_masks
from gradwire_graph.guards.ops import Guards

__all__ = ["Guards", "guarded", "guarded_by_masks"]
