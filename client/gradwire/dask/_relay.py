"""Brings a worker's warnings to the driver."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradwire._calls.future import CallFuture
from gradwire._calls.notices import Notices
from gradwire._calls.request import Request
from gradwire._client import Client
from gradwire._trace.user_code.places import SourcePlace

# The filters of warnings belong to the whole process.
_recording = threading.Lock()
_current: contextvars.ContextVar["Relay | None"] = contextvars.ContextVar("relay", default=None)


class Warned(NamedTuple):
    message: str
    category: type[Warning]
    place: SourcePlace


class Relay:
    """On a worker. It gathers the warnings of one call: those of its trace, and the server's."""

    def __init__(self) -> None:
        self.submitted: tuple[CallFuture, Request] | None = None  # the last, if a handler has led to several
        self._warned: list[Warned] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Every warning is kept, since it is the driver's filters that decide on it."""
        with _recording, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            token = _current.set(self)
            try:
                yield
            finally:
                _current.reset(token)
        self._warned += [
            Warned(str(each.message), each.category, SourcePlace(each.filename, each.lineno)) for each in caught
        ]

    def warned(self) -> list[Warned]:
        """Once the call has ended."""
        if self.submitted and (notice := self.submitted[0].notice):
            with self.recording():
                Notices().warn(notice, self.submitted[1].places)
        return self._warned


class WorkerClient(Client):
    """It shows its calls to the relay, since what a server says of one arrives on another thread."""

    def _submit(self, request: Request) -> CallFuture:
        call = super()._submit(request)
        if relay := _current.get():
            relay.submitted = call, request
        return call


class Repeater:
    """On the driver. It gives one warning of each kind for a line, however many blocks and steps meet it."""

    def __init__(self) -> None:
        self._given: set[tuple[type[Warning], SourcePlace]] = set()

    def repeat(self, warned: Iterable[Warned]) -> None:
        for message, category, place in warned:
            if (category, place) not in self._given:
                warnings.warn_explicit(message, category, *place)
                self._given.add((category, place))
