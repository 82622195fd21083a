"""Warns of the tests that a stand-in cannot pass as the real value would, since they never ask it.

`type(x) is np.ndarray` is one. So is `hasattr(x, "shape")` of a Python float, whose stand-in needs a shape.
"""

from types import FrameType
from typing import Any

from gradwire._trace.bytecode.type_tests import TypeTest, type_tests_in
from gradwire._trace.user_code.places import SourcePlace, call_name, warn_at

_IMITATED = {"__len__", "__iter__"}


def warn_of_exact_tests(frame: FrameType) -> None:
    """For a function that is taking its first traced step."""
    for test in type_tests_in(frame.f_code):
        value = frame.f_locals.get(test.variable)
        if hasattr(type(value), "_real_class") and _differs(test, value):
            place = SourcePlace(frame.f_code.co_filename, test.line)
            what = f"{test.function} gives another answer for the traced {test.variable} than it would locally"
            warn_at(place, f"{call_name.get()}: {what}; use isinstance\n  {place}")


def _differs(test: TypeTest, stand_in: Any) -> bool:
    real = stand_in._real_class()
    if test.function == "type":
        return real.__name__ in test.names
    return any(hasattr(real, name) != hasattr(type(stand_in), name) for name in test.names - _IMITATED)
