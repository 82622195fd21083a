"""The stand-in for an array, and how arrays and numbers become nodes. `gradwire.numpy` gives it its methods."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.disguise import ArrayMethod, HidesItsMethods, disguised_as
from gradwire._trace.arrays.labels import has_unknown_rules, library_of
from gradwire._trace.recorder.sizes import check_fits
from gradwire._trace.recorder.trace import Trace, current_trace, escaped
from gradwire._trace.user_code.places import missing_attribute, untraceable
from gradwire._trace.user_code.rejections import watch_call
from gradwire_graph.graph import Node, Op
from gradwire_graph.ops.elementwise import Cast
from gradwire_graph.ops.sources import Constant
from gradwire_proto.dtypes import ALL, COMPUTE, Array, DType

# Python's integers up to this size are written into the graph, where the compiler can simplify with them.
_LARGEST_LITERAL = 2
_COMPUTE = frozenset(COMPUTE)


class Tracer(metaclass=HidesItsMethods):
    """An array that has a shape and a dtype, but no values yet."""

    # The classes of these three are built on this one, so they cannot be named here.
    _storage: Any = None  # the `Storage` that it shares with its views, once it has any or has been edited
    _view: Any = None  # the `View` that it is of another array, if any
    _undecided: Any = None  # the `Undecided` that will give it a node and a spec, if those depend on values
    _owned = False  # whether it is a new array even if its node is an input, as a copy of an argument is
    _row_major = False  # whether NumPy would certainly lay it out so
    _began_as_int = False  # whether it comes from a carry whose first value was a Python int

    def __init__(self, node: Node, weak: bool = False, array: bool = False) -> None:
        self._node, self._spec = node, node.spec
        self._array = array or node.shape != ()  # or else it stands for a scalar
        self._weak = weak  # it stands for a Python number, which leaves the dtype to the other operand

    def _set_shape(self, _: Any) -> None:
        raise untraceable("the shape of a traced array cannot be set", "write x = x.reshape(shape)")

    shape: Any = property(operator.attrgetter("_spec.shape"), _set_shape)
    dtype: Any = property(operator.attrgetter("_spec.dtype"))
    size: Any = property(operator.attrgetter("_spec.size"))
    nbytes = property(operator.attrgetter("_spec.nbytes"))
    itemsize = property(operator.attrgetter("_spec.dtype.itemsize"))
    ndim: Any = property(lambda self: len(self._spec.shape))

    def _real_class(self) -> Any:
        if self._array:
            return np.ndarray
        return type(self.dtype.type(0).item()) if self._weak else self.dtype.type

    __class__ = disguised_as(operator.methodcaller("_real_class"))

    def __getattr__(self, name: str) -> Any:
        if name in ("_node", "_spec") and self._undecided:
            self._undecided.settle(self)
            return getattr(self, name)
        if name == "_node" and self._storage:  # an edit has taken it away
            return self._storage.refresh(self)
        watch_call(sys._getframe(1))
        raise missing_attribute(self._real_class(), name, "docs/functions.md lists those that are")

    @ArrayMethod
    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])


def lift(operand: Any, dtype: DType | None = None) -> Any:
    """Anything that NumPy takes as an array, as a tracer of the current trace."""
    if (trace := current_trace()) is None:
        raise escaped()
    if type(operand) is Tracer:
        # A tracer that stands for a Python number, or for an array of no dimensions, loses that here.
        node = trace.visible(operand._node)
        x = operand if node.shape and node is operand._node else Tracer(node)
    elif is_number(operand):
        trace.locate()
        # It is converted here, which saves a step.
        return Tracer(number(trace, operand, _as_numbers(operand).dtype if dtype is None else dtype))
    else:
        x = Tracer(_node_of(trace, operand))
    if dtype is None or dtype == x._node.dtype:
        return x
    return lift(np.not_equal(x, 0)) if dtype.kind == "b" else step(Cast(dtype.newbyteorder("=")), x)


def number(trace: Trace, value: Any, dtype: DType) -> Node:
    """A float is never a literal, or a learning rate that passed through 1.0 would compile a new program."""
    if type(value) in (int, bool) and abs(value) <= _LARGEST_LITERAL and dtype in ALL:
        return trace.record(_constant(value, dtype), ())[0]
    return trace.number(value, dtype)


def literal(value: Any, dtype: DType) -> Any:
    """A number that is part of the graph."""
    return step(Constant(dtype, np.asarray(value, dtype).tobytes()))


@functools.cache
def _constant(value: int, dtype: DType) -> Constant:
    return Constant(dtype, np.asarray(value, dtype).tobytes())


def _node_of(trace: Trace, operand: Any) -> Node:
    if hasattr(operand, "_traced_in"):  # a held array
        return operand._traced_in(trace)  # type: ignore[no-any-return]
    if library_of(operand) == "xarray":
        return lift(operand.data)._node  # type: ignore[no-any-return]
    if isinstance(operand, list | tuple) and has_tracer(operand):
        return np.stack([*map(lift, operand)])._node  # type: ignore[attr-defined, no-any-return]
    if has_unknown_rules(operand):
        raise untraceable(f"a {type(operand).__name__} has rules of its own", "use a plain array")
    if _needs_its_own_gradient(operand):
        raise untraceable("a framework's tensor would get no gradient from here", "pass it as an argument of its own")
    if (array := _as_numbers(operand)).shape:
        if 0 in array.strides:
            check_fits("the copy of a plain array that is broadcast", array.size, array.itemsize)
        return trace.array(array)
    trace.locate()
    return trace.number(array, array.dtype)


def _as_numbers(operand: Any) -> Array:
    if (array := np.asarray(operand)).dtype.kind in "OSU":
        raise untraceable(
            f"a value of type {type(operand).__name__} is not an array of numbers", "use a dense NumPy array"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _needs_its_own_gradient(operand: Any) -> bool:
    """In PyTorch, Paddle or JAX."""
    by_flag = getattr(operand, "requires_grad", False) or not getattr(operand, "stop_gradient", True)
    return by_flag or type(operand).__name__.endswith("Tracer")


def is_number(operand: Any) -> bool:
    return type(operand) in (bool, int, float, complex)


def is_ordinary(operand: Any) -> bool:
    """Whether it is a Python number that leaves a floating dtype as it is, in every release of NumPy."""
    return type(operand) in (float, int) and -1e18 < operand < 1e18


def located_trace() -> Trace:
    """The current trace, ready for nodes from the user's current line."""
    if (trace := current_trace()) is None:
        raise escaped()
    trace.locate(skip=2)
    return trace


def step(op: Op, *arguments: Any) -> Any:
    """Records an op."""
    trace = located_trace()
    return Tracer(trace.record(op, tuple([trace.visible(each._node) for each in arguments]))[0])


def steps(op: Op, *arguments: Tracer) -> list[Any]:
    """As `step`, for an op with several results."""
    trace = located_trace()
    return [Tracer(node) for node in trace.record(op, tuple([trace.visible(each._node) for each in arguments]))]


def sample(operand: Any) -> Any:
    """Something small that NumPy promotes as it would the operand."""
    if is_number(operand):
        return operand
    if isinstance(operand, Tracer) and operand._weak:
        return operand.dtype.type(1).item()
    return np.ones(1, operand.dtype if isinstance(operand, Tracer | np.ndarray | np.generic) else lift(operand).dtype)


def common_dtype(*operands: Any) -> DType:
    dtype = shared_dtype(operands)
    return np.result_type(*map(sample, operands)) if dtype is None else dtype


def shared_dtype(operands: Sequence[Any]) -> DType | None:
    """The floating or complex dtype of tracers that need no promotion, with each other or with Python's numbers."""
    dtype = None
    for operand in operands:
        if type(operand) is Tracer and not operand._weak and (dtype is None or dtype == operand._node.dtype):
            dtype = operand._node.dtype
        elif not is_ordinary(operand):
            return None
    return dtype if dtype is not None and dtype in _COMPUTE else None


def has_tracer(operand: Any) -> bool:
    if isinstance(operand, Tracer):
        return True
    if isinstance(operand, list | tuple):
        return any(map(has_tracer, operand))
    if isinstance(operand, dict):
        return any(map(has_tracer, operand.values()))
    return has_tracer(operand.data) if library_of(operand) == "xarray" else hasattr(operand, "_traced_in")
