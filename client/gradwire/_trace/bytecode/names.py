"""The variables and attributes that a piece of code names, from its bytecode."""

import dis
import enum
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import NamedTuple

_VARIABLES = "GLOBAL", "DEREF", "NAME"
_ATTRIBUTES = "ATTR", "METHOD"
_ADDING_METHODS = "append", "appendleft", "extend", "insert", "add", "update"


class Use(enum.IntEnum):
    """What code does with a name. Only what is read can reach a result."""

    ASSIGNED = 1  # as in `self.last = x` and `seen[key] = x`
    UPDATED = 2  # as in `calls += 1` and `log.append(x)`
    READ = 3


class Names(NamedTuple):
    variables: dict[str, Use]  # global, or shared with another function
    attributes: dict[str, Use]
    stored: set[str]  # the attributes that it sets, which may not exist yet
    dotted: set[tuple[str, str]]  # such as ("np", "random")
    imports: set[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType, nested: bool = True) -> Names:
    """Each with the most that the code does with it. `nested` takes in the functions that it defines."""
    names = Names({}, {}, set(), set(), set())
    # The parts of `a.b[i].c += 1` all start at the `a`, but for the index and the value.
    chains: defaultdict[object, list[dis.Instruction]] = defaultdict(list)
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if attribute := _looked_up(instructions, index):
            names.attributes[attribute] = Use.READ
            names.stored.add(attribute)
            continue
        at = instruction.positions
        has_column = at is not None and at.col_offset is not None
        chains[(at.lineno, at.col_offset) if at and has_column else instruction.offset].append(instruction)
    for chain in chains.values():
        _add_chain(names, chain)
    for constant in code.co_consts if nested else ():
        if isinstance(constant, CodeType):
            _add_names(names, names_in(constant))
    return names


def _looked_up(instructions: Sequence[dis.Instruction], start: int) -> str | None:
    """The name in `getattr(a.b, "name")` or its `hasattr`, if that starts here. Such a call reads nothing else."""
    if instructions[start].opname != "LOAD_GLOBAL" or instructions[start].argval not in ("getattr", "hasattr"):
        return None
    rest = itertools.dropwhile(lambda each: each.opname == "LOAD_ATTR", instructions[start + 2 :])
    if (name := next(rest, None)) is None or name.opname != "LOAD_CONST" or type(name.argval) is not str:
        return None
    # An expression that the text is only a part of, such as "w" + suffix, ends in a step that builds text.
    until_call = itertools.takewhile(lambda each: not each.opname.endswith("CALL"), rest)
    is_whole = all(each.opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL")) for each in until_call)
    return name.argval if is_whole else None


def _add_chain(names: Names, chain: Sequence[dis.Instruction]) -> None:
    named = [each for each in chain if each.opname.endswith(_VARIABLES + _ATTRIBUTES)]
    loads = [each for each in named if each.opname.startswith("LOAD")]
    target, use_of_target = _target(chain, loads)
    for each in named:
        use = use_of_target if each is target else Use.READ if each in loads else Use.ASSIGNED
        is_variable = each.opname.endswith(_VARIABLES)
        _merge(names.variables if is_variable else names.attributes, [(each.argval, use)])
    names.stored.update(each.argval for each in chain if each.opname == "STORE_ATTR")
    names.imports.update(each.argval for each in chain if each.opname == "IMPORT_NAME")
    _merge(names.attributes, [(each.argval, Use.READ) for each in chain if each.opname == "IMPORT_FROM"])
    _merge(names.attributes, [("__contains__", Use.READ) for each in chain if each.opname == "CONTAINS_OP"])
    if len(loads) > 1:
        names.dotted.add((loads[0].argval, loads[1].argval))


def _target(chain: Sequence[dis.Instruction], loads: Sequence[dis.Instruction]) -> tuple[dis.Instruction | None, Use]:
    """The name that a statement loads only to change it, if there is one."""
    operations = [each.opname for each in chain]
    if loads and any(each.opname == "BINARY_OP" and each.argrepr.endswith("=") for each in chain):
        return loads[-1], Use.UPDATED
    if loads and "STORE_SUBSCR" in operations:
        return loads[-1], Use.ASSIGNED
    if len(loads) > 1 and loads[-1].argval in _ADDING_METHODS and "POP_TOP" in operations:
        return loads[-2], Use.UPDATED
    return None, Use.READ


def _add_names(names: Names, inner: Names) -> None:
    _merge(names.variables, inner.variables.items())
    _merge(names.attributes, inner.attributes.items())
    names.stored.update(inner.stored)
    names.dotted.update(inner.dotted)
    names.imports.update(inner.imports)


def _merge(uses: dict[str, Use], more: Iterable[tuple[str, Use]]) -> None:
    for name, use in more:
        uses[name] = max(use, uses.get(name, use))
