"""The fields that a dataclass computes from its others, as in `self.s = np.exp(self.log_s)`.

As a leaf of its own, such a field would cut the gradient off from its sources. So its `__post_init__`, or an
`__init__` of its own, runs again on tracers. A field that has since been given another value is a leaf after all.
"""

import copy
import dataclasses
import dis
import functools
from types import CodeType
from typing import Any

import numpy as np

from gradwire._trace.places import refusals_stand, untraceable
from gradwire._trace.tracer import Tracer, has_tracer, lift
from gradwire._trace.transforms.staging import Type
from gradwire._trace.trees import flatten, items_of
from gradwire_graph.graph import Node
from gradwire_proto.dtypes import INEXACT


def with_derived_fields(tree: Any) -> Any:
    """Changes a tree of tracers that has just been built, and gives it back."""
    if isinstance(tree, Tracer) or (items := items_of(tree)) is None:
        return tree
    for each in items.values():
        with_derived_fields(each)
    if dataclasses.is_dataclass(type(tree)) and (hasattr(tree, "__post_init__") or _own_parameters(type(tree))):
        _derive(tree, items)
    return tree


def _derive(tree: Any, items: dict[str, Any]) -> None:
    traced = {name: leaves for name, value in items.items() if has_tracer(leaves := flatten(value)[0])}
    read = given = _own_parameters(type(tree))
    if not given:
        read, assigned = _uses(type(tree))  # type: ignore[arg-type]
        given = {field.name for field in dataclasses.fields(tree) if field.init} - assigned
    outputs, inputs = [name for name in traced if name not in given], [name for name in traced if name in given & read]
    if not outputs or not inputs:
        return
    again = _run_again(tree, outputs, inputs)
    sources = {x._node for name in inputs for x in traced[name] if isinstance(x, Tracer)}
    for name in outputs:
        (old, structure), (new, new_structure) = flatten(items[name]), flatten(getattr(again, name, None))
        if new_structure == structure:
            leaves = [
                _either(*pair) if _comes_from(pair[1], sources) else pair[0] for pair in zip(old, new, strict=True)
            ]
            object.__setattr__(tree, name, structure.build(leaves))


def _run_again(tree: Any, outputs: list[str], inputs: list[str]) -> Any:
    leaves, structure = flatten(tree)
    twin = structure.build([copy.copy(leaf) if isinstance(leaf, Tracer) else leaf for leaf in leaves])
    for field in dataclasses.fields(tree):
        if field.name in outputs and field.default is None:
            object.__setattr__(twin, field.name, None)
    try:
        with refusals_stand():
            if parameters := _own_parameters(type(tree)):
                return type(tree)(**{name: getattr(twin, name) for name in parameters if hasattr(twin, name)})
            twin.__post_init__()
    except Exception as error:
        raise untraceable(
            f"{type(tree).__name__} may compute {outputs[0]} from {inputs[0]}, in a way that cannot be traced",
            f"make {outputs[0]} a property, or pass it to the constructor if it is a parameter of its own",
        ) from error
    return twin


def _either(old: Any, new: Any) -> Any:
    """The new value, if it is the old one within rounding."""
    if not isinstance(old, Tracer) or old.shape != new.shape or old.dtype.kind != new.dtype.kind:
        return old
    tolerance = float(np.finfo(old.dtype).eps) ** 0.5
    scale = np.max(np.where(np.isfinite(old), np.abs(old), 0), initial=0)
    agrees = np.all(np.isclose(new, old, 0, tolerance * scale, equal_nan=True))
    return Type.of(old).tracer(lift(np.where(agrees, new, old), old.dtype)._node)


def _comes_from(x: Any, sources: set[Node]) -> bool:
    pending = [x._node] if isinstance(x, Tracer) else []
    seen = set(pending)
    while pending:
        if (node := pending.pop()) in sources:
            return True
        behind = {each for each in node.inputs if each.dtype in INEXACT} - seen
        pending += behind
        seen |= behind
    return False


def _own_parameters(kind: Any) -> set[str]:
    """Those of an `__init__` that the user wrote. The one that `dataclass` generates gives none."""
    code = getattr(kind.__init__, "__code__", None)
    if code is None or code.co_qualname.startswith("__create_fn__"):
        return set()
    return set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])


@functools.lru_cache(maxsize=256)
def _uses(kind: type) -> tuple[set[str], set[str]]:
    """The attributes that `__post_init__` and its helpers read, and those that they set regardless of the old value."""
    read, assigned, named = set[str](), set[str](), set[str]()
    optional = {field.name for field in dataclasses.fields(kind) if field.default is None}
    visited: set[CodeType] = set()

    def visit_method(name: str) -> None:
        for base in kind.__mro__:
            method = getattr(member := vars(base).get(name), "fget", member)
            visit(getattr(method, "__code__", None))

    def visit(code: Any) -> None:
        if not isinstance(code, CodeType) or code in visited:
            return
        visited.add(code)
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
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
