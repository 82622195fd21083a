"""Builds graphs directly from nodes, without the client's tracer."""

from gradwire_graph.graph import Graph, as_step
from gradwire_proto.spec import Spec


def traced(build, arrays):
    graph = Graph()
    return graph.finish(as_step(build(*[graph.input(Spec(array.shape, array.dtype)) for array in arrays])))


def weighted_sum(results, weights):
    """A real loss whose cotangents are the weights."""
    terms = [(weight.conj() * result).real for result, weight in zip(results, weights, strict=True)]
    totals = [term.reduce("sum", *range(len(term.shape))) for term in terms]
    return sum(totals[1:], totals[0])
