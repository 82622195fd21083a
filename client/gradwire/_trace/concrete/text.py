"""A traced value as text, which may be printed or logged, but may also be the key of a dict."""

import sys
from collections.abc import Callable
from typing import Any

from gradwire._trace.arrays.tracer import Tracer
from gradwire._trace.bytecode.running import may_call
from gradwire._trace.concrete.conversions import carries_gradient, concrete
from gradwire._trace.recorder.trace import current_trace
from gradwire._trace.user_code.places import LIBRARIES, forget, package_of, untraceable
from gradwire_graph.graph import Input
from gradwire_proto.errors import GradwireError

# NumPy shortens the text of a larger array, so that could be no key. It is not computed only to be printed.
_MAX_SIZE = 1000


class Placeholder(str):
    """The text of a value that Python cannot have. It may be shown, but nothing may be decided by it."""

    __slots__ = ()

    def __hash__(self) -> int:
        _refuse_decision()
        return super().__hash__()

    def __eq__(self, other: object) -> bool:
        _refuse_decision()
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        _refuse_decision()
        return super().__ne__(other)

    def __str__(self) -> str:
        return self

    def __format__(self, spec: str) -> str:
        return Placeholder(super().__format__(spec))


def as_text(x: Tracer, write: Callable[[Any], str]) -> str:
    """`write` is `str`, `repr` or the like. It gets the values, unless they are unknown or carry a gradient."""
    identity = ""
    try:
        if current_trace():
            # A placeholder that is joined to other text becomes a plain string. This keeps such keys apart.
            identity = f" at {id(x._node):#x}"
            if not carries_gradient(x) and (x.size <= _MAX_SIZE or isinstance(x._node.op, Input)):
                values = concrete(x)
                return write(values if x._array else values.item() if x._weak else values[()])
    except GradwireError as error:
        forget(error)  # printing must do no harm
    return Placeholder(f"<traced {x.dtype}{list(x.shape)}{identity}>")


def _refuse_decision() -> None:
    """Only the user's own code is refused. `warnings.warn` hashes its message without a frame of its own."""
    frame = sys._getframe(2)
    is_library = package_of(frame) in LIBRARIES or package_of(frame) in sys.stdlib_module_names
    if current_trace() and not is_library and not may_call(frame, "warn"):
        raise untraceable(
            "a value that carries a gradient, or that differs from item to item or from call to call, has no text",
            "compare the numbers themselves, or use an index as the key",
        )
