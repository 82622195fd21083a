"""Turns a NumPy function into a graph, by running it on stand-ins that record what is done to them."""

from gradwire._trace import arithmetic, linalg, operators, reductions, shapes

# Importing them has filled the table of supported functions, and given tracers their operators.
__all__ = ["arithmetic", "linalg", "operators", "reductions", "shapes"]
