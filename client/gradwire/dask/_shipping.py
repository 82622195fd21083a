"""Takes a loss to the workers as it is at each step, with the values that it reads from around it."""

import hashlib
import io
import marshal
import types
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from gradwire._trace.bytecode.names import Use
from gradwire._trace.state.reports import definition_of
from gradwire._trace.state.snapshot import Snapshot
from gradwire._trace.state.watches import Watch
from gradwire._trace.user_code.places import warn_at

# Later versions write the same code in several ways, depending on what else refers to its parts.
_MARSHAL_VERSION = 2


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(obj, _MARSHAL_VERSION),)
        return super().reducer_override(obj)


class Shipper:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.first = self._pickled()  # which goes with the blocks
        self._digest, self._watches = hashlib.sha256(self.first).digest(), self._watched()

    def news(self) -> bytes | None:
        """The function as it is now, or None if the blocks have it already."""
        pickled = self._pickled()
        digest = hashlib.sha256(pickled).digest()
        if change := next(filter(Watch.has_changed, self._watches), None):
            if digest == self._digest:
                warn_at(
                    definition_of(self._function),
                    f"value_and_grad: `{change.path}` has changed, but it belongs to a module that the workers import "
                    "for themselves, so they do not see that; pass it to the step as an argument",
                )
            self._watches = self._watched()
        self._digest = digest
        return None if pickled == self.first else pickled

    def _pickled(self) -> bytes:
        _Pickler(file := io.BytesIO()).dump(self._function)
        return file.getvalue()

    def _watched(self) -> list[Watch]:
        return [each for each in Snapshot([("fn", self._function)], Use.READ).watches if each.is_users_data]
