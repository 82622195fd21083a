"""Arithmetic on a Python int that a transform has made an int64. Python's own never overflows, so it is checked."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, lift, step
from gradwire_graph.ops.overflow import NoOverflow
from gradwire_proto.dtypes import FLOAT64

# Adding no more than this overflows only after billions of turns, so a loop's count of its steps needs no check.
_SMALL = 1 << 16
_IN_FLOATS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: np.add,
    np.subtract: np.subtract,
    np.multiply: np.multiply,
    np.power: np.power,
    np.left_shift: lambda x, bits: x * np.exp2(bits),
}


def checked_int(ufunc: np.ufunc, operands: Sequence[Any], result: Tracer, *, of_numbers: bool) -> Tracer:
    """The result of an operator on integers. It is `of_numbers` if every operand stands for a number of Python's."""
    began_as_int = any(type(each) is Tracer and each._began_as_int for each in operands)
    if result._array or not (of_numbers or (began_as_int and np.geterr()["over"] != "ignore")):
        return result
    is_count = ufunc in (np.add, np.subtract) and any(type(each) is int and abs(each) <= _SMALL for each in operands)
    if ufunc in _IN_FLOATS and not is_count:
        result = step(NoOverflow(), result, _IN_FLOATS[ufunc](*[lift(each, FLOAT64) for each in operands]))
    result._began_as_int = True
    return result
