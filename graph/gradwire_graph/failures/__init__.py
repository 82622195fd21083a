"""What becomes of a step that fails at some values, as `cholesky` does at an indefinite matrix.

By default the call fails, even if nothing uses the step's result. In a program that has an `InvalidAsNan` step, the
results for that item are NaN instead.
"""

from gradwire_graph.failures.as_nan import InvalidAsNan, gives_nan, with_nan_for_integers
from gradwire_graph.failures.errstate import Errstate
from gradwire_graph.failures.kept import can_fail, with_keeps
from gradwire_graph.graph import Function

__all__ = ["Errstate", "InvalidAsNan", "can_fail", "gives_nan", "prepared"]


def prepared(function: Function) -> Function:
    """For a function as its user wrote it, before any transform is expanded."""
    return with_nan_for_integers(function) if gives_nan(function) else with_keeps(function)
