"""Finds the results that use a Cholesky factor L only to learn about the matrix, and differentiates those without L.

The length of L⁻¹ b is one, and the product of L's diagonal is another: any square root of the matrix would give the
same. Their gradients need one inverse and some thin products, a quarter of the arithmetic of a gradient through L.

Each value on the way to such a result gets a twin, which is the same steps applied to `Whiten` or `Pivots`. A twin has
the same value, so it costs nothing once those ops are lowered. Its derivative is cheaper, but is true only once the
axis along the matrix has been reduced. From there on, the twin takes the place of the value:

    w = solve_triangular(L, b)      twin: whiten(a, b)      a vector along axis -2
    s = square(w)                   twin: square(that)      terms along axis -2
    t = sum(s)                      it becomes sum(that)
"""

import enum
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradwire_graph.autodiff import differentiated_nodes
from gradwire_graph.graph import Function, Graph, Node, Op, Step
from gradwire_graph.ops.linalg import Cholesky, Matmul, SolveTriangular
from gradwire_graph.ops.linalg.definite import FORWARD, Pivots, Whiten
from gradwire_graph.ops.reductions import Reduction
from gradwire_graph.ops.shape_ops import Broadcast, Diagonal, Reshape, Slice, Transpose
from gradwire_graph.subgraph import HigherOrder, every_op
from gradwire_proto.dtypes import REAL

# `Whiten` takes one more solve. With more right-hand sides than this for each row, that outweighs what it saves.
_MAX_SIDES_PER_ROW = 3


class _Kind(enum.Enum):
    """What a value and its twin have in common, derivatives and all, along the matrix's axis."""

    VECTOR = enum.auto()  # inner products with other vectors of the same factor
    FACTORS = enum.auto()  # the product
    TERMS = enum.auto()  # the sum


_VECTOR, _FACTORS, _TERMS = _Kind

# For each kind, the ops of one input after which something is still known, and the reductions that make a twin true.
_AFTER = {
    _VECTOR: {"negative": _VECTOR, "cast": _VECTOR, "square": _TERMS},
    _FACTORS: dict.fromkeys(("absolute", "sqrt", "square", "cast"), _FACTORS)
    | dict.fromkeys(("log", "log2", "log10"), _TERMS),
    _TERMS: {"negative": _TERMS, "cast": _TERMS},
}
_REDUCED_BY = {_VECTOR: ("frobenius_norm",), _FACTORS: ("prod",), _TERMS: ("sum", "mean")}


class _Index(NamedTuple):
    """Where one of the factor's indices lies in a value. A reshape may have merged it with others into one axis."""

    axis: int  # counted from the end, which broadcasting does not change
    stride: int  # within that axis
    length: int


class _Twin(NamedTuple):
    node: Node
    kind: _Kind
    factor: Node
    row: _Index
    batch: tuple[_Index, ...] = ()  # only vectors need it, since those of different matrices must not be paired


def bypassing_factors(function: Function, outputs: int) -> Function:
    """The same function, for derivatives of so many of its first outputs."""
    if not any(isinstance(op, Cholesky) for op in every_op(function)):
        return function
    result, factors = _with_twins(function, ())
    # If some other use of a factor needs the gradient through it, then that serves these uses too.
    needed = differentiated_nodes(result._replace(outputs=result.outputs[:outputs]), range(len(result.inputs)))
    used_anyway = {factor for factor, copy in factors.items() if copy in needed}
    return _with_twins(function, used_anyway)[0] if used_anyway else result


def _with_twins(function: Function, left_alone: Collection[Node]) -> tuple[Function, dict[Node, Node]]:
    """The new function, and the copy of each factor that is not left alone."""
    twins: dict[Node, _Twin] = {}
    factors: dict[Node, Node] = {}

    def add(op: Op, inputs: tuple[Node, ...]) -> Step:
        original = next(steps)[0]  # the steps are copied in order
        if isinstance(op, HigherOrder):
            return graph.add(op.with_functions(lambda inner: bypassing_factors(inner, len(inner.outputs))), inputs)
        out, *others = step = graph.add(op, inputs)
        if others or out.dtype not in REAL or not out.spec.size:
            return step
        known = [twins.get(x) for x in inputs]
        if isinstance(op, Cholesky) and out.shape[-1] > 1 and original not in left_alone:
            factors[original] = out
        elif any(known) and (result := _true_twin(out, known)):
            return (result,)
        else:
            reads_a_factor = bool(inputs) and original.inputs[0] in factors
            if twin := (_first_twin(out) if reads_a_factor else _next_twin(out, known)):
                twins[out] = twin
        return step

    steps = iter(function.steps)
    with Graph() as graph:
        return graph.finish_as_copy(function, add), factors


def _first_twin(out: Node) -> _Twin | None:
    """For a step whose first input is a factor."""
    factor = out.inputs[0]
    (matrix,), n = factor.inputs, factor.shape[-1]
    if isinstance(out.op, Diagonal):
        return _Twin(Pivots()(matrix), _FACTORS, factor, _Index(-1, 1, n))
    if out.op in (SolveTriangular(lower=True), FORWARD) and out.shape[-1] <= _MAX_SIDES_PER_ROW * n:
        batch = [_Index(axis, 1, out.shape[axis]) for axis in range(-len(out.shape), -2) if out.shape[axis] > 1]
        return _Twin(Whiten()(matrix, out.inputs[1]), _VECTOR, factor, _Index(-2, 1, n), tuple(batch))
    return None


def _true_twin(out: Node, known: Sequence[_Twin | None]) -> Node | None:
    """The twin of a step that leaves nothing of the matrix's axis."""
    op, first = out.op, known[0]
    if first and isinstance(op, Reduction) and op.name in _REDUCED_BY[first.kind]:
        return op(first.node) if first.row.axis + len(first.node.shape) in op.axes else None
    if first and isinstance(op, Matmul) and (second := known[1]):
        is_inner_product = first.row.axis == -1 and all(index.axis != -2 for index in first.batch)
        if is_inner_product and _are_paired(first, _moved(second, second.node.mT)):
            return first.node @ second.node
    return None


def _next_twin(out: Node, known: Sequence[_Twin | None]) -> _Twin | None:
    op = out.op
    match known:
        case [_Twin() as x] if kind := _AFTER[x.kind].get(op.name):
            return x._replace(node=op(x.node), kind=kind)
        case [_Twin() as x] if isinstance(op, Broadcast | Reshape | Slice | Transpose):
            return _moved(x, op(x.node))
        case [_Twin() as x] if isinstance(op, Reduction) and op.name in _REDUCED_BY[x.kind] and x.kind != _VECTOR:
            later_axes = [axis for axis in op.axes if axis > x.row.axis + len(x.node.shape)]
            return x._replace(node=op(x.node), row=x.row._replace(axis=x.row.axis + len(later_axes)), batch=())
        case [x, y] if x and y and (kind := _kind_of_both(op, x, y)):
            return x._replace(node=op(x.node, y.node), kind=kind)
        case [x, _] if x and _keeps_kind(op, x, out.inputs[1], is_first=True):
            return x._replace(node=op(x.node, out.inputs[1]))
        case [_, y] if y and _keeps_kind(op, y, out.inputs[0], is_first=False):
            return y._replace(node=op(out.inputs[0], y.node))
    return None


def _kind_of_both(op: Op, x: _Twin, y: _Twin) -> _Kind | None:
    if _are_paired(x, y):
        return {"add": _VECTOR, "subtract": _VECTOR, "multiply": _TERMS}.get(op.name)
    ops = {_VECTOR: (), _FACTORS: ("multiply", "divide"), _TERMS: ("add", "subtract")}[x.kind]
    return x.kind if op.name in ops and (x.kind, x.row) == (y.kind, y.row) else None


def _keeps_kind(op: Op, x: _Twin, other: Node, *, is_first: bool) -> bool:
    """Whether as much is known of x after an op with any other value."""
    if op.name in ("add", "subtract"):
        return x.kind == _TERMS
    if x.kind == _FACTORS:
        return op.name in ("multiply", "divide")
    is_scaled = op.name == "multiply" or (op.name == "divide" and is_first)
    is_same_for_each_row = len(other.shape) < -x.row.axis or other.shape[x.row.axis] == 1
    return is_scaled and is_same_for_each_row


def _are_paired(x: _Twin, y: _Twin | None) -> bool:
    """Whether each element of one vector meets the same element of another, from the same matrix."""
    return y is not None and x.kind == y.kind == _VECTOR and (x.factor, x.row, x.batch) == (y.factor, y.row, y.batch)


def _moved(x: _Twin, out: Node) -> _Twin | None:
    """After a step that moves the twin's elements, unless that cuts up one of its indices."""
    wanted = (x.row, *x.batch) if x.kind == _VECTOR else (x.row,)
    found = [moved for index in wanted if (moved := _index_after(out, index))]
    return x._replace(node=out, row=found[0], batch=tuple(found[1:])) if len(found) == len(wanted) else None


def _index_after(out: Node, index: _Index) -> _Index | None:
    op, before, after = out.op, out.inputs[0].shape, out.shape
    if isinstance(op, Transpose):
        return index._replace(axis=op.axes.index(index.axis + len(after)) - len(after))
    if isinstance(op, Slice):
        return index if after[index.axis] == before[index.axis] and op.steps[index.axis] == 1 else None
    if isinstance(op, Broadcast):
        return index
    stride = index.stride * math.prod(before[index.axis :][1:])  # among all the elements
    for axis in range(-len(after), 0):
        inside = math.prod(after[axis:][1:])
        if stride % inside == 0 and inside * after[axis] % (stride * index.length) == 0:
            return _Index(axis, stride // inside, index.length)
    return None
