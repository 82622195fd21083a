"""Turns a NumPy function into a program, by running it on stand-ins that record what is done to them."""

from gradwire._tracing import arithmetic, linalg, reductions, shapes

# Importing them has filled the table of supported functions.
__all__ = ["arithmetic", "linalg", "reductions", "shapes"]
