"""The part of the start-up self-check that is about launching: loops, tiles and branches."""

import dataclasses

import numpy as np

from gradwire_graph import reference
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.scan import Loop
from gradwire_graph.graph import Function, Graph, Node, apply
from gradwire_graph.subgraph import subgraph_of
from gradwire_proto.dtypes import FLOAT64, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import Backend, DeviceError, ProgramRun
from gradwire_server.compiler import compile_function

_ORDER = 80  # products this large go to cuBLAS, and are worth a branch
_TURNS, _ROWS = 4, 250
_TILE_BYTES = 64 << 10  # so that the rows make some full tiles and a part of one


def check_launching(backend: Backend) -> None:
    """Raises DeviceError, naming the sample, if the back end gets any wrong."""
    names, function = _samples()
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(node.shape) / _ORDER**0.5 for node in function.inputs]
    arrays[-1] = np.array([1.0, -1.0, -1.0, 1.0])  # each branch is taken after itself or the other
    program = backend.load(compile_function(function, dataclasses.replace(backend.target, tile_bytes=_TILE_BYTES)))
    run = ProgramRun(program, list(map(contents_of, arrays)), lambda: None)
    results = backend.runner(urgent=False).run_program(run)
    for name, got, right in zip(names, results, reference.evaluate(function, arrays), strict=True):
        if not np.allclose(np.frombuffer(got, FLOAT64), right.ravel(), rtol=1e-10, atol=1e-10):
            raise DeviceError(f"{backend.device} failed its self-check: {name} differs from the CPU's result")


def _samples() -> tuple[list[str], Function]:
    graph = Graph()
    shapes = (_ORDER, _ORDER), (_ROWS, _ORDER), (_TURNS, _ORDER, _ORDER), (_TURNS,)
    square, tall, stack, signs = (graph.input(Spec(shape, FLOAT64)) for shape in shapes)

    loop = Loop(graph, _TURNS, reverse=True)
    state, row = loop.carry(square), loop.row_of(stack)
    following = _either_product(loop.row_of(signs) > 0, state, row)
    last, every = loop.finish([following], [following.reduce("sum", 0)])

    in_tiles = (apply("tanh", tall @ square) @ square).reduce("sum", 1)
    names = ["the carry of a loop with a branch", "the rows of a loop with a branch", "a stage in tiles"]
    return names, graph.finish([last, every, in_tiles])


def _either_product(condition: Node, a: Node, b: Node) -> Node:
    ways = subgraph_of(lambda a, b: [a @ b], [a, b]), subgraph_of(lambda a, b: [b @ a], [a, b])
    return Cond(*ways)(condition, a, b)
