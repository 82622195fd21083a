"""Gives the vectors of repeated values a basis with no pattern, in a function that is differentiated through them.

A loss that depends on that basis has no derivative, and is found out by how it changes as the basis turns. But in
LAPACK's basis it may be stationary by chance, as `v[0, 0] ** 2` is at the identity matrix. In this one it is not.
"""

from collections.abc import Collection

from gradwire_graph.autodiff import differentiated_nodes
from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Stackwise, Step, apply, where
from gradwire_graph.ops import spectra
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.shape_ops import Concatenate, padded
from gradwire_graph.ops.sources import diagonals, indices
from gradwire_graph.ops.spectra import as_column, as_row
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_proto.dtypes import INT32
from gradwire_proto.spec import Spec


class Turned(Stackwise):
    """The results of a decomposition, in another basis wherever values repeat."""

    name, public = "turned", False
    decomposition: Eigh | Svd

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        return self.decomposition.infer(a)

    def body(self, a: Node) -> Step:
        if isinstance(self.decomposition, Eigh):
            w, v = self.decomposition.results(a)
            return w, _turned(v, w)
        u, s, vh = self.decomposition.results(a)
        return _with_turned_null_space(_turned(u, s), s, 1), s, _with_turned_null_space(_turned(vh.mT, s), s, 2).mT

    def vjp(self, g: Gradients, out: Step, a: Node) -> Gradients:
        return self.decomposition.vjp(g, out, a)

    def check_tangents(self, tangents: Gradients, out: Step) -> Gradients:
        return self.decomposition.check_tangents(tangents, out)


def with_turned_bases(function: Function, wrt: Collection[int]) -> Function:
    if not any(isinstance(op, Eigh | Svd) for op in every_op(function)):
        return function
    live, steps = differentiated_nodes(function, wrt), iter(function.steps)
    # An op such as V f(w) Vᴴ takes the decomposition again for itself, and must find the same basis.
    shared = {(getattr(step[0].op, "decomposition", None), step[0].inputs[:1]) for step in function.steps}

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        step = next(steps)
        if isinstance(op, HigherOrder) and not live.isdisjoint(step):
            op = op.with_functions(lambda inner: with_turned_bases(inner, _varying_inputs(step, inner, live)))
        elif isinstance(op, Eigh | Svd) and (op, step[0].inputs) not in shared:
            vectors = step[1:] if isinstance(op, Eigh) else step[::2]
            op = op if live.isdisjoint(vectors) else Turned(op)
        return graph.add(op, inputs)

    with Graph() as graph:
        return graph.finish_as_copy(function, add)


def _varying_inputs(step: Step, inner: Function, live: set[Node]) -> list[int]:
    """Those of a subgraph, which takes the step's last inputs. A loop's carries may come to vary."""
    carries, arguments = getattr(step[0].op, "carries", 0), step[0].inputs[-len(inner.inputs) :]
    return [index for index, x in enumerate(arguments) if x in live or index < carries]


def _turned(vectors: Node, values: Node) -> Node:
    """Reflects each set of columns whose values are equal. A column on its own stays exactly as it is."""
    k, width = values.shape[-1], vectors.shape[-1]
    equal = abs(as_row(values) - as_column(values)) <= as_row(spectra.rounding(values))
    diagonal, earlier = diagonals(equal, 0, 0), diagonals(equal, None, -1)
    # The values are in order, so a set goes on until one differs from the one before it.
    starts = ~(equal & diagonals(equal, -1, -1)).reduce("max", -1)
    number = (as_row(starts) & (earlier | diagonal)).astype(INT32).reduce("sum", -1)
    together = as_row(number).equals(as_column(number))

    squares = (together & earlier).astype(values.dtype).reduce("sum", -1) + 0.3
    shares = squares / where(together, as_row(squares), 0).reduce("sum", -1)
    outer = where(together, apply("sqrt", as_row(shares) * as_column(shares)), 0)
    turned = vectors.part(-1, 0, k) @ (outer * 2 - diagonal.astype(values.dtype)).astype(vectors.dtype)
    return turned if width == k else Concatenate(len(vectors.shape) - 1)(turned, vectors.part(-1, k, width))


def _with_turned_null_space(vectors: Node, values: Node, seed: int) -> Node:
    """Reflects the columns whose value is zero, or that have none. They may lie anywhere across the others."""
    rows, width = vectors.shape[-2:]
    is_fixed = as_row(padded(values > spectra.rounding(values), -1, width))
    fixed, (row, _) = where(is_fixed, vectors, 0), indices(vectors.graph, (rows, 1))
    normal = apply("sin", row.astype(values.dtype) * 0.7 + seed).astype(vectors.dtype)
    normal = normal.broadcast_to((*vectors.shape[:-1], 1))
    normal -= fixed @ (fixed.mH @ normal)
    normal -= fixed @ (fixed.mH @ normal)  # once more, in case little of it was left
    square = (normal.mH @ normal).real
    # With room for only one direction, a reflection would just change the vector's sign.
    has_room = (is_fixed.astype(INT32).reduce("sum", -1, keepdims=True) < rows - 1) & (square > 0)
    reflected = vectors - normal * spectra.over(normal.mH @ vectors, square * 0.5, unless=~has_room)
    return where(is_fixed, vectors, reflected)
