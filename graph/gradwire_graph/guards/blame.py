"""Names the element at which a derivative stops being finite."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.checks import Shape
from gradwire_graph.graph import Function, Graph, Node, Op, Step, where
from gradwire_graph.ops.factorisations import Checked
from gradwire_graph.ops.sources import indices
from gradwire_graph.subgraph import HigherOrder, subgraph_of
from gradwire_proto.dtypes import INT32
from gradwire_proto.errors import GradwireError, NotDifferentiableError


class JacobianAxis(NamedTuple):
    """An axis of a batch that runs over the rows or the columns of a Jacobian."""

    are_columns: bool
    # Those of the variables or the outputs whose elements it counts. There are none if it has only a chunk of them.
    shapes: tuple[Shape, ...]

    def element(self, number: int) -> list[int]:
        for shape in self.shapes:
            if number < math.prod(shape):
                return [*map(int, np.unravel_index(number, shape))]
            number -= math.prod(shape)
        return []


class NotFinite(Checked):
    """A code counts the elements of `dims` back from the end, so that the largest code is the first element."""

    axes: tuple[JacobianAxis | None, ...] = ()  # the last ones of the batch, with None for the items of a vmap

    def error(self, batch: Shape, item: int, code: int) -> GradwireError:
        """The numbers are in the order of the result's axes: items and rows, the step's own, and then columns."""
        element = [*map(int, np.unravel_index(math.prod(self.dims) - code, self.dims))]
        numbers = [*map(int, np.unravel_index(item, batch))]
        for number, axis in zip(reversed(numbers), reversed(self.with_axes(len(batch), None).axes), strict=False):
            index = [number] if axis is None else axis.element(number)
            element = element + index if axis and axis.are_columns else index + element
        at = f", at element {element}" if element else ""
        return NotDifferentiableError(f"the derivative stops being finite here{at}")

    def with_axes(self, rank: int, new: JacobianAxis | None) -> "NotFinite":
        return dataclasses.replace(self, axes=(new,) * (rank - len(self.axes)) + self.axes)


def blamed(x: Node, is_wrong: Node, dims: Shape) -> Node:
    """x, and the call fails if any element is wrong. The mask has these dims, after those of any batch."""
    if (size := math.prod(dims)) >= 2**30:
        return x
    batch = is_wrong.shape[: len(is_wrong.shape) - len(dims)]
    codes = where(is_wrong.reshape((*batch, size)), size - indices(x.graph, (size,))[0], 0)
    return NotFinite("not finite", dims)(x, codes.reduce("max", -1).astype(INT32))


def with_new_axes(axis: JacobianAxis | None, build: Callable[..., Sequence[Node]], *inputs: Node) -> list[Node]:
    """What `build` makes of the inputs. Its checks learn the meaning of any axes that they have gained."""

    def replayed(graph: Graph, function: Function, nodes: Sequence[Node]) -> list[Node]:
        def add(op: Op, arguments: tuple[Node, ...]) -> Step:
            if isinstance(op, NotFinite):
                op = op.with_axes(len(arguments[1].shape), axis)
            return graph.add(op.with_functions(inner) if isinstance(op, HigherOrder) else op, arguments)

        return graph.replay(function, nodes, add)

    def inner(function: Function) -> Function:
        graph = Graph()
        return graph.finish(replayed(graph, function, [graph.input(node.spec) for node in function.inputs]))

    return replayed(inputs[0].graph, subgraph_of(build, inputs).function, inputs)
