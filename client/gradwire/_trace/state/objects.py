"""Looking inside Python's objects without running their code."""

import functools
import random
import types
from typing import Any

import numpy as np

from gradwire._trace.state.readings import MISSING


def global_generators() -> dict[str, Any]:
    return {"np.random": np.random.get_state.__self__, "random": random.getstate.__self__}  # type: ignore[attr-defined]


def parts_of_callable(path: str, value: Any) -> list[tuple[str, Any]] | None:
    """What one of Python's wrappers of a function holds, or None if it is no such thing."""
    kind = type(value)
    if kind is types.MethodType:
        return [
            (path, value.__func__),
            ("self" if type(value.__func__) is types.FunctionType else path, value.__self__),
        ]
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        return [(path, value.__self__)]
    if kind in (functools.partial, functools.partialmethod):
        return [(path, value.func), *[("an argument", each) for each in value.args], *value.keywords.items()]
    if kind in (staticmethod, classmethod):
        return [(path, value.__func__)]
    if kind is property:
        return [(path, value.fget), (path, value.fset)]
    if kind is functools.cached_property:
        return [(path, value.func)]
    return [(path, contents_of(value))] if kind is types.CellType else None


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


@functools.lru_cache(maxsize=256)
def declared_by(kind: type) -> tuple[dict[str, types.MemberDescriptorType], set[str]]:
    """A class's slots, and the names of its plain values, which an instance may come to have its own of."""
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    slots = {name: value for name, value in members.items() if type(value) is types.MemberDescriptorType}
    return slots, {name for name, value in members.items() if not hasattr(type(value), "__get__")}


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def slot_of(slot: types.MemberDescriptorType, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING
