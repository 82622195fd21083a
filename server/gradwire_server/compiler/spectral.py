"""Recognises V f(w) Vᴴ and U f(s) Vᴴ in a graph, however they are spelled."""

from typing import NamedTuple

from gradwire_graph import forward
from gradwire_graph.autodiff import or_zeros
from gradwire_graph.graph import Function, Node, Op, Rewrite, Step, apply
from gradwire_graph.ops import spectra
from gradwire_graph.ops.decompositions import Eigh, Svd
from gradwire_graph.ops.elementwise import Cast, Elementwise
from gradwire_graph.ops.linalg import Matmul
from gradwire_graph.ops.shape_ops import Broadcast, DiagonalMatrix, Embed, Reshape, Slice, Transpose, Window
from gradwire_graph.ops.spectra import Undefined
from gradwire_proto.dtypes import BOOL
from gradwire_server.compiler.polar import PolarFactor
from gradwire_server.compiler.simplify import unbroadcast
from gradwire_server.compiler.spectral_ops import HermitianFunction, Points, SingularFunction, Unpaired

# How far a factor is followed into a graph, and how many steps a function of the values may have.
_DEPTH, _MAX_STEPS = 10, 200


class _Factor(NamedTuple):
    """Some vectors of a decomposition, each scaled, and perhaps multiplied by another matrix."""

    vectors: Node  # the decomposition's result
    chosen: range
    in_rows: bool  # whether each vector is a row here
    conjugated: bool = False
    scales: tuple[tuple[str, Node], ...] = ()  # each is "multiply" or "divide", and a number for each vector
    outer: Node | None = None  # with the vectors as columns, it comes before them

    def scaled(self, name: str, scale: Node) -> "_Factor":
        return self._replace(scales=(*self.scales, (name, scale)))


def function_of_matrix(op: Op, a: Node, b: Node) -> Node | None:
    if not (left := _factor(a, _DEPTH)) or not (right := _factor(b, _DEPTH)):
        return None
    decomposition, (matrix,) = left.vectors.op, left.vectors.inputs
    results = decomposition.results(matrix)
    if right.vectors not in results or left.in_rows or not right.in_rows or left.chosen != right.chosen:
        return None
    if a.shape[:-2] != matrix.shape[:-2] or len(left.chosen) < 2:
        return None
    if matrix.is_complex and left.conjugated == right.conjugated:
        return None
    if (left.outer or right.outer) and not left.scales + right.scales:
        return None  # the usual rule is right for a projector, and needs no square matrix
    values = results[isinstance(decomposition, Svd)]
    if not (points := _points(values, left.chosen, left.scales + right.scales)):
        return None
    _, y, slope = points
    if isinstance(decomposition, Svd):
        if left.vectors is right.vectors or y.is_complex:
            return None
        if len(left.chosen) == values.shape[-1] and not left.scales + right.scales:
            product = PolarFactor(decomposition)(matrix)
        else:
            product = SingularFunction(decomposition.complete)(matrix, y, slope)
        product = product if left.vectors is results[0] else product.mH
    else:
        assert isinstance(decomposition, Eigh)
        y, slope = (each.astype(a.dtype).conj() if left.conjugated else each.astype(a.dtype) for each in (y, slope))
        product = HermitianFunction(decomposition)(matrix, y, slope)
    product = (product.conj() if left.conjugated else product).astype(a.dtype)
    product = product @ right.outer.mT if right.outer else product
    return left.outer @ product if left.outer else product


def _points(values: Node, chosen: range, scales: tuple[tuple[str, Node], ...]) -> Points | None:
    """The product of the scales as a function of the values. It is zero at those that were not chosen."""
    y = values.graph.constant(1, values.dtype)
    for name, scale in scales:
        y = apply(name, y, scale)
    y = y.broadcast_to((*values.shape[:-1], len(chosen)))
    if max(chosen) >= values.shape[-1] or not (function := _elementwise_function(y, values, chosen)):
        return None
    _, (slope,) = forward.jvp(y.graph, function, function.inputs, [spectra.unit_of(values).broadcast_to(values.shape)])
    repeated = spectra.is_repeated(values) & _among(values, chosen, y.graph.full(y.shape, True, BOOL))
    y, slope = (_among(values, chosen, each) for each in (y, or_zeros(slope, y)))
    for other in function.inputs[1:]:
        if (weights := unbroadcast(other)).spec.size * values.shape[-1] > values.spec.size:
            y = Unpaired()(y, weights, repeated)
    return Points(values, y, slope)


def _factor(x: Node, depth: int) -> _Factor | None:
    """The node as the scaled vectors of a decomposition, if that is what it is."""
    op, rank = x.op, len(x.shape)
    if rank < 2 or not depth:
        return None
    if isinstance(op, Eigh | Svd):
        results = op.results(*x.inputs)
        if x is results[isinstance(op, Svd)]:
            return None
        is_vh = isinstance(op, Svd) and x is results[2]
        return _Factor(x, range(x.shape[-2 if is_vh else -1]), in_rows=is_vh, conjugated=is_vh and x.is_complex)
    if isinstance(op, Matmul):
        return _multiplied_factor(x.inputs[0], x.inputs[1], depth - 1)
    if op.name in ("multiply", "divide"):
        return _scaled_factor(x, depth - 1)
    if isinstance(op, Reshape) and len((vector := x.inputs[0]).shape) == 1 and vector.op.name in ("multiply", "divide"):
        parts = [each.reshape(x.shape) if each.shape == vector.shape else each for each in vector.inputs]
        return _scaled_factor(vector.op(*parts), depth - 1) if 1 in x.shape else None
    if not (isinstance(op, Transpose | Slice | Cast) or op.name == "conjugate"):
        return None
    if not (factor := _factor(x.inputs[0], depth - 1)):
        return None
    if isinstance(op, Cast):
        return factor if x.real.dtype == factor.vectors.real.dtype and not factor.outer else None
    if isinstance(op, Transpose):
        is_plain = op.axes == (*range(rank - 2), rank - 1, rank - 2)
        return factor._replace(in_rows=not factor.in_rows) if is_plain else None
    if isinstance(op, Slice):
        chosen = _sliced(op, x.inputs[0], factor.chosen, rank - 1 - factor.in_rows)
        return factor._replace(chosen=chosen) if chosen and not factor.scales else None
    return factor._replace(
        conjugated=factor.vectors.is_complex and not factor.conjugated,
        scales=tuple([(name, scale.conj()) for name, scale in factor.scales]),
        outer=factor.outer and factor.outer.conj(),
    )


def _multiplied_factor(a: Node, b: Node, depth: int) -> _Factor | None:
    for vectors, other, is_second in (a, b, False), (b, a, True):
        if not (factor := _factor(vectors, depth)):
            continue
        if factor.in_rows == is_second and isinstance(
            (diagonal := _before_promotion(unbroadcast(other))).op, DiagonalMatrix
        ):
            return factor.scaled("multiply", diagonal.inputs[0])
        if factor.in_rows != is_second and not factor.outer:
            return factor._replace(outer=other if is_second else other.mT)
    return None


def _scaled_factor(x: Node, depth: int) -> _Factor | None:
    for side in (0,) if x.op.name == "divide" else (0, 1):
        vectors, other = x.inputs[side], _before_promotion(unbroadcast(x.inputs[1 - side]))
        *batch, rows, columns = (1, 1, *other.shape)[-max(2, len(other.shape)) :]
        if 1 in (rows, columns) and vectors.shape == x.shape and (factor := _factor(vectors, depth)):
            is_by_vector = (columns if factor.in_rows else rows) == 1
            return factor.scaled(x.op.name, other.reshape((*batch, rows * columns))) if is_by_vector else None
    return None


def _before_promotion(x: Node) -> Node:
    if isinstance(x.op, Reshape):
        return _before_promotion(x.inputs[0]).reshape(x.shape)
    return x.inputs[0] if isinstance(x.op, Cast) and x.is_complex else x


def _elementwise_function(y: Node, values: Node, chosen: range) -> Function | None:
    """The steps from the values to y, if each element of y depends on other values than its own only through scalars.

    The function's inputs are the values, and then all else that those steps read.
    """
    batch = values.spec.size // values.shape[-1]
    follows = {values: range(values.shape[-1])}  # the values that a node's elements come from, one each
    steps: list[Step] = []
    if (ancestors := _ancestors_since(y, values)) is None:
        return None
    for node in ancestors:
        if node.spec.size <= batch or not any(each in follows for each in node.inputs):
            continue
        is_elementwise = isinstance(node.op, Elementwise | Broadcast) or _moves_unit_axes(node)
        if len(followed := {follows[each] for each in node.inputs if each in follows}) != 1:
            return None
        numbers: range | None = followed.pop()
        if numbers and isinstance(node.op, Slice) and node.inputs[0].shape[:-1] == values.shape[:-1]:
            numbers = _sliced(node.op, node.inputs[0], numbers, len(node.shape) - 1)
        elif not is_elementwise:
            return None
        if not numbers:
            return None
        follows[node] = numbers
        steps.append((node,))
    if follows.get(y, chosen) != chosen:
        return None
    others = {y, *[each for (node,) in steps for each in node.inputs]} - follows.keys()
    return Function((values, *sorted(others, key=lambda node: (node.number, id(node)))), tuple(steps), (y,))


def _ancestors_since(last: Node, first: Node) -> list[Node] | None:
    """The last node and those that lead to it, back to the first one's step, in order. None if there are too many."""
    pending, seen = [last], {last}
    while pending and len(seen) <= _MAX_STEPS:
        found = {each for each in pending.pop().inputs if each.number >= first.number} - seen
        pending += found
        seen |= found
    return None if pending else sorted(seen - {first}, key=lambda node: node.number)


def _moves_unit_axes(x: Node) -> bool:
    return isinstance(x.op, Reshape) and [n for n in x.shape if n != 1] == [n for n in x.inputs[0].shape if n != 1]


def _sliced(op: Slice, x: Node, numbers: range, axis: int) -> range | None:
    """What is left of the numbers along an axis, if the slice keeps the whole of every other."""
    if any((op.dims[each], op.steps[each]) != (x.shape[each], 1) for each in range(len(x.shape)) if each != axis):
        return None
    return numbers[op.starts[axis] :: op.steps[axis]][: op.dims[axis]]


def _among(values: Node, chosen: range, y: Node) -> Node:
    """With zeros for the values that were not chosen."""
    if chosen == range(values.shape[-1]):
        return y
    rank = len(values.shape) - 1
    return Embed(values.shape, (Window((0,) * rank + (chosen.start,), (1,) * rank + (chosen.step,)),))(y)


def move_inside_undefined(op: Op, x: Node, *others: Node) -> Node | None:
    """Only the vectors that are used need have tangents."""
    return Undefined()(*[op(each, *others) for each in x.inputs]) if isinstance(x.op, Undefined) else None


RULES: dict[str, list[Rewrite]] = {
    "matmul": [function_of_matrix],
    **{name: [move_inside_undefined] for name in ("slice", "transpose", "gather")},
}
