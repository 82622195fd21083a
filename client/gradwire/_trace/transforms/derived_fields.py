"""The fields that a dataclass computes from its others, as in `self.s = np.exp(self.log_s)`.

As a leaf of its own, such a field would cut the gradient off from its sources. So its `__post_init__`, or an
`__init__` of its own, runs again on tracers. A field that has since been given another value is a leaf after all,
with a warning, unless the constructor takes it.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import Tracer, has_tracer, lift, located_trace
from gradwire._trace.bytecode.field_uses import field_uses
from gradwire._trace.recorder.values import in_order
from gradwire._trace.transforms.staging import Type
from gradwire._trace.trees import flatten, items_of, map_leaves
from gradwire._trace.user_code.places import forget, refusals_stand, untraceable, warn_at
from gradwire_graph.graph import Node
from gradwire_proto.dtypes import INEXACT
from gradwire_proto.errors import GradwireError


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
        read, assigned = field_uses(type(tree), _optional_fields(type(tree)))  # type: ignore[arg-type]
        given = {field.name for field in dataclasses.fields(tree) if field.init} - assigned
    outputs, inputs = [name for name in traced if name not in given], [name for name in traced if name in given & read]
    if not outputs or not inputs:
        return
    try:
        with refusals_stand():
            again = _run_again(tree, outputs, copy.copy)
    except Exception as error:
        _check_unrelated(tree, outputs, inputs, error)
        return
    sources = {x._node for name in inputs for x in traced[name] if isinstance(x, Tracer)}
    for name in outputs:
        (old, structure), (new, new_structure) = flatten(items[name]), flatten(getattr(again, name, None))
        if new_structure == structure:
            pairs = zip(old, new, strict=True)
            leaves = [_either(tree, name, *pair) if _comes_from(pair[1], sources) else pair[0] for pair in pairs]
            object.__setattr__(tree, name, structure.build(leaves))


def _run_again(tree: Any, outputs: list[str], in_place_of: Callable[[Tracer], Any]) -> Any:
    twin = map_leaves(lambda leaf: in_place_of(leaf) if isinstance(leaf, Tracer) else leaf, tree)
    for name in _optional_fields(type(tree)).intersection(outputs):
        object.__setattr__(twin, name, None)
    if parameters := _own_parameters(type(tree)):
        return type(tree)(**{name: getattr(twin, name) for name in parameters if hasattr(twin, name)})
    twin.__post_init__(*[getattr(twin, name) for name in list(inspect.signature(twin.__post_init__).parameters)])
    return twin


def _check_unrelated(tree: Any, outputs: list[str], inputs: list[str], cause: Exception) -> None:
    """For code that cannot be traced. It often only checks its fields, which shows on two sets of made-up values."""

    def outputs_at(value: float) -> list[bytes]:
        twin = _run_again(tree, outputs, lambda x: np.full(x.shape, value, x.dtype)[()])
        return [np.asarray(leaf).tobytes() for name in outputs for leaf in flatten(getattr(twin, name))[0]]

    what = f"{type(tree).__name__} may compute {outputs[0]} from {inputs[0]}, in a way that cannot be traced"
    advice = f"make {outputs[0]} a property, or pass it to the constructor if it is a parameter of its own"
    try:
        with np.errstate(all="ignore"):
            are_related = outputs_at(0.25) != outputs_at(0.75)
    except Exception:
        warn_at(None, f"{what}, so it gets a gradient of its own; {advice}")
        return
    if are_related:
        raise untraceable(what, advice) from cause


def _either(tree: Any, name: str, old: Any, new: Any) -> Any:
    """The new value of a field, if it is the old one within rounding."""
    if not isinstance(old, Tracer) or old.shape != new.shape or old.dtype.kind != new.dtype.kind:
        return old
    tolerance = float(np.finfo(old.dtype).eps) ** 0.5
    scale = np.max(np.where(np.isfinite(old), np.abs(old), 0), initial=0)
    agrees = np.all(np.isclose(new, old, 0, tolerance * scale, equal_nan=True))
    if name not in _optional_fields(type(tree)) and _is_known_false(agrees):
        kind = type(tree).__name__
        message = f"{kind}.{name} is no longer what {kind} computes from its other fields, so no gradient goes to those"
        warn_at(None, f"{message}; make a new {kind} after each update, or make {name} a property")
    return Type.of(old).tracer(lift(np.where(agrees, new, old), old.dtype)._node)


def _is_known_false(x: Any) -> bool:
    try:
        return not located_trace().value_in_client(x._node)
    except GradwireError as error:
        forget(error)
        return False


def _optional_fields(kind: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(kind) if field.default is None)


def _comes_from(x: Any, sources: set[Node]) -> bool:
    if not isinstance(x, Tracer):
        return False
    return not sources.isdisjoint(in_order(x._node, lambda node: [y for y in node.inputs if y.dtype in INEXACT]))


def _own_parameters(kind: Any) -> set[str]:
    """Those of an `__init__` that the user wrote. The one that `dataclass` generates gives none."""
    code = getattr(kind.__init__, "__code__", None)
    # `dataclass` leaves no other mark: it keeps a written `__init__` even with `init=True`.
    if code is None or code.co_qualname.startswith("__create_fn__"):
        return set()
    return set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
