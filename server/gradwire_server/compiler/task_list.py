"""The tasks of a function as they are added, with the view that stands for each of its nodes."""

import functools

from gradwire_graph.checks import Shape
from gradwire_graph.graph import Node, Op
from gradwire_server.compiler.executable import Buffer
from gradwire_server.compiler.tasks import Along, Index, Kind, Task, Value, View, fixed, squeeze

# A copy of up to this size stays in the cache, and takes no memory worth saving.
_MAX_COPIED_BYTES = 1 << 18


class TaskList:
    """Each node becomes a view whose loops are the node's axes. An axis of length 1 is never one of them."""

    def __init__(self, constants: bytearray) -> None:
        self.views: dict[Node, View] = {}
        self.tasks: list[Task] = []
        self.constants = constants
        self.origins: tuple[int, ...] = ()  # of the step in hand
        # The values of the function's own inputs and outputs.
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []

    def reshaped(self, node: Node, shape: Shape) -> View:
        if squeeze(node.shape)[0] == squeeze(shape)[0]:
            return self.views[node].through(_unit_axes_moved(node.shape, shape))
        if node.spec.nbytes > _MAX_COPIED_BYTES and self._splits_first_rows(node, squeeze(shape)[0]):
            return viewed(self.views[node].value, shape)
        return viewed(self.row_major(node), shape)

    def _splits_first_rows(self, node: Node, shape: Shape) -> bool:
        """Whether it is an input's first rows in blocks, as in `x[:600].reshape(-1, 100)`, which needs no copy."""
        view = self.views[node]
        value, (rows, position) = view.value, _real_axes(node.shape)
        is_start = value in self.inputs and view == View(value, value.shape, position)
        return is_start and rows[1:] == value.shape[1:] == shape[2:] and len(shape) > 1

    def row_major(self, node: Node) -> Value:
        """A value that holds the node's elements in order, and no others."""
        view = self.views[node]
        in_order = view == viewed(view.value, node.shape) and view.value.size == node.spec.size
        value = view.value if in_order else self.copy(view, node.shape)
        value.stored = value.row_major = True
        self.views[node] = viewed(value, node.shape)
        return value

    def store_in(self, buffer: Buffer, node: Node) -> Value:
        value = self.row_major(node)
        if value.buffer is not None:
            value = self.copy(self.views[node], node.shape)
        value.buffer, value.stored, value.row_major = buffer, True, True
        return value

    def copy(self, view: View, shape: Shape) -> Value:
        space, loops = squeeze(shape)
        copy = Value(space, view.value.dtype)
        self.add(Kind.ELEMENTWISE, None, space, [view.through(loops)], [copy.whole()])
        return copy

    def value(self, node: Node) -> Value:
        value = Value(squeeze(node.shape)[0], node.dtype)
        self.views[node] = viewed(value, node.shape)
        return value

    def add(
        self, kind: Kind, op: Op | None, space: Shape, reads: list[View], writes: list[View], combine: str | None = None
    ) -> Task:
        self.tasks.append(task := Task(kind, op, space, reads, writes, combine, origins=self.origins))
        for view in writes:
            view.value.writer = task
        return task


def viewed(value: Value, shape: Shape) -> View:
    """All of a value, in order, as an array of this shape."""
    return View(value, *_real_axes(shape))


@functools.lru_cache(maxsize=1024)
def _real_axes(shape: Shape) -> tuple[Shape, Index]:
    """The lengths of the axes that are longer than 1, and those axes."""
    return squeeze(shape)[0], tuple(Along(axis) for axis, dim in enumerate(shape) if dim != 1)


@functools.lru_cache(maxsize=1024)
def _unit_axes_moved(old: Shape, new: Shape) -> Index:
    """The position on each old axis, in terms of the new ones, when the shapes differ only in axes of length 1."""
    axes = iter(_real_axes(new)[1])
    return tuple(fixed(0) if dim == 1 else next(axes) for dim in old)
