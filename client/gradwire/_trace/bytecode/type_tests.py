"""Finds `type(x) is ...` and `hasattr(x, ...)`, which Python answers without asking x."""

import dis
import functools
import itertools
from types import CodeType
from typing import NamedTuple

_COMPARISONS = "IS_OP", "COMPARE_OP", "CONTAINS_OP"
_FILLERS = "PRECALL", "PUSH_NULL", "EXTENDED_ARG"


class TypeTest(NamedTuple):
    function: str  # "type" or "hasattr"
    variable: str
    names: set[str]  # of the classes that the type is compared with, or of the attribute
    line: int


@functools.lru_cache(maxsize=256)
def type_tests_in(code: CodeType) -> list[TypeTest]:
    if "type" not in code.co_names and "hasattr" not in code.co_names:
        return []
    steps, tests = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS], []
    for index, (function, argument, third) in enumerate(zip(steps, steps[1:], steps[2:], strict=False)):
        if function.opname != "LOAD_GLOBAL" or not argument.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            continue
        line = (function.positions and function.positions.lineno) or code.co_firstlineno
        if function.argval == "hasattr" and third.opname == "LOAD_CONST":
            tests.append(TypeTest("hasattr", argument.argval, {str(third.argval)}, line))
        elif function.argval == "type" and third.opname == "CALL":
            rest = steps[index + 3 :]
            operand = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD_", "BUILD_")), rest))
            if rest[len(operand)].opname in _COMPARISONS:
                tests.append(TypeTest("type", argument.argval, {str(each.argval) for each in operand}, line))
    return tests
