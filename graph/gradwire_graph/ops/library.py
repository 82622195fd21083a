"""Ops that NumPy or SciPy computes on a CPU, and CuPy on a GPU, from one definition."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gradwire_graph.graph import Stackwise
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import NotDifferentiableError


class Libraries(NamedTuple):
    """NumPy and SciPy, or CuPy's likenesses of them."""

    np: Any
    scipy: Callable[[str], Any]  # gives a module of SciPy by its name, so that none is imported until it is needed


HOST = Libraries(np, lambda name: importlib.import_module(f"scipy.{name}"))


class LibraryOp(Stackwise):
    """It works on each item of a batch by itself. An item of the first input has `item_rank` axes."""

    item_rank: ClassVar[int] = 2
    # Whether CuPy lacks it, so that a GPU hands it to the host.
    on_host: ClassVar[bool] = False
    # It allocates at most so many times the bytes of its inputs and results.
    temporaries: ClassVar[int] = 3

    # The results, from the libraries and the inputs, which it must not change. No value makes it raise.
    compute: ClassVar[Callable[..., Any]]

    def evaluate(self, *arrays: Array) -> Any:
        return self.compute(HOST, *arrays)

    def results_of(self, libraries: Libraries, *arrays: Any) -> tuple[Any, ...]:
        try:
            results = self.compute(libraries, *arrays)
        except np.linalg.LinAlgError as error:
            raise NotDifferentiableError(f"{self.name}: {error}") from None
        return results if isinstance(results, tuple) else (results,)


def of_finite(libraries: Libraries, function: Callable[[Any], Any], a: Any) -> tuple[Any, ...]:
    """The results of a function of matrices, which are all NaN for a matrix that holds NaN or inf."""
    xp = libraries.np
    finite = xp.isfinite(a).all(axis=(-2, -1))
    if bool(finite.all()):
        return tuple(function(a))
    results = function(xp.where(finite[..., None, None], a, xp.eye(*a.shape[-2:], dtype=a.dtype)))
    return tuple([xp.where(finite.reshape(finite.shape + (1,) * (x.ndim - finite.ndim)), x, np.nan) for x in results])
