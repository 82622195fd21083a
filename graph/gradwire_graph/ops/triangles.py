"""Checked work on triangular matrices, for the bodies of ops."""

import math

from gradwire_graph.graph import Node, apply, where
from gradwire_graph.ops.factorisations import Checked, Substitute
from gradwire_graph.ops.shape_ops import Diagonal, as_matrices, tril, triu
from gradwire_graph.ops.sources import indices
from gradwire_proto.dtypes import INT32


def solve_triangular(t: Node, b: Node, *, lower: bool, adjoint: bool = False) -> Node:
    """A zero pivot is a fault, unless the triangle holds NaN or inf. Then the solution is all NaN."""
    finite = all_finite(tril(t) if lower else triu(t))
    x = where(as_matrices(finite), Substitute(lower, adjoint, unit=False)(t, b), math.nan)
    return Checked("singular")(x, where(finite, first_zero(Diagonal()(t)), 0))


def all_finite(a: Node) -> Node:
    """A bool for each matrix, which must not be empty."""
    return apply("isfinite", a).reduce("min", -2, -1)


def first_zero(pivots: Node) -> Node:
    """One more than the index of the first zero along the last axis, which must not be empty, or 0."""
    n = pivots.shape[-1]
    (index,) = indices(pivots.graph, (n,))
    first = where(pivots.equals(0), index, n).reduce("min", -1)
    return where(first < n, first + 1, 0).astype(INT32)
