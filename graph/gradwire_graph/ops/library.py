"""Ops that NumPy or SciPy computes on a CPU. A GPU has a routine of its own for most of them."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from gradwire_graph.graph import Stackwise
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import NotDifferentiableError


class LibraryOp(Stackwise):
    """It works on each item of a batch by itself. An item of the first input has `item_rank` axes.

    Its `evaluate` must not change the inputs.
    """

    item_rank: ClassVar[int] = 2
    # Whether a GPU has no routine for it, and so hands it to the host.
    on_host: ClassVar[bool] = False
    # Whether `evaluate` keeps Python's other threads waiting, so that a server must run it in another process.
    holds_gil: ClassVar[bool] = False
    # `evaluate` allocates at most so many times the bytes of its inputs and results.
    temporaries: ClassVar[int] = 3

    def results_of(self, *arrays: Array) -> tuple[Array, ...]:
        try:
            results = self.evaluate(*arrays)
        except np.linalg.LinAlgError as error:
            raise NotDifferentiableError(f"{self.name}: {error}") from None
        return results if isinstance(results, tuple) else (results,)


def scipy_module(name: str) -> Any:
    """It is imported only when it is needed, since a client may not have SciPy."""
    return importlib.import_module(f"scipy.{name}")


def of_finite(function: Callable[[Array], Any], a: Array) -> tuple[Array, ...]:
    """The results of a function of matrices, which are all NaN for a matrix that holds NaN or inf."""
    finite = np.asarray(np.isfinite(a).all(axis=(-2, -1)))
    if finite.all():
        return tuple(function(a))
    results = function(np.where(finite[..., None, None], a, np.eye(*a.shape[-2:], dtype=a.dtype)))
    return tuple([np.where(finite.reshape(finite.shape + (1,) * (x.ndim - finite.ndim)), x, np.nan) for x in results])
