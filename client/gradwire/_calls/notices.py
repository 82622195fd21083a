"""Warnings at the user's line: of what a server says beside a result, and of a job that is evicted again and again."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

from gradwire._trace.user_code.places import SourcePlace, user_frame
from gradwire_proto.v1 import service_pb2


class NonFiniteGradientWarning(RuntimeWarning):
    """A gradient has NaN or inf in it. The message names the op, the line and the element where that began."""


class EvictionWarning(RuntimeWarning):
    """A server keeps dropping a job's held results. The job goes on, but must compute them again each time."""


def warn_user(message: str, category: type[Warning] = RuntimeWarning) -> None:
    place = SourcePlace.of(user_frame())
    warnings.warn_explicit(message, category, place.file, place.line)


class Evictions:
    """Of one client, which warns at the third, the thirtieth, and so on."""

    def __init__(self) -> None:
        self._count, self._next_warning, self._latest = 0, 3, ("", 0.0)
        self._noticed = 0.0

    def note(self, address: str, limit: float, made: float) -> None:
        """A server lacks a result from this time. One from before the last eviction may have gone in that."""
        if made > self._noticed:
            self._count += 1
            self._latest, self._noticed = (address, limit), time.monotonic()

    def warn_if_due(self) -> None:
        """On the caller's thread, and before its call, so that nothing is lost if a filter raises the warning."""
        if self._count >= self._next_warning:
            self._next_warning = 10 * self._count
            address, limit = self._latest
            message = (
                f"{address} has dropped this client's held results {self._count} times, and each time they are "
                f"computed or sent again. Raise its --max-held-bytes, which is {limit:,.0f} for all its clients: "
                "a loop needs room for its data and three copies of its state. "
                "If the job has long pauses, raise --hold-seconds."
            )
            warn_user(message, EvictionWarning)


class Notices:
    """Of one client, which warns of each line only once."""

    def __init__(self) -> None:
        self._warned: set[SourcePlace] = set()

    def warn(self, notice: service_pb2.Notice, places: Sequence[Any]) -> None:
        """`places` has the line of each step. A filter may have this raise the warning."""
        message, place = notice.message, places[-1] if places else SourcePlace("<loss>", 0)
        if 0 < notice.step <= len(places):
            place = places[notice.step - 1]
            message += f"\n  {place}"
        if place not in self._warned:
            warnings.warn_explicit(message, NonFiniteGradientWarning, place.file, place.line)
            self._warned.add(place)
