"""The state of one object, in a form that can be kept and compared with a later one.

Types are tested with `type`, since a tracer or a proxy may claim another class.
"""

import gc
import itertools
import operator
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Collection
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from gradwire._internals import numpy as numpy_internals
from gradwire._internals import torch as torch_internals
from gradwire._trace.arrays.tracer import Tracer

# Stands for a variable or an attribute that does not exist.
MISSING = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = list, tuple, dict, set, frozenset, deque

_SAMPLED_ELEMENTS, _SAMPLED_ITEMS = 512, 32
# Two objects are compared by their contents only if they are this small, and only to this depth.
_MAX_COMPARED_BYTES, _MAX_COMPARED_ITEMS, _MAX_DEPTH = 1 << 16, 256, 3


def of_array(array: Any, whole: bool) -> tuple[Any, ...]:
    """A checksum of all its elements, or of some that are spread through it."""
    array = np.asarray(array)
    part = array if whole else array.flat[:: array.size // _SAMPLED_ELEMENTS | 1]
    is_one_buffer = part.flags.c_contiguous and part.dtype.kind in "biufc"
    return array.shape, array.dtype, zlib.crc32(part.data if is_one_buffer else part.tobytes())


def of_container(container: Collection[Any], whole: bool) -> tuple[Any, ...]:
    """Its length, and then all its items or some. Each value of a dict follows its key."""
    items: Any = container.items() if isinstance(container, dict) else container
    if not whole and isinstance(container, list | tuple):
        items = [*container[:: len(container) // _SAMPLED_ITEMS | 1], *container[-1:]]
    elif not whole:
        items = itertools.islice(items, _SAMPLED_ITEMS)
    return len(container), *(itertools.chain.from_iterable(items) if isinstance(container, dict) else items)


def is_random_generator(kind: type) -> bool:
    of_numpy = np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence
    return issubclass(kind, (*of_numpy, random.Random, *_of_torch("Generator")))


def is_tensor(kind: type) -> bool:
    return issubclass(kind, _of_torch("Tensor"))


def _of_torch(name: str) -> tuple[type, ...]:
    """The class, if the program has imported PyTorch."""
    return (kind,) if (kind := getattr(sys.modules.get("torch"), name, None)) else ()


def of_random_generator(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):  # it has no state, and never repeats itself
        return object()
    if isinstance(generator, random.Random):
        return hash(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, _of_torch("Generator")):
        with torch_internals.outside_transforms():  # inside `torch.func`, a new tensor would have no memory
            return generator.get_state().numpy().tobytes()  # type: ignore[attr-defined]
    source = getattr(generator, "bit_generator", generator)
    return pickle.dumps(source.state), getattr(getattr(source, "seed_seq", None), "n_children_spawned", 0)


def of_global_bits() -> object:
    """Of `np.random`, a hundred times as fast as by its `get_state`. It misses the use of a spare normal draw."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return of_random_generator(bits)
    return numpy_internals.state_of(bits)


def of_iterator(iterator: Any) -> tuple[Any, ...]:
    """Its position as far as that shows, and then the objects that it holds, such as a generator's variables."""
    position: object
    if type(iterator) is GeneratorType:
        position = iterator.gi_frame and iterator.gi_frame.f_lasti
    elif type(iterator) is itertools.count:
        position = repr(iterator)
    else:
        position = operator.length_hint(iterator) if type(iterator).__module__ in ("builtins", "collections") else None
    return position, *[each for each in gc.get_referents(iterator) if type(each) is not FrameType]


def same(a: Any, b: Any, depth: int = 0) -> bool:
    """Whether a function would see no difference between two readings or values. In doubt, it would."""
    if a is b:
        return True
    if (kind := type(a)) is not type(b):
        return False
    if kind is tuple and len(a) == len(b) and depth <= _MAX_DEPTH:
        return all(map(operator.is_, a, b)) or all(map(same, a, b, itertools.repeat(depth + 1)))
    if kind in (float, complex) or issubclass(kind, np.generic):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()  # 0.0 equals -0.0, and NaN does not equal itself
    if kind in SCALARS or issubclass(kind, np.dtype):
        return bool(a == b)
    if kind is Tracer:
        return vars(a).get("_node", a) is vars(b).get("_node", b)
    if kind is np.ndarray and a.nbytes <= _MAX_COMPARED_BYTES:
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if kind in (list, dict) and len(a) == len(b) <= _MAX_COMPARED_ITEMS:
        return same(of_container(a, whole=True), of_container(b, whole=True), depth + 1)
    return False
