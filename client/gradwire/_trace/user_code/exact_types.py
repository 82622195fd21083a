"""Warns of the tests that a stand-in cannot pass as the real value would, since they never ask it.

`type(x) is np.ndarray` is one. So is `hasattr(x, "shape")` of a Python float, whose stand-in needs a shape.
They are found in the function's bytecode.
"""

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradwire._trace.user_code.places import Place, call_name, warn_at

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"
_FILLERS = "PRECALL", "PUSH_NULL", "EXTENDED_ARG"
_IMITATED = "__len__", "__iter__"


class _Test(NamedTuple):
    function: str  # "type" or "hasattr"
    variable: str
    names: set[str]  # of the classes that the type is compared with, or of the attribute
    line: int

    def differs(self, stand_in: Any) -> bool:
        real = stand_in._real_class()
        if self.function == "type":
            return real.__name__ in self.names
        return any(hasattr(real, name) != hasattr(type(stand_in), name) for name in self.names - {*_IMITATED})


def may_have_exact_tests(code: CodeType) -> bool:
    return "type" in code.co_names or "hasattr" in code.co_names


def warn_of_exact_tests(frame: FrameType) -> None:
    """For a function that is taking its first traced step."""
    for test in _tests_in(frame.f_code):
        value = frame.f_locals.get(test.variable)
        if hasattr(type(value), "_real_class") and test.differs(value):
            place = Place(frame.f_code.co_filename, test.line)
            what = f"{test.function} gives another answer for the traced {test.variable} than it would locally"
            warn_at(place, f"{call_name.get()}: {what}; use isinstance\n  {place}")


@functools.lru_cache(maxsize=256)
def _tests_in(code: CodeType) -> list[_Test]:
    steps, tests = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS], []
    for index, (function, argument, third) in enumerate(zip(steps, steps[1:], steps[2:], strict=False)):
        if function.opname != "LOAD_GLOBAL" or not argument.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            continue
        line = (function.positions and function.positions.lineno) or code.co_firstlineno
        if function.argval == "hasattr" and third.opname == "LOAD_CONST":
            tests.append(_Test("hasattr", argument.argval, {str(third.argval)}, line))
        elif function.argval == "type" and third.opname == "CALL":
            rest = steps[index + 3 :]
            operand = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD_", "BUILD_")), rest))
            if rest[len(operand)].opname in _COMPARISONS:
                tests.append(_Test("type", argument.argval, {str(each.argval) for each in operand}, line))
    return tests
