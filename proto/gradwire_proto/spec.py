"""An array's shape and dtype, without its values."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np
import numpy.typing as npt

from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """Stands in for an array whose values a gradient does not read: `Spec((8, 3), "float16")`."""

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: Iterable[SupportsIndex] | int, dtype: npt.DTypeLike) -> None:
        try:
            dims = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
        except TypeError:
            raise InvalidArgumentError(f"Spec: shape is {shape!r}; expected a tuple of integers") from None
        try:
            element = np.dtype(dtype)
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                f"Spec: dtype is {dtype!r}; expected a NumPy dtype or its name, such as 'float32'"
            ) from None
        object.__setattr__(self, "shape", dims)
        object.__setattr__(self, "dtype", element if element.isnative else element.newbyteorder())

    @functools.cached_property
    def size(self) -> int:
        # Python integers, since NumPy's product wraps around.
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __hash__(self) -> int:
        # Tracing hashes a spec for every operand, and the shape alone tells most apart.
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"
