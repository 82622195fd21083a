"""The ops, in a file for each family. Importing them fills `OPS`."""

from gradwire_graph.graph import OPS
from gradwire_graph.ops import (
    decompositions,
    discrete,
    elementwise,
    factorisations,
    gradients,
    indexing,
    linalg,
    logarithms,
    matrix_functions,
    powers,
    randomness,
    reductions,
    sequences,
    shape_ops,
    sources,
    special,
    trigonometry,
)

__all__ = [
    "OPS",
    "decompositions",
    "discrete",
    "elementwise",
    "factorisations",
    "gradients",
    "indexing",
    "linalg",
    "logarithms",
    "matrix_functions",
    "powers",
    "randomness",
    "reductions",
    "sequences",
    "shape_ops",
    "sources",
    "special",
    "trigonometry",
]
