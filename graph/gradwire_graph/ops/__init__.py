"""The ops, in a file for each family. Importing them fills `OPS`."""

from gradwire_graph.graph import OPS
from gradwire_graph.ops import elementwise, factorisations, gradients, linalg, reductions, shape_ops, sources

__all__ = ["OPS", "elementwise", "factorisations", "gradients", "linalg", "reductions", "shape_ops", "sources"]
