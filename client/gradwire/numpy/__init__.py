"""NumPy, except that in a trace the functions which NumPy never hands to a tracer give traced arrays too.

    import gradwire.numpy as np

With it, `np.array([a, b])` may hold traced values, and `np.zeros(n)` may be filled with them.
"""

import sys
from typing import Any

import numpy as _numpy

from gradwire.numpy import (
    _arithmetic,
    _creation,
    _decompositions,
    _editing,
    _fourier,
    _indexing,
    _joins,
    _linalg,
    _methods,
    _numerics,
    _operators,
    _products,
    _reductions,
    _searching,
    _shapes,
    _statistics,
)
from gradwire.numpy._namespace import Joiner, mirror_of, traced_functions

# Importing these has filled the table of functions, and given tracers their methods.
_FAMILIES = _arithmetic, _creation, _decompositions, _editing, _fourier, _indexing, _joins, _linalg, _methods
_FAMILIES += _numerics, _operators, _products, _reductions, _searching, _shapes, _statistics  # type: ignore[assignment]

linalg = sys.modules[f"{__name__}.linalg"] = mirror_of(_numpy.linalg, "linalg.")
fft = sys.modules[f"{__name__}.fft"] = mirror_of(_numpy.fft, "fft.")
random = sys.modules[f"{__name__}.random"] = _numpy.random
r_, c_ = Joiner(_numpy.r_, _numpy.concatenate), Joiner(_numpy.c_, _numpy.column_stack)
globals().update(traced_functions(""))
__all__ = list(_numpy.__all__)


def __getattr__(name: str) -> Any:
    return getattr(_numpy, name)


def __dir__() -> list[str]:
    return dir(_numpy)
