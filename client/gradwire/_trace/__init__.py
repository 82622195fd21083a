"""Turns a NumPy function into a graph, by running it on stand-ins that record what is done to them."""
