"""Ops that move elements without changing them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradwire_graph.checks import Shape, broadcast_shapes, check_one_dtype, check_tensor, shape_error
from gradwire_graph.graph import Gradients, Node, Op, Stackwise, apply, where
from gradwire_graph.ops.sources import diagonals, indices
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Move(Op):
    """Each element of its result is an element of an input, or zero."""

    is_linear = True


class Broadcast(Move):
    name = "broadcast"
    dims: Shape

    def infer(self, x: Spec) -> Spec:
        if broadcast_shapes(x.shape, self.dims) != self.dims:
            raise shape_error(f"shape {x.shape} does not broadcast to {self.dims}")
        return Spec(self.dims, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.dims)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g]

    def batch(self, x: Node) -> Node:
        return with_rank(x, len(self.dims)).broadcast_to((x.shape[0], *self.dims))


class Reshape(Move):
    name = "reshape"
    dims: Shape

    def infer(self, x: Spec) -> Spec:
        check_tensor("the result", spec := Spec(self.dims, x.dtype), required=True)
        if math.prod(self.dims) != x.size:
            raise shape_error(f"shape {x.shape} cannot become {self.dims}")
        return spec

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.dims)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g.reshape(x.shape)]

    def batch(self, x: Node) -> Node:
        return x.reshape((x.shape[0], *self.dims))


class Transpose(Move):
    name = "transpose"
    axes: Shape

    def infer(self, x: Spec) -> Spec:
        if sorted(self.axes) != list(range(len(x.shape))):
            raise shape_error(f"axes {self.axes} are not an order of the axes of shape {x.shape}")
        return Spec([x.shape[axis] for axis in self.axes], x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [g.transpose(tuple(map(self.axes.index, range(len(self.axes)))))]

    def batch(self, x: Node) -> Node:
        return x.transpose((0, *[axis + 1 for axis in self.axes]))


class Slice(Move):
    """Along each axis, `dims[i]` elements from `starts[i]`, `steps[i]` apart."""

    name = "slice"
    starts: Shape
    steps: Shape
    dims: Shape

    def infer(self, x: Spec) -> Spec:
        if not len(self.starts) == len(self.steps) == len(self.dims) == len(x.shape) or not all(
            step and (count == 0 or (0 <= start < size and 0 <= start + (count - 1) * step < size))
            for size, start, step, count in zip(x.shape, self.starts, self.steps, self.dims, strict=True)
        ):
            raise InvalidArgumentError(
                f"starts {self.starts}, steps {self.steps} and dims {self.dims} do not fit shape {x.shape}"
            )
        return Spec(self.dims, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x[Window(self.starts, self.steps).slices(self.dims)])

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [Embed(x.shape, (Window(self.starts, self.steps),))(g)]

    def batch(self, x: Node) -> Node:
        return Slice((0, *self.starts), (1, *self.steps), (x.shape[0], *self.dims))(x)


class Window(NamedTuple):
    """Where a part lies in a larger array."""

    starts: Shape
    steps: Shape

    def slices(self, dims: Shape) -> tuple[Any, ...]:
        slices = []
        for start, step, count in zip(self.starts, self.steps, dims, strict=True):
            stop = start + count * step
            slices.append(slice(start, None if stop < 0 else stop, step) if count > 1 else slice(start, start + count))
        return (*slices, ...)


class Embed(Move):
    """Zeros, with each input added in its window. It is the transpose of slicing."""

    name, arity, public = "embed", None, False
    dims: Shape
    windows: tuple[Window, ...]

    def infer(self, *parts: Spec) -> Spec:
        return Spec(self.dims, parts[0].dtype)

    def evaluate(self, *parts: Array) -> Array:
        out = np.zeros(self.dims, parts[0].dtype)
        for window, part in zip(self.windows, parts, strict=True):
            out[window.slices(part.shape)] += part
        return out

    def vjp(self, g: Node, out: Node, *parts: Node) -> Gradients:
        return [Slice(*window, part.shape)(g) for window, part in zip(self.windows, parts, strict=True)]

    def batch(self, *parts: Node) -> Node:
        windows = tuple([Window((0, *starts), (1, *steps)) for starts, steps in self.windows])
        return Embed((parts[0].shape[0], *self.dims), windows)(*parts)


class Concatenate(Move):
    name, arity = "concatenate", None
    axis: int

    def infer(self, *parts: Spec) -> Spec:
        axis = self.axis
        if not parts or not all(0 <= axis < len(part.shape) for part in parts):
            raise InvalidArgumentError(f"expected at least one array, each with an axis {axis}")
        before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
        for part in parts:
            if (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
                raise shape_error(f"shapes {parts[0].shape} and {part.shape} differ outside axis {axis}")
        return Spec((*before, sum(part.shape[axis] for part in parts), *after), check_one_dtype(*parts))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def vjp(self, g: Node, out: Node, *parts: Node) -> Gradients:
        return [Slice(*window, part.shape)(g) for window, part in zip(self.windows(*parts), parts, strict=True)]

    def batch(self, *parts: Node) -> Node:
        return Concatenate(self.axis + 1)(*parts)

    def windows(self, *parts: Node) -> Iterator[Window]:
        rank = len(parts[0].shape)
        for start in itertools.accumulate([part.shape[self.axis] for part in parts[:-1]], initial=0):
            yield Window(tuple(start * (axis == self.axis) for axis in range(rank)), (1,) * rank)


class Diagonal(Move, Stackwise):
    """The main diagonal of square matrices."""

    name = "diagonal"

    def infer(self, x: Spec) -> Spec:
        if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
            raise shape_error(f"x has shape {x.shape}; expected square matrices")
        return Spec(x.shape[:-1], x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [DiagonalMatrix()(g)]


class DiagonalMatrix(Move, Stackwise):
    """Square matrices with these diagonals."""

    name = "diagonal_matrix"

    def infer(self, x: Spec) -> Spec:
        if not x.shape:
            raise InvalidArgumentError("x is a scalar; expected a vector or a batch of them")
        return Spec((*x.shape, x.shape[-1]), x.dtype)

    def body(self, x: Node) -> Node:
        square = x.reshape((*x.shape[:-1], 1, x.shape[-1])).broadcast_to((*x.shape, x.shape[-1]))
        return where(diagonals(square, 0, 0), square, 0)

    def vjp(self, g: Node, out: Node, x: Node) -> Gradients:
        return [Diagonal()(g)]


class FillDiagonal(Op):
    """(x, a scalar): x with the scalar in the elements that `fill_diagonal_grad` sets to zero."""

    name, arity = "fill_diagonal", 2
    is_linear = True
    offset: int
    wrap: bool
    batch_dims: int

    def infer(self, x: Spec, value: Spec) -> Spec:
        if value.shape:
            raise InvalidArgumentError(f"the value has shape {value.shape}; expected a scalar")
        check_one_dtype(x, value)
        check_fillable("x", x, self.batch_dims)
        return x

    def body(self, x: Node, value: Node) -> Node:
        shape = x.shape[self.batch_dims :]
        rows, n = shape[0], shape[-1]
        row, *others, _ = indices(x.graph, shape)
        if self.wrap and rows > n + 1:
            row -= apply("quotient", row, n + 1) * (n + 1)
        # Each column less the offset. A kernel is given a slice's start, so every offset runs the same code.
        start = n - max(-n, min(self.offset, n))
        shifted_column = indices(x.graph, (3 * n,))[0].part(0, start, start + n).astype(row.dtype) - n
        filled = (row < n) & shifted_column.equals(row)
        for other in others:
            filled &= other.equals(row)
        return where(filled, value, x)


def check_fillable(name: str, spec: Spec, batch_dims: int) -> None:
    if batch_dims < 0:
        raise InvalidArgumentError(f"batch_dims is {batch_dims}; it cannot be negative")
    item = spec.shape[batch_dims:]
    after = f" after batch_dims={batch_dims}" if batch_dims else ""
    if len(item) < 2:
        raise shape_error(f"{name} has shape {spec.shape}; expected at least 2 dimensions{after}")
    if len(item) > 2 and len(set(item)) > 1:
        raise shape_error(
            f"{name} has shape {spec.shape}; expected a matrix or equal dimensions{after} "
            "(for a batch of matrices, set batch_dims)"
        )


def tril(x: Node, offset: int = 0) -> Node:
    return where(diagonals(x, None, offset), x, 0)


def triu(x: Node, offset: int = 0) -> Node:
    return where(diagonals(x, offset, None), x, 0)


def padded(x: Node, axis: int, length: int) -> Node:
    """x, followed by zeros that bring an axis to this length."""
    dims = list(x.shape)
    dims[axis] = length - dims[axis]
    return Concatenate(axis % len(dims))(x, x.graph.full(tuple(dims), 0, x.dtype)) if dims[axis] else x


def repeated(x: Node, size: int) -> Node:
    """A batch whose items are all x."""
    return x.broadcast_to((size, *x.shape))


def unbatched(x: Node) -> Node | None:
    """The one item of a batch that only repeats it."""
    if isinstance(x.op, Broadcast) and len(x.inputs[0].shape) < len(x.shape):
        return x.inputs[0].broadcast_to(x.shape[1:])
    return None


def with_rank(batch: Node, rank: int) -> Node:
    """With axes of length 1 after the first, so that each item has this rank."""
    return batch.reshape((batch.shape[0], *(1,) * (rank + 1 - len(batch.shape)), *batch.shape[1:]))


def swap_first_axes(x: Node) -> Node:
    return x.transpose((1, 0, *range(2, len(x.shape))))


def as_matrices(x: Node) -> Node:
    """One number for each matrix of a batch, ready to broadcast against the matrices."""
    return x.reshape((*x.shape, 1, 1))
