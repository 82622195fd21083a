"""Trees: dicts, lists, tuples, named tuples and dataclasses, nested in any way, with arrays as their leaves."""

import dataclasses
import enum
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradwire._trace.user_code.places import misuse

MAX_DEPTH = 100

# These can never be arrays, so they belong to a tree's structure. A layer may then hold its name or its activation.
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, functools.partial, np.ufunc, type(np.sum)
_STATIC = type(None), str, bytes, type, enum.Enum, np.dtype, *_FUNCTIONS


class Structure(NamedTuple):
    """A tree without its leaves."""

    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()
    static: Any = None  # a static value itself, or the factory of a defaultdict
    size: int = 1  # the number of leaves

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def paths(self) -> list[str]:
        """How Python spells the way to each leaf, such as `['layers'][0].bias`."""
        if self.kind is None:
            return [""]
        return [
            self._step(key) + path
            for key, child in zip(self.keys, self.children, strict=True)
            for path in child.paths()
        ]

    def key_types(self) -> tuple[Any, ...]:
        """At every depth. Structures are equal if one has the key 1 where the other has 1.0 or True."""
        return *map(type, self.keys), *[child.key_types() for child in self.children if child.keys]

    def leaves_of(self, tree: Any, name: str, why: str) -> list[Any]:
        """The leaves of a tree that must have this structure. A dict may have its keys in another order."""
        return [leaf for leaf, _ in self.parts_of(tree, name, why, _never)]

    def parts_of(self, tree: Any, name: str, why: str, ends: Callable[[Any], bool]) -> list[tuple[Any, "Structure"]]:
        """As `leaves_of`, but the tree may stop short with a value that `ends`. Each comes with what it stands for."""
        if ends(tree):
            return [(tree, self)]
        if self.kind is None:
            # NumPy reads a list of numbers as an array.
            if isinstance(tree, list | tuple | None) or flatten(tree)[1].kind is None:
                return [(tree, self)]
        elif issubclass(self.kind, _STATIC):
            if tree is None or (type(tree) is self.kind and tree == self.static):
                return []
        elif (
            (items := items_of(tree)) is not None
            and _same_kind(type(tree), self.kind)
            and items.keys() == set(self.keys)
        ):
            pairs = zip(self.keys, self.children, strict=True)
            return [
                part for key, child in pairs for part in child.parts_of(items[key], name + self._step(key), why, ends)
            ]
        raise misuse(f"{name} is {flatten(tree)[1]}; expected {self}, {why}")

    def __str__(self) -> str:
        if self.kind is None:
            return "an array"
        if issubclass(self.kind, _STATIC):
            return repr(self.static)
        if issubclass(self.kind, dict):
            return f"a {self.kind.__name__} with the keys {list(self.keys)}"
        return f"a {self.kind.__name__}" + (f" of {len(self.keys)}" if self.kind in (list, tuple) else "")

    def _step(self, key: Any) -> str:
        return f".{key}" if isinstance(key, str) and not issubclass(self.kind or dict, dict) else f"[{key!r}]"

    def _build(self, leaves: Iterator[Any]) -> Any:
        kind: Any = self.kind
        if kind is None:
            return next(leaves)
        if not self.children and issubclass(kind, _STATIC):
            return self.static
        values = [child._build(leaves) for child in self.children]
        if issubclass(kind, list | tuple):
            return kind._make(values) if hasattr(kind, "_fields") else kind(values)
        if issubclass(kind, dict):
            tree = defaultdict(self.static) if kind is defaultdict else kind.__new__(kind)
            for key, value in zip(self.keys, values, strict=True):
                tree[key] = value
            return tree
        # A dataclass's own checks and conversions are meant for its values, and not for tracers or gradients.
        tree = object.__new__(kind)
        for key, value in zip(self.keys, values, strict=True):
            object.__setattr__(tree, key, value)
        return tree


LEAF = Structure(None)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    if type(tree) in (np.ndarray, float):
        return [tree], LEAF
    leaves: list[Any] = []
    return leaves, _flatten(tree, is_leaf or _never, leaves, depth=0)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(map(change, leaves))


def _flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], depth: int) -> Structure:
    if not is_leaf(tree):
        if isinstance(tree, _STATIC):
            return Structure(type(tree), static=tree, size=0)
        if (items := items_of(tree)) is not None:
            if depth == MAX_DEPTH:
                raise misuse(f"a {type(tree).__name__} contains itself, or is nested more than {MAX_DEPTH} deep")
            before = len(leaves)
            children = tuple([_flatten(each, is_leaf, leaves, depth + 1) for each in items.values()])
            factory = tree.default_factory if type(tree) is defaultdict else None
            return Structure(type(tree), tuple(items), children, factory, len(leaves) - before)
    leaves.append(tree)
    return LEAF


def items_of(tree: Any) -> dict[Any, Any] | None:
    """What it contains, or None if it is no container."""
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(type(tree)):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        # As a leaf of its own, a cached property would cut the gradient off from the fields that it was computed from.
        cached = functools.cached_property
        names += [key for key in getattr(tree, "__dict__", ()) if type(getattr(type(tree), key, None)) is not cached]
        return {name: getattr(tree, name) for name in names}
    return None


def _same_kind(a: type, b: type) -> bool:
    """A loop that starts from a list and returns a tuple is no mistake."""
    return a is b or {a, b} == {list, tuple} or (issubclass(a, dict) and issubclass(b, dict))


def _never(_: Any) -> bool:
    return False
