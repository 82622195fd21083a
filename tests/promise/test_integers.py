"""Integers wrap around, shift and divide by zero as NumPy's do, and floats become integers as they do there."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gradwire_proto.dtypes import EXACT

INTEGERS = EXACT[1:]
BINARY = np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.fmod, np.left_shift, np.right_shift


def assert_as_in_numpy(target, function, *args):
    with np.errstate(all="ignore"):
        expected = function(*args)
    for name, found in target.client.function(function)(*args).items():
        assert_array_equal(found, expected[name], name, strict=True)


@pytest.mark.slow
def test_arithmetic_at_the_ends_of_each_dtype(target):
    def edges(dtype):
        info = np.iinfo(dtype)
        values = 0, 1, 7, -1, -7, info.bits - 1, info.bits, info.max, info.min
        return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)

    def results(*arrays):
        found = {f"{ufunc.__name__} of {x.dtype}": ufunc(x[:, None], x) for x in arrays for ufunc in BINARY}
        return found | {f"negative, size and cube of {x.dtype}": np.stack([-x, abs(x), x**3]) for x in arrays}

    assert_as_in_numpy(target, results, *map(edges, INTEGERS))


def test_floats_are_truncated_up_to_the_ends_of_each_dtype(target):
    def in_range(source, dtype):
        info = np.iinfo(dtype)
        ends = np.array([0, -0.99, 1.5, -1.5, info.min - 0.5, info.max + 0.5, info.max * 0.75], source)
        return np.array([x for x in (*ends, *np.nextafter(ends, 0)) if info.min <= int(x) <= info.max], source)

    arrays = {f"{source} {dtype}": in_range(source, dtype) for source in ("float32", "float64") for dtype in INTEGERS}
    assert_as_in_numpy(target, lambda arrays: {name: x.astype(name.split()[1]) for name, x in arrays.items()}, arrays)


def test_a_float_wraps_around_a_narrow_dtype(target):
    """As in NumPy on x86-64. Its choice is arbitrary elsewhere, and for floats beyond int32."""
    x, narrow = np.array([-1.5, -200, 300, 70_000, -2e9]), ["int8", "uint8", "int16", "uint16", "uint32"]
    found = target.client.function(lambda x: [x.astype(dtype) for dtype in narrow])(x)
    for got, dtype in zip(found, narrow, strict=True):
        assert_array_equal(got, x.astype(np.int64).astype(dtype), strict=True)
