"""Calls of NumPy's functions under an errstate that raises. Each is checked as a whole, whatever steps it takes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift, located_trace
from gradwire._trace.user_code.errstate import is_users_call

# Beside the ufuncs, these do their arithmetic under the caller's errstate. Most of `np.linalg` sets its own.
_ARITHMETIC = (
    "sum prod mean average var std cumsum cumprod nansum nanprod trace diff ptp "
    "dot vdot inner outer tensordot kron cross polyval norm vector_norm matrix_power"
)
_NAMES = frozenset(_ARITHMETIC.split())


@functools.cache
def trapped(function: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    """The function's handler, followed by checks of its result."""
    name, is_ufunc = function.__name__, isinstance(function, np.ufunc)
    if not (getattr(np, name, None) is function if is_ufunc else name in _NAMES):
        return handler

    @functools.wraps(handler)
    def with_checks(*args: Any, **options: Any) -> Any:
        result = handler(*args, **options)
        if type(result) is Tracer and is_users_call():
            operands = args if is_ufunc else [x for x in (*args, *options.values()) if _is_array(x)]
            inputs = [lift(x)._node for x in operands]
            elementwise = is_ufunc and not function.signature
            located_trace().checks.trap(name, inputs, lift(result)._node, elementwise=elementwise)
        return result

    return with_checks


def _is_array(argument: Any) -> bool:
    return has_tracer(argument) or isinstance(argument, np.ndarray | list | float)
