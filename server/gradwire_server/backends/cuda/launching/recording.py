"""Notes the calls that a routine makes, so that they can be made later with other addresses.

While it is recorded, a routine is given placeholders for its addresses. A placeholder is an integer far too large for
64 bits, whose high part numbers a register. The routine adds offsets to it as it would to any address, and each
argument of its calls can then be taken apart into a register and an offset. A routine must not look at an address in
any other way, not even for its alignment. Any host memory that it names must stay alive for good.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_REGISTER_SHIFT = 80


def split(value: int) -> tuple[int, int]:
    """The register and the offset that a value is the sum of. A plain number has register 0, which holds zero."""
    register = (value + (1 << _REGISTER_SHIFT - 1)) >> _REGISTER_SHIFT
    return register, value - (register << _REGISTER_SHIFT)


class Registers:
    """Hands out the placeholders of one program."""

    def __init__(self) -> None:
        self.count = 1
        self.fetched: dict[Callable[[], int], int] = {}  # each is called at the start of a run, to fill a register

    def new(self) -> int:
        self.count += 1
        return self.count - 1 << _REGISTER_SHIFT

    def filled_by(self, fetch: Callable[[], int]) -> int:
        if fetch not in self.fetched:
            self.fetched[fetch] = self.new()
        return self.fetched[fetch]

    def at_start(self, first: Sequence[int]) -> list[int]:
        """The values of all the registers for a new run, given those of the first that were handed out."""
        values = [0, *first, *[0] * (self.count - 1 - len(first))]
        for fetch, placeholder in self.fetched.items():
            values[split(placeholder)[0]] = fetch()
        return values


class RoutineCall(NamedTuple):
    """A call of cuBLAS, cuSOLVER or cuFFT."""

    binding: Any
    name: str
    arguments: tuple[int, ...]


class _Recording(NamedTuple):
    registers: Registers
    calls: list[Any]


_current = contextvars.ContextVar[_Recording | None]("recording", default=None)


@contextlib.contextmanager
def recording(registers: Registers) -> Iterator[list[Any]]:
    """Gives the list that takes this thread's calls meanwhile. None of them is made."""
    calls: list[Any] = []
    token = _current.set(_Recording(registers, calls))
    try:
        yield calls
    finally:
        _current.reset(token)


def recorded(call: object) -> bool:
    """Notes a call if a recording is in progress, and says whether one is."""
    if current := _current.get():
        current.calls.append(call)
    return current is not None


def for_each_run(fetch: Callable[[], int]) -> int:
    """A value that depends on the stream, such as a library's handle.

    In a recording it is a placeholder, and `fetch` is called at the start of each run. Equal functions share one call.
    What it returns is kept until the run has ended.
    """
    current = _current.get()
    return current.registers.filled_by(fetch) if current else fetch()


class Recordable:
    """A library's binding, whose calls can be recorded. They must then take only integers, and give no result."""

    def __init__(self, binding: Any) -> None:
        self._binding = binding

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)

    def _call(self, name: str, *arguments: int) -> Any:
        if recorded(RoutineCall(self._binding, name, arguments)):
            return None
        return getattr(self._binding, name)(*arguments)
