"""An array that servers keep between calls."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np

from gradwire._held.blocks import blocks_of
from gradwire._held.shared_files import Handle, SharedFile
from gradwire._trace.arrays.disguise import disguised_as
from gradwire._trace.arrays.labels import has_unknown_rules, library_of
from gradwire._trace.arrays.tracer import lift
from gradwire._trace.dispatch.table import dispatch
from gradwire._trace.recorder.trace import Trace, current_trace
from gradwire_graph.graph import Node
from gradwire_graph.wire.calls import content_key
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# A smaller array is quicker to copy than to share.
_SHARED_BYTES = 1 << 20


class Held(np.lib.mixins.NDArrayOperatorsMixin):
    """A snapshot of an array, from `Client.hold`. It is sent with its first call, and after that only by name.

    Pass it to any call, or use it in a loss. Anywhere else it acts as a read-only NumPy array.
    """

    def __init__(self, snapshot: Array, *, _key: bytes | None = None) -> None:
        snapshot.flags.writeable = False
        self._snapshot: Array | None = snapshot
        self.shape: tuple[int, ...] = snapshot.shape
        self.dtype: DType = snapshot.dtype
        self._nbytes = snapshot.nbytes
        self._key = _key or content_key(Spec(self.shape, self.dtype), blocks_of(snapshot))
        self._borrowed = _key is not None  # from a parent process, which may well send it with the next task too
        self._file: SharedFile | None = None
        # One for each client that has used it, to be told its key when it is closed.
        self._on_close: set[Callable[[bytes], None]] = set()

    def close(self) -> None:
        """Free the array here, and on the server once no call or other process needs it. Collection does the same."""
        self._snapshot = self._file = None
        while self._on_close:
            self._on_close.pop()(self._key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __class__ = disguised_as(lambda _: np.ndarray)

    def __str__(self) -> str:
        return repr(self) if self._snapshot is None else str(self._snapshot)

    def __format__(self, spec: str) -> str:
        return format(self._array(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if current_trace() and self._snapshot is not None:
            return repr(self._snapshot)
        closed = ", closed" if self._snapshot is None else ""
        return f"<gradwire.Held {self.dtype}{list(self.shape)}{closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self._array(),)

    def __len__(self) -> int:
        return len(self._array())

    def __iter__(self) -> Iterator[Any]:
        yield from self._as_operand()

    def __getitem__(self, index: Any) -> Any:
        return self._as_operand()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._as_operand(), name)

    def __bool__(self) -> bool:
        return bool(self._array())

    def __float__(self) -> float:
        return float(self._array())

    def __int__(self) -> int:
        return int(self._array())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array(), dtype) if copy else np.asarray(self._array(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_as_operand(args), **_as_operand(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _as_operand(args), _as_operand(kwargs)
        return dispatch(function, args, kwargs) if current_trace() else function(*args, **kwargs)

    def _array(self) -> Array:
        if self._snapshot is None:
            raise InvalidArgumentError(f"the held array of shape {self.shape} is closed")
        return self._snapshot

    def _as_operand(self) -> Any:
        """A tracer inside a trace, and otherwise the array."""
        return lift(self) if current_trace() else self._array()

    def _traced_in(self, trace: Trace) -> Node:
        self._array()
        return trace.held(self)


def check_holdable(array: Any) -> None:
    """A held array is a plain one, so a loss would compute something else with it than with these."""
    if type(array) in (list, tuple):
        for each in array:
            if type(each) not in (float, int):
                check_holdable(each)
    elif isinstance(array, np.ma.MaskedArray):
        raise InvalidArgumentError("hold: array is a masked array, whose mask would be lost; use .filled()")
    elif library_of(array):
        raise InvalidArgumentError(f"hold: a {type(array).__name__} would lose its labels; use to_numpy()")
    elif has_unknown_rules(array):
        raise InvalidArgumentError(f"hold: a {type(array).__name__} would lose its own rules; use np.asarray")


def _as_operand(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_operand(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_operand, value))
    return value._as_operand() if isinstance(value, Held) else value


def _for_child(held: Held) -> tuple[Any, ...]:
    """How `multiprocessing` pickles it. A child sends a copy, since it may end before anyone opens its file."""
    if held._nbytes >= _SHARED_BYTES and os.name == "posix" and multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError):  # no room for another file
            held._file = held._file or SharedFile(held._array(), held._key)
            return _from_parent, (held._file.handle(), held._key)
    return held.__reduce__()


def _from_parent(handle: Handle, key: bytes) -> Held:
    return Held(handle.open(), _key=key)


ForkingPickler.register(Held, _for_child)
