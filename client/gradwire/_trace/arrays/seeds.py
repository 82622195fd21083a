"""How a trace shows that an integer argument is a seed and nothing else. `_functions/seeds.py` says why."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, located_trace
from gradwire._trace.recorder.recording import Argument
from gradwire._trace.recorder.trace import Trace
from gradwire_graph.graph import Node
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec

# Beyond these, as in a long loop of `fold_in`, seeds travel together with the other numbers of the trace.
_MAX_INPUTS = 64


class NotedSeeds:
    """What `gradwire.random` has been given as a seed, or to fold into a key."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._inputs: defaultdict[Trace, dict[Hashable, Node]] = defaultdict(dict)

    def input_for(self, source: Array | Argument, dtype: DType) -> Tracer | None:
        """As with any number, only uses by the same instruction share one. None if there are too many."""
        trace = located_trace()
        inputs = self._inputs[trace]
        key = trace.graph.origin, dtype, source if isinstance(source, Argument) else source.tobytes()
        if key not in inputs and (isinstance(source, Argument) or len(inputs) < _MAX_INPUTS):
            inputs[key] = trace.input(Spec((), dtype), source)
        return Tracer(inputs[key]) if key in inputs else None


_noted: contextvars.ContextVar[NotedSeeds | None] = contextvars.ContextVar("seeds", default=None)


@contextlib.contextmanager
def noting_seeds() -> Iterator[NotedSeeds]:
    token = _noted.set(noted := NotedSeeds())
    try:
        yield noted
    finally:
        _noted.reset(token)


def as_seed(value: Any) -> Any:
    """While seeds are noted, each is an input of its own, so that an integer and its stand-in give the same graph."""
    noted = _noted.get()
    if noted and type(value) is Seed:
        return noted.input_for(value.argument, value.dtype_of_input)
    if (source := seed_array(value)) is None:
        return value
    if noted and (x := noted.input_for(source, source.dtype)) is not None:
        noted.values.append(value)
        return x
    return source


def seed_array(value: Any) -> Array | None:
    """None unless it is a single plain integer of up to 64 bits."""
    kind = type(value)
    if kind is int and -(2**63) <= value < 2**64:
        # `fold_in` refuses an integer that needs the wider dtype, so that must not share the narrow ones' trace.
        return np.array(value % 2**64, np.uint32 if 0 <= value < 2**32 else np.uint64)
    if issubclass(kind, np.integer) or (kind is np.ndarray and value.dtype.kind in "iu" and not value.shape):
        return np.array(value, value.dtype.newbyteorder("="))
    return None


class Seed:
    """Stands in for an integer argument. It acts as the integer does, but notes any use other than by `as_seed`."""

    def __init__(self, value: Any, number: int, dtype: DType) -> None:
        self.argument, self.dtype_of_input = Argument(number), dtype
        self.has_other_use = False
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for the integer."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._value, name)
        self.has_other_use = True
        return attribute


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda seed, *args, **kwargs: seed.__getattr__(name)(*args, **kwargs)


# Python looks for operators on the class, and never asks `__getattr__` for them.
_OF_INTEGERS = {name for name in dir(int) if name.startswith("__")} - set(dir(object))
_OF_ANY_OBJECT = [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "repr", "format", "reduce_ex")]
for _name in *_OF_INTEGERS, *_OF_ANY_OBJECT, "__array__", "__getitem__":
    setattr(Seed, _name, _passing_on(_name))
