"""Random losses, made of the rows of `functions.py`."""

import numpy as np

from gradwire._trace.trees import flatten
from tests.support.functions import ROWS, SHAPE
from tests.support.samples import normal

_USABLE = [row for row in ROWS if not row.needs_values]


class RandomProgram:
    """A loss of a few rows, each of earlier values. Some of its arguments may be complex."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.rows = [_USABLE[index] for index in rng.integers(len(_USABLE), size=rng.integers(2, 8))]
        self.arguments = [normal(rng, SHAPE, np.dtype(kind)) for kind in rng.choice(["d", "d", "D"], 2)]
        # The first operand is the latest value, so that every row counts.
        self._others = [rng.integers(0, 1 + index) for index in range(len(self.rows))]
        self._seed = seed

    def loss(self, *arguments):
        """On plain arrays or on traced ones."""
        rng, values = np.random.default_rng([self._seed, 1]), list(arguments[::-1])
        for row, other in zip(self.rows, self._others, strict=True):
            pair = [values[-1], values[other]]
            pair = [each + 0 * sum(pair) if row.complex else each.real for each in pair]
            results = np.concatenate([np.ravel(each) for each in flatten([pair[0], row.code(*pair)])[0]])
            results = np.where(np.isfinite(results), results, 0)
            # Back to the common shape, with a weight for each element, and into a range where all is smooth.
            weights = rng.standard_normal((*SHAPE, len(results))) / len(results) ** 0.5
            mixed = weights @ (results / (1 + abs(results) / 4)) + rng.standard_normal(SHAPE)
            values.append(2 * mixed / (1 + abs(mixed)))
        return (abs(values[-1] + 1) ** 2).sum()
