"""The few things that differ between tracers and NumPy's arrays. With them, one formula serves in a trace and outside.

Formulas give each constant a dtype, since NumPy 1 would make a float of a uint64 scalar that meets a Python integer.
"""

from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import lift, literal, step
from gradwire._trace.recorder.trace import check_array, current_trace
from gradwire.numpy._shapes import iota
from gradwire_graph.checks import Shape
from gradwire_graph.graph import Op
from gradwire_proto.dtypes import INT64, DType
from gradwire_proto.spec import Spec


def array(x: Any, dtype: DType | None = None) -> Any:
    """In a trace it is always traced, so that all the work that follows from it is the server's."""
    if current_trace():
        return lift(x, dtype)
    return np.asarray(x) if dtype is None else np.asarray(x).astype(dtype, copy=False)


def constant(value: Any, dtype: DType) -> Any:
    return literal(value, dtype) if current_trace() else np.asarray(value, dtype)


def applied(op: Op, *inputs: Any) -> Any:
    return step(op, *inputs) if current_trace() else op.evaluate(*map(np.asarray, inputs))


def positions(shape: Shape, dtype: DType) -> Any:
    """The place of each element in row-major order, as a sum over the axes. A reshaped range would be stored."""
    if current_trace():
        check_array("the result", Spec(shape, dtype))
    if 0 in shape:
        return np.broadcast_to(constant(0, dtype), shape) if current_trace() else np.zeros(shape, dtype)
    total, stride = constant(0, dtype), 1
    for trailing, length in enumerate(reversed(shape)):
        index = array(iota(length) if current_trace() else np.arange(length, dtype=INT64), dtype)
        total = total + index.reshape((length,) + (1,) * trailing) * constant(stride, dtype) if trailing else index
        stride *= length
    return total


def result(x: Any) -> Any:
    """As from NumPy's generators, a single draw is a scalar."""
    return x if x.ndim else x[()]
