"""A polynomial that stands for a smooth function over a range."""

from typing import NamedTuple

from gradwire_proto.dtypes import FLOAT32
from gradwire_server.compiler.scalars import Scalar


class Fit(NamedTuple):
    """Outside its range it gives a useless value, so a formula must choose another there."""

    low: float
    high: float
    # Unless this is 0, the polynomial is in 1 / (x + offset) and not in x. That lets the range be endless.
    offset: float
    centre: float  # the terms multiply powers of the distance from this, which keeps them from cancelling
    single: tuple[float, ...]  # the terms for float32, in rising order
    double: tuple[float, ...]

    def __call__(self, x: Scalar) -> Scalar:
        variable = self.reciprocal(x) if self.offset else x
        distance = variable - self.centre if self.centre else variable
        return distance.polynomial(self.single if x.dtype == FLOAT32 else self.double)

    def reciprocal(self, x: Scalar) -> Scalar:
        return 1 / (x + self.offset)
