"""Python's operators on tracers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.python_ints import checked_int
from gradwire._trace.arrays.tracer import Tracer, is_number, is_ordinary, lift, number, sample
from gradwire._trace.dispatch.local_errors import check_python_arithmetic
from gradwire._trace.dispatch.table import stored_in
from gradwire._trace.recorder.trace import current_trace
from gradwire.numpy import _labelled
from gradwire.numpy._arithmetic import ARITHMETIC
from gradwire.numpy._sparse import Sparse, is_sparse
from gradwire_graph.ops import OPS
from gradwire_proto.dtypes import COMPUTE, INT64

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "matmul": np.matmul,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_FOUR_OPERATIONS = np.add, np.subtract, np.multiply, np.divide
_UNARY = {ufunc: OPS[name]() for name in ARITHMETIC.split() if (ufunc := getattr(np, name)).nin == 1}
_COMPUTE = frozenset(COMPUTE)


def _operator(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if ufunc in (np.matmul, np.multiply) and (is_sparse(other := operands[1]) or isinstance(other, Sparse)):
            return Sparse.of(other).product(operands[0], on_left=reflected, by_star=ufunc is np.multiply)
        of_numbers = operands[0]._weak and all(is_number(sample(each)) for each in operands)
        operands = operands[::-1] if reflected else operands
        if of_numbers and ufunc is np.power and not (is_number(operands[1]) and operands[1].real >= 0):
            operands = operands[0] * 1.0, operands[1]  # in Python, 2 ** -1 is a float
        if ufunc is np.power and _squares_bools(*operands):
            return lift(np.square(operands[0]), (np.ones(1, bool) ** 2).dtype)
        result = _labelled.call(ufunc, operands, {})
        if type(result) is Tracer and result.dtype == INT64:
            result = checked_int(ufunc, operands, result, of_numbers=of_numbers)
        if of_numbers and result.dtype.kind in "ifc":
            check_python_arithmetic(ufunc, operands, result)
            return Tracer(result._node, weak=True)
        return result

    return _with_shortcut(method, ufunc, reflected) if ufunc in _FOUR_OPERATIONS else method


def _squares_bools(x: Any, y: Any) -> bool:
    """NumPy's operator may then give another dtype than its function."""
    return type(y) is int and y == 2 and x._array and x.dtype == bool


def _with_shortcut(general: Callable[..., Any], ufunc: np.ufunc, reflected: bool) -> Callable[..., Any]:
    """Most of a long loss is arithmetic in which no dtype changes, and that can skip dispatch and promotion."""
    op = OPS[ufunc.__name__]()

    def method(self: Tracer, other: Any) -> Any:
        trace, a = current_trace(), self._node
        if trace is None or a.graph is not trace.graph or self._weak or a.dtype not in _COMPUTE:
            return general(self, other)
        if type(other) is Tracer and other._node.dtype == a.dtype and other._node.graph is a.graph:
            trace.locate(skip=1)
            b = other._node
        elif is_ordinary(other):
            trace.locate(skip=1)
            b = number(trace, other, a.dtype)
        else:
            return general(self, other)
        return Tracer(trace.record(op, (b, a) if reflected else (a, b))[0])

    return method


def by_shortcut(ufunc: np.ufunc, x: Any) -> Tracer | None:
    """Records `np.exp(x)` or the like, if it keeps the dtype. None means that it needs dispatch and promotion."""
    op, trace = _UNARY.get(ufunc), current_trace()
    if op is None or trace is None or x._node.graph is not trace.graph or x._weak or x._node.dtype not in _COMPUTE:
        return None
    trace.locate(skip=2)
    return Tracer(trace.record(op, (x._node,))[0])


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Tracer, other: Any) -> Any:
        result = getattr(self, f"__{name}__")(other)
        return stored_in(self, result) if self._array else result  # a scalar is never changed

    return method


for _name, _ufunc in (_BINARY | _OTHERS).items():
    setattr(Tracer, f"__{_name}__", _operator(_ufunc))
    if _name in _BINARY:
        setattr(Tracer, f"__r{_name}__", _operator(_ufunc, reflected=True))
        setattr(Tracer, f"__i{_name}__", _in_place(_name))
