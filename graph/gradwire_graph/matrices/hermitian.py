"""Gives a Hermitian variable the Hermitian gradient from the ops that read one triangle, such as `cholesky`.

Every other value gets the derivative of what was read. So in `cholesky(A + t * E)` the gradient by A is symmetric,
and the one by t counts only the lower triangle of E, even at t = 0.

The skew part of such a variable is zero. It is followed through the linear steps that lead to the op, and subtracted
there. That changes no value, and takes the skew part out of the gradient. A probe takes the same steps, to see if they
treat both triangles alike, as scaling and shifting do and `tril` does not.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradwire_graph.autodiff import or_zeros, varies
from gradwire_graph.control.cond import Cond
from gradwire_graph.control.custom import Checkpoint
from gradwire_graph.control.scan import Scan
from gradwire_graph.graph import Function, Gradients, Graph, Node, Op, Stackwise, Step, apply, where
from gradwire_graph.ops import spectra
from gradwire_graph.ops.decompositions import FromLower
from gradwire_graph.ops.shape_ops import Diagonal
from gradwire_graph.ops.sources import indices
from gradwire_graph.ops.spectra import as_column, as_row
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_proto.dtypes import INEXACT, compute_dtype
from gradwire_proto.spec import Spec

_ULPS = 64  # how far two elements may differ and still count as equal


class MinusZero(Stackwise):
    """(x, z): x − z, for a z that is zero within rounding. Only z's derivative matters, so it is never computed."""

    name, arity, public = "minus_zero", 2, False

    def infer(self, x: Spec, z: Spec) -> Spec:
        return x

    def body(self, x: Node, z: Node) -> Node:
        return x

    def vjp(self, g: Node, out: Node, x: Node, z: Node) -> Gradients:
        return g, -g


class _Skew(NamedTuple):
    """What the steps so far have made of the variables' skew parts, and of skew matrices with no pattern."""

    part: Node
    probe: Node


def with_hermitian_gradients(function: Function, wrt: Collection[int]) -> Function:
    function = _without_inner_skews(function)
    square = [index for index in wrt if _is_square(function.inputs[index])]
    if not square or not _reads_a_triangle(function):
        return function
    with Graph() as graph:
        inputs = [graph.input(node.spec) for node in function.inputs]
        variables = {inputs[index]: _of_variable(inputs[index], index) for index in square}
        follower = _Follower(graph, variables)
        outputs = graph.replay(function, inputs, follower.add)
        return graph.finish(outputs) if follower.has_arrived else function


def _without_inner_skews(function: Function) -> Function:
    """A derivative inside the function had variables of its own, which to this one may be any values."""

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        if isinstance(op, MinusZero):
            return inputs[:1]
        return graph.add(op.with_functions(_without_inner_skews) if isinstance(op, HigherOrder) else op, inputs)

    if not any(isinstance(op, MinusZero) for op in every_op(function)):
        return function
    with Graph() as graph:
        return graph.finish_as_copy(function, add)


class _Follower:
    """Copies steps to a graph, and follows the skew parts through them."""

    def __init__(self, graph: Graph, variables: dict[Node, _Skew]) -> None:
        self.graph, self.skews, self._variables = graph, dict(variables), variables.keys()
        self.has_arrived = False  # at an op that reads a triangle

    def add(self, op: Op, inputs: tuple[Node, ...]) -> Step:
        skews = [self.skews.get(x) for x in inputs]
        if not any(skews):
            return self.graph.add(op, inputs)
        if isinstance(op, FromLower):
            self.has_arrived = True
            a, skew = inputs[0], self.skews[inputs[0]]
            return op.results(MinusZero()(a, skew.part if a in self._variables else _if_still_skew(a, skew)))
        if isinstance(op, Scan | Cond | Checkpoint):
            return self._inside(op, inputs)
        step = self.graph.add(op, inputs)
        part = _through(step[0], [each and each.part for each in skews])
        probe = _through(step[0], [each and each.probe for each in skews])
        if part and probe:
            self.skews[step[0]] = _Skew(part, probe)
        return step

    def _inside(self, op: Scan | Cond | Checkpoint, inputs: tuple[Node, ...]) -> Step:
        """Each input that has a skew part is followed by two more, and likewise each such carry among the results."""
        if not any(_reads_a_triangle(each.function) for each in op.subgraphs().values()):
            return self.graph.add(op, inputs)
        has_skew = [x in self.skews for x in (inputs[1:] if isinstance(op, Cond) else inputs)]
        carries = op.carries if isinstance(op, Scan) else 0
        widened = op.with_functions(lambda function: self._with_skew_inputs(function, has_skew, carries))
        if isinstance(op, Scan):
            carried, sliced = has_skew[:carries], has_skew[carries : carries + op.sliced]
            counts = {"carries": carries + 2 * sum(carried), "sliced": op.sliced + 2 * sum(sliced)}
            widened = dataclasses.replace(widened, **counts)  # type: ignore[arg-type]
        results = widened.results(*[node for x in inputs for node in (x, *self.skews.get(x, ()))])
        extra = {position + offset for position in _positions(has_skew[:carries]) for offset in (1, 2)}
        return tuple([node for position, node in enumerate(results) if position not in extra])

    def _with_skew_inputs(self, function: Function, has_skew: Sequence[bool], carries: int) -> Function:
        with Graph() as graph:
            inner, inputs = _Follower(graph, {}), []
            for node, is_followed in zip(function.inputs, has_skew, strict=True):
                inputs.append(x := graph.input(node.spec))
                if is_followed:
                    inner.skews[x] = _Skew(graph.input(node.spec), graph.input(node.spec))
            outputs = []
            for index, y in enumerate(graph.replay(function, inputs, inner.add)):
                outputs.append(y)
                if index < carries and has_skew[index]:
                    outputs += inner.skews.get(y) or [or_zeros(None, y)] * 2
            self.has_arrived |= inner.has_arrived
            return graph.finish(outputs)


def _positions(has_skew: Sequence[bool]) -> list[int]:
    """Where the values that have skew parts come, once each is followed by two more."""
    followed = [index for index, is_followed in enumerate(has_skew) if is_followed]
    return [index + 2 * before for before, index in enumerate(followed)]


def _of_variable(a: Node, number: int) -> _Skew:
    a = a.astype(compute_dtype(a.dtype))  # as the function's own first step does, if a has 16 bits
    row, column = (index.astype(a.real.dtype) for index in indices(a.graph, a.shape[-2:]))
    uneven = apply("sqrt", row * a.shape[-1] + column + (number + 0.5))
    probe = (uneven - uneven.mT).astype(a.dtype).broadcast_to(a.shape)
    return _Skew(where(_is_hermitian(a), (a - a.mH) * 0.5, 0), probe)


def _through(out: Node, changes: Gradients) -> Node | None:
    """The step that made `out`, applied to changes in its inputs. None if it is not linear in them."""
    op, inputs = out.op, out.inputs
    if not varies(out):
        return None
    if op.is_linear:
        pairs = zip(changes, inputs, strict=True)
        return op(*[or_zeros(change, x) if x.dtype in INEXACT else x for change, x in pairs])
    if op.name not in ("multiply", "divide"):
        return None
    (a, b), (da, db) = inputs, changes
    # In A / trace(A) both operands change, and the smaller is the scale.
    if da and (not db or a.spec.size > b.spec.size):
        return op(da, b)
    if db and op.name == "multiply" and (not da or b.spec.size > a.spec.size):
        return op(a, db)
    return None


def _if_still_skew(a: Node, skew: _Skew) -> Node:
    is_still_skew = _are_close(skew.probe, -skew.probe.mH, abs(skew.probe))
    return where(_is_hermitian(a) & is_still_skew, skew.part, 0)


def _is_hermitian(a: Node) -> Node:
    roots = apply("sqrt", abs(Diagonal()(a)))
    return _are_close(a, a.mH, apply("maximum", as_column(roots) * as_row(roots), abs(a)))


def _are_close(a: Node, b: Node, sizes: Node) -> Node:
    return (abs(a - b) <= sizes * (_ULPS * spectra.epsilon(a))).reduce("min", -2, -1, keepdims=True)


def _is_square(x: Node) -> bool:
    return varies(x) and len(x.shape) >= 2 and x.shape[-1] == x.shape[-2] > 1


def _reads_a_triangle(function: Function) -> bool:
    return any(isinstance(op, FromLower) for op in every_op(function))
