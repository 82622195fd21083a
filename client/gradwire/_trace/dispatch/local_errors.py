"""Errors that Python or SciPy raises where a graph gives NaN or inf. Each is offered to the handlers around it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, lift, located_trace
from gradwire_graph.graph import apply

# The others of `scipy.linalg` refuse NaN and inf, unless they are given `check_finite=False`.
_TAKE_ANY_NUMBERS = "block_diag", "expm", "logm", "sqrtm", "toeplitz"
_MAY_RAISE = np.divide, np.floor_divide, np.remainder, np.power


def check_finite(module: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Before a function of SciPy's."""
    if module != "linalg" or name in _TAKE_ANY_NUMBERS or not kwargs.get("check_finite", True):
        return
    if not (checks := located_trace().checks).may_offer():
        return
    for argument in *args, *kwargs.values():
        for x in argument if type(argument) is tuple else [argument]:  # as for a factor and its flag
            if type(x) in (Tracer, np.ndarray) and x.size:
                checks.offer(ValueError("array must not contain infs or NaNs"), ~apply("isfinite", lift(x)._node))


def check_python_arithmetic(ufunc: np.ufunc, operands: Sequence[Any], result: Tracer) -> None:
    """After an operator on what stands for Python's own numbers."""
    if ufunc not in _MAY_RAISE or not (checks := located_trace().checks).may_offer():
        return
    a, b = (lift(each)._node for each in operands)
    if ufunc is not np.power:
        checks.offer(ZeroDivisionError("division by zero"), b.equals(0))
        return
    checks.offer(ZeroDivisionError("zero cannot be raised to a negative power"), a.equals(0) & (b.real < 0))
    from_finite, out = apply("isfinite", a) & apply("isfinite", b), lift(result)._node
    overflowed = from_finite & ~apply("isfinite", out) & ~apply("isnan", out)
    checks.offer(OverflowError("the power is out of range"), overflowed)
