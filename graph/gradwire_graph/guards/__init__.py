"""Derivatives in which an element that has no part in the result contributes exactly zero, and never 0·inf.

`masks` works out which elements have a part, and `insertion` puts the `ops` that enforce it around each step.
The function then goes through the usual differentiation, in either mode. `flags` finds out whether a call needs
any of this, and `blame` names the element at which a derivative stops being finite all the same.
"""

from gradwire_graph.guards.insertion import guarded, guarded_by_masks
from gradwire_graph.guards.ops import Guards

__all__ = ["Guards", "guarded", "guarded_by_masks"]
