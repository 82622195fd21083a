"""Arrays that share their elements, as NumPy's views do. An edit of any one shows in all the others.

A node never changes. An edit takes the node away from every tracer of the same storage, and each gets a new one when
it is next used.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from gradwire._trace.arrays.edits import Edits, Part, beside, shape_of, sliced, whole_of
from gradwire._trace.arrays.tracer import Tracer, lift, located_trace
from gradwire._trace.user_code.places import untraceable
from gradwire_graph.checks import Shape
from gradwire_graph.graph import Input, Node
from gradwire_graph.ops.shape_ops import Reshape, Transpose
from gradwire_proto.dtypes import Array


class Strided(NamedTuple):
    """What basic indexing and transposing make. The base is never such a view itself."""

    base: Tracer
    part: Part
    axes: tuple[int | None, ...]  # the base's axis for each of the view's, or None for one that indexing has added

    @classmethod
    def of(cls, x: Tracer) -> "Strided":
        return x._view if isinstance(x._view, Strided) else cls(x, whole_of(x.shape), tuple(range(x.ndim)))

    @property
    def shape(self) -> Shape:
        return tuple([1 if axis is None else len(self.part[axis]) for axis in self.axes])

    @property
    def order(self) -> Shape:
        """The base's axes in the view's order, and then those that it has dropped."""
        return tuple(dict.fromkeys([*[axis for axis in self.axes if axis is not None], *range(len(self.part))]))

    @property
    def is_transposed(self) -> bool:
        kept = [axis for axis in self.axes if axis is not None]
        return kept != sorted(kept)

    def from_part(self, node: Node) -> Node:
        return _reshaped(beside(Transpose(self.order), node) if self.is_transposed else node, self.shape)

    def to_part(self, node: Node) -> Node:
        if not self.is_transposed:
            return _reshaped(node, shape_of(self.part))
        order = self.order
        turned = _reshaped(node, tuple([len(self.part[axis]) for axis in order]))
        return beside(Transpose(tuple(map(order.index, range(len(order))))), turned)


class Derived(NamedTuple):
    """Any other view."""

    base: Tracer
    read: Callable[[Any], Tracer]  # from the base
    # From the base and new values for the view, new values for the base. Without it the view is read-only.
    write: Callable[[Any, Any], Tracer] | None = None


View: TypeAlias = Strided | Derived


class Storage:
    """The elements of one array and of all its views."""

    def __init__(self, owner: Tracer) -> None:
        self._node = owner._node
        self.is_given = isinstance(self._node.op, Input) and not owner._owned
        self.exports: list[weakref.ref[Array]] = []  # plain arrays that NumPy would have made views of it
        # Those that may or may not be views of it in NumPy, depending on a layout that tracing does not know.
        self.maybe_shared: list[Storage] = [self]
        self._is_uncertain = False
        self._current = [owner]  # the tracers that have a node
        # The one tracer whose parts have been written, if the others have yet to hear of it.
        self._edited: tuple[Tracer, Edits] | None = None

    def refresh(self, x: Tracer) -> Node:
        if self._is_uncertain:
            raise untraceable(
                "this array may share its elements with one that was edited, since a reshape is a view only sometimes",
                "write x = x.copy() before you reshape x, or edit it through x.flat",
            )
        node = self.read(x._view) if x._view else self._settled()
        if node.graph is self._node.graph:  # one in an inner scope would not outlive that
            x._node = node
            self._current.append(x)
        return node

    def read(self, view: View) -> Node:
        if isinstance(view, Derived):
            return view.read(view.base)._node
        self._settle(until=view.base)
        if self._edited and all(view.part):
            return view.from_part(self._edited[1].read(view.part))
        return view.from_part(sliced(view.base._node, view.part))

    def write(self, x: Tracer, value: Node) -> None:
        """Replaces all of x's elements."""
        self._check_writable(x)
        self._write(x, value)
        for other in self.maybe_shared:
            if other is not self:
                other._is_uncertain, other._edited = True, None
                other._take_nodes()
        self.maybe_shared = [self]

    def _write(self, x: Tracer, value: Node) -> None:
        view = x._view
        if view is None:
            self._node, self._edited = value, None
        elif isinstance(view, Derived):
            assert view.write
            with located_trace().outside(self._node.graph):
                self._write(view.base, view.write(view.base, Tracer(value))._node)
        elif view.part == whole_of(view.base.shape):
            self._write(view.base, view.to_part(value))
        else:
            self._settle(until=view.base)
            self._edited = self._edited or (view.base, Edits(view.base._node))
            self._edited[1].write(view.part, view.to_part(value))
        self._take_nodes()

    def _settle(self, until: Tracer | None = None) -> None:
        """Passes edits on towards the owner, until they are those of this tracer or there are none."""
        while self._edited and self._edited[0] is not until:
            (x, edits), self._edited = self._edited, None
            self._write(x, edits.whole())

    def _settled(self) -> Node:
        self._settle()
        return self._node

    def _take_nodes(self) -> None:
        while self._current:
            vars(self._current.pop()).pop("_node", None)

    def _check_writable(self, x: Tracer) -> None:
        if self._is_uncertain:
            self.refresh(x)
        if any(storage.is_given for storage in self.maybe_shared):
            raise untraceable("an argument, a held array or one from outside cannot be edited", "edit its .copy()")
        if self._node.graph is not located_trace().graph:
            raise untraceable(
                "an array from outside a transform cannot be edited inside it", "edit its .copy(), and return that"
            )
        self.exports = [export for export in self.exports if export() is not None]
        if self.exports:
            raise untraceable(
                "the array is edited while a plain view of it exists", "make that with np.array, which copies"
            )
        while x._view:
            if isinstance(x._view, Derived) and not x._view.write:
                raise ValueError("assignment destination is read-only")
            x = x._view.base


def storage_of(x: Tracer) -> Storage:
    storage: Storage = x._storage or Storage(x)
    x._storage = storage
    return storage


def viewed(view: View) -> Any:
    storage = storage_of(view.base)
    x = Tracer(node := storage.read(view), array=True)
    x._storage, x._view = storage, view
    if node.graph is storage._node.graph:
        storage._current.append(x)
    else:
        del x._node
    return x


def reshaped_view(x: Tracer, shape: Shape, *, certain: bool = False, gaps: bool = True) -> Any:
    """Where NumPy would copy some arrays of x's shape and not others, an edit of either makes the other an error.

    `gaps` says whether NumPy gives a view even of a vector whose elements are apart.
    """
    if certain or _is_row_major(x) or (gaps and sum(dim > 1 for dim in x.shape) <= 1):
        read, write = _reshaper(shape), _reshaper(x.shape)
        view = viewed(Derived(x, read, lambda _, value: write(value)))
        view._row_major = _is_row_major(x)
        return view
    copy = _reshaper(shape)(x)
    copy._owned = copy._array = True
    storage = storage_of(copy)
    storage.maybe_shared = storage_of(x).maybe_shared
    storage.maybe_shared.append(storage)
    return copy


def as_base(operand: Any) -> Tracer:
    """Unlike `lift`, it keeps a tracer as it is, so that views of it are tied to it."""
    return operand if type(operand) is Tracer and operand._array else lift(operand)


def _is_row_major(x: Tracer) -> bool:
    if not isinstance(view := x._view, Strided):
        return x._row_major or (view is None and x.ndim <= 1)
    cut = [run for run in view.part if len(run) != 1][:1]
    rest = view.part[view.part.index(cut[0]) + 1 :] if cut else ()
    in_one_piece = all(run.step == 1 for run in cut) and rest == whole_of(view.base.shape)[len(view.part) - len(rest) :]
    return in_one_piece and not view.is_transposed and _is_row_major(view.base)


def _reshaper(shape: Shape) -> Callable[[Tracer], Tracer]:
    return lambda x: Tracer(_reshaped(x._node, shape))


def _reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else beside(Reshape(shape), node)
