"""For `retrace=False`: which calls can share a trace, and the traces that a loss keeps."""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire._trace.trace import Traced
from gradwire_graph.loss import OP
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import InvalidArgumentError

MAX_CACHE_BYTES = 64 << 20
# What the Python objects of a trace take, beyond its graph and its arrays.
_TRACE_BYTES, _INPUT_BYTES, _STEP_BYTES = 4096, 1024, 8

Signature = tuple[Any, ...]

_clock = itertools.count()


def is_float(argument: Any) -> bool:
    """Whether it is one floating-point or complex number, of Python's or of NumPy's."""
    if type(argument) is np.ndarray or isinstance(argument, np.generic):
        return not argument.shape and argument.dtype.newbyteorder("=") in INEXACT
    return type(argument) in (float, complex)


def signature_of(arguments: Mapping[Any, Any], inputs: Mapping[Any, Any]) -> Signature:
    """All that a function can see of its arguments: the shapes and dtypes of the `inputs`, and the others' values."""
    return tuple(
        [
            (key, type(value), inputs[key].shape, inputs[key].dtype) if key in inputs else (key, _frozen(key, value))
            for key, value in arguments.items()
        ]
    )


def _frozen(key: int | str, value: Any) -> Signature:
    """With its type, since 1, 1.0 and True are equal but do not trace alike."""
    kind = type(value)
    if isinstance(value, list | tuple):
        return kind, *[_frozen(key, each) for each in value]
    if isinstance(value, dict):
        return kind, *[_frozen(key, item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return kind, frozenset(_frozen(key, each) for each in value)
    if kind is slice:
        return kind, _frozen(key, (value.start, value.stop, value.step))
    if isinstance(value, float | complex | np.generic) or (kind is np.ndarray and not value.shape):
        number = np.asarray(value)
        return kind, number.dtype, number.tobytes()  # 0.0 equals -0.0, and NaN does not equal itself
    try:
        hash(value)
    except TypeError:
        pass
    else:
        # A framework's tensor hashes by identity, so a change to its values would go unseen.
        if not hasattr(value, "__array__") or isinstance(value, type):
            return kind, value
    raise InvalidArgumentError(
        f"{OP}: argument {key!r} is or holds a {kind.__name__}, which retrace=False cannot compare from call to call; "
        "pass each array as a NumPy argument of its own, or use retrace=True"
    )


@dataclass(slots=True)
class _Entry:
    traced: Traced
    nbytes: int
    last_use: int


class TraceCache:
    """It drops the least recently used to stay within its bytes, but always keeps the newest.

    Threads may share it. It has no lock, which a fork or a Ctrl-C could leave held: a race costs at most a trace.
    """

    def __init__(self) -> None:
        self._entries: dict[Signature, _Entry] = {}

    @property
    def nbytes(self) -> int:
        return sum([entry.nbytes for entry in list(self._entries.values())])

    def get(self, signature: Signature) -> Traced | None:
        if (entry := self._entries.get(signature)) is None:
            return None
        entry.last_use = next(_clock)
        return entry.traced

    def put(self, signature: Signature, traced: Traced) -> Traced:
        self._entries[signature] = _Entry(traced, _size_of_trace(traced) + _size_of_signature(signature), next(_clock))
        if (excess := self.nbytes - MAX_CACHE_BYTES) > 0:
            for old, entry in sorted(self._entries.copy().items(), key=lambda item: item[1].last_use)[:-1]:
                self._entries.pop(old, None)
                if (excess := excess - entry.nbytes) <= 0:
                    break
        return traced

    def __reduce__(self) -> tuple[type["TraceCache"], tuple[()]]:
        return TraceCache, ()


def _size_of_trace(traced: Traced) -> int:
    arrays = sum(source.nbytes for source in traced.sources if isinstance(source, np.ndarray))
    objects = _TRACE_BYTES + _INPUT_BYTES * len(traced.sources) + _STEP_BYTES * len(traced.places)
    return len(traced.plan.graph) + arrays + objects


def _size_of_signature(part: object) -> int:
    return sys.getsizeof(part) + (sum(map(_size_of_signature, part)) if isinstance(part, tuple | frozenset) else 0)
