"""Turns what a server says beside a result into a warning at the user's line."""

import warnings
from collections.abc import Sequence
from typing import Any

from gradwire._trace.user_code.places import SourcePlace
from gradwire_proto.v1 import service_pb2


class NonFiniteGradientWarning(RuntimeWarning):
    """A gradient has NaN or inf in it. The message names the op, the line and the element where that began."""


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
