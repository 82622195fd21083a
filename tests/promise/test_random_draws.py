"""`gradwire.random` gives JAX's draws, on NumPy and on both back ends."""

import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwire import random
from gradwire_proto.dtypes import epsilon

BFLOAT16 = ml_dtypes.bfloat16
LOGITS = np.random.default_rng(0).normal(size=(4, 6, 3))
TABLE = np.arange(60.0).reshape(5, 12)


def case(function, *args, ulps=0, **options):
    return function, args, options, ulps


# Each takes JAX a compile, so only these run every time.
COMMON = [
    case("split", 3),
    case("fold_in", 7),
    case("bits", (3, 70)),
    case("uniform", (3, 70), np.float32),
    case("normal", (3, 70), ulps=256),
    case("bernoulli", 0.3, (70,)),
]
OTHERS = [
    case("split", (2, 3)),
    case("fold_in", 2**32 - 1),
    *[case("bits", (2, 3, 5), dtype) for dtype in (np.uint8, np.uint16, np.uint32)],
    case("bits", (0, 3)),
    case("uniform"),
    *[case("uniform", (70,), dtype) for dtype in (np.float16, BFLOAT16, np.float64)],
    case("uniform", (5, 12), minval=TABLE[0], maxval=20, ulps=1),
    *[case("normal", (70,), dtype, ulps=ulps) for dtype, ulps in {np.float16: 2, BFLOAT16: 2, np.float32: 64}.items()],
    case("normal", (70,), np.complex64, ulps=64),
    case("exponential", (70,), ulps=256),
    case("exponential", (70,), np.float32, ulps=4),
    case("bernoulli", (TABLE / 60).astype(np.float32)),
    case("bernoulli", 0.6, (70,), "high"),
    case("randint", (70,), -5, 1000),
    case("randint", (5, 12), TABLE[0].astype(int), 8, np.int32),
    case("randint", (70,), -(2**63), 2**63 - 1),
    case("randint", (70,), 0, 2**32, np.uint32),
    case("randint", (70,), -200, 200, np.int8),
    case("randint", (70,), 3, 256, np.uint8),
    case("categorical", LOGITS),
    case("categorical", LOGITS[:1].astype(np.float32), 1, (7, 5, 3)),
    case("categorical", LOGITS, 1, (2, 2, 4, 3), replace=False),
    case("categorical", LOGITS, mode="high"),
    case("permutation", 1),
    case("permutation", 3000),
    case("permutation", TABLE, 1),
    case("permutation", TABLE, independent=True),
]
GROUPS = {"common": COMMON, "others": OTHERS}
each_group = pytest.mark.parametrize("group", ["common", pytest.param("others", marks=pytest.mark.slow)])


def draws(module, group, key):
    return [getattr(module, name)(key, *args, **options) for name, args, options, _ in GROUPS[group]]


@functools.cache
def of_jax(group):
    """Unoptimised, it compiles sooner, and never fuses a product into a sum."""
    with jax.enable_x64(True):
        run = jax.jit(
            functools.partial(draws, jax.random, group), compiler_options={"xla_backend_optimization_level": 0}
        )
        return [*map(np.asarray, run(jax.random.PRNGKey(2**40 + 5)))]


def assert_are_jaxs(found, group):
    for (*call, ulps), got, right in zip(GROUPS[group], found, of_jax(group), strict=True):
        dtype = np.int64 if call[0] == "categorical" else right.dtype  # without replacement, JAX gives int32
        assert (got.shape, got.dtype) == (right.shape, dtype), call
        if ulps:
            assert_allclose(got.astype(complex), right.astype(complex), ulps * epsilon(right.dtype), err_msg=str(call))
        else:
            assert_array_equal(got, right, str(call))


@each_group
def test_numpy_gives_jaxs_draws(group):
    with np.errstate(all="raise", under="ignore"):
        assert_are_jaxs(draws(random, group, random.key(2**40 + 5)), group)


@each_group
def test_a_server_gives_jaxs_draws(target, group):
    assert_are_jaxs(target.client.function(lambda seed: draws(random, group, random.key(seed)))(2**40 + 5), group)


def test_a_seed_of_any_integer_type_gives_jaxs_key(client):
    seeds = [0, -1, 2**63 - 1, np.uint64(2**64 - 2), np.int32(-3), np.uint8(200)]
    with jax.enable_x64(True):
        right = [np.asarray(jax.random.PRNGKey(seed)) for seed in seeds]
    traced = client.function(lambda rows: [random.key(row[0]) for row in rows])([np.array([each]) for each in seeds])
    assert_array_equal([*map(random.key, seeds)], right, strict=True)
    assert_array_equal(traced, right, strict=True)
