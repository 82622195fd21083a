"""How a trace shows that an integer argument is a seed and nothing else. `_programs/seeds.py` says why that matters."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from gradwire._trace.recording import Argument
from gradwire._trace.tracer import Tracer, located_trace
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec

# Beyond these, as in a long loop of `fold_in`, seeds travel together with the other numbers of the trace.
_MAX_NOTED = 64

_noted: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("seeds", default=None)


@contextlib.contextmanager
def noting_seeds() -> Iterator[list[Any]]:
    """The list gets each object that `gradwire.random` is given as a seed, or to fold into a key."""
    noted: list[Any] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def as_seed(value: Any) -> Any:
    """While seeds are noted, each is an input of its own, so that an integer and its stand-in give the same graph."""
    if type(value) is Seed:
        return _new_input(value.dtype_of_input, value.argument)
    if (source := seed_array(value)) is None:
        return value
    if (noted := _noted.get()) is None or len(noted) >= _MAX_NOTED:
        return source
    noted.append(value)
    return _new_input(source.dtype, source)


def seed_array(value: Any) -> Array | None:
    """None unless it is a single plain integer of up to 64 bits."""
    kind = type(value)
    if kind is int and -(2**63) <= value < 2**64:
        # `fold_in` refuses an integer that needs the wider dtype, so that must not share the narrow ones' trace.
        return np.array(value % 2**64, np.uint32 if 0 <= value < 2**32 else np.uint64)
    if issubclass(kind, np.integer) or (kind is np.ndarray and value.dtype.kind in "iu" and not value.shape):
        return np.array(value, value.dtype.newbyteorder("="))
    return None


def _new_input(dtype: DType, source: Array | Argument) -> Tracer:
    return Tracer(located_trace().input(Spec((), dtype), source))


class Seed:
    """Stands in for an integer argument. Only `as_seed` can read it, and any other use of its value ends the trace."""

    def __init__(self, kind: type, number: int, dtype: DType) -> None:
        self.argument, self.dtype_of_input = Argument(number), dtype
        self.has_other_use = False
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for the integer."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._kind, name):
            self._refuse()
        raise AttributeError(name)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.has_other_use = True  # in case the function catches the error
        raise TypeError("this integer is more than a seed")


# Python looks for operators on the class, and never asks `__getattr__` for them.
_OF_INTEGERS = {name for name in dir(int) if name.startswith("__")} - set(dir(object))
_OF_ANY_OBJECT = [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "repr", "format", "reduce_ex")]
for _name in *_OF_INTEGERS, *_OF_ANY_OBJECT, "__array__", "__getitem__":
    setattr(Seed, _name, Seed._refuse)
