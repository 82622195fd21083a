"""Which fields a dataclass derives from which others, which must be known before its code can be run on tracers."""

import dis
import functools
from types import CodeType
from typing import Any

_NOT_VALUES = "shape", "ndim", "size", "dtype"


@functools.lru_cache(maxsize=256)
def field_uses(kind: type, optional: frozenset[str]) -> tuple[set[str], set[str]]:
    """The attributes whose values `__post_init__` and its helpers read, and those that they set afresh."""
    read, assigned, named = set[str](), set[str](), set[str]()
    visited: set[CodeType] = set()

    def visit_method(name: str) -> None:
        for base in kind.__mro__:
            method = getattr(member := vars(base).get(name), "fget", member)
            visit(getattr(method, "__code__", None))

    def visit(code: Any) -> None:
        if not isinstance(code, CodeType) or code in visited:
            return
        visited.add(code)
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if instructions[index + 1].argval not in _NOT_VALUES and instructions[index - 2].argval != "len":
                    read.add(name)
                visit_method(name)
            elif instruction.opname == "STORE_ATTR" and (name not in read or name in optional):
                assigned.add(name)
            elif type(name) is str and instruction.opname == "LOAD_CONST":  # as for `object.__setattr__`
                named.add(name)
            else:
                visit(name)

    visit_method("__post_init__")
    return read, assigned | (named - read) | (named & optional)
