"""Recognises the arrays of pandas and xarray, without importing either."""

import functools
from typing import Any

USE_TO_NUMPY = "line the data up first, and pass it through to_numpy()"
_UNKNOWN = {("numpy", "MaskedArray"), ("numpy", "matrix"), ("xarray", "Variable"), ("xarray", "Dataset")}
_UNKNOWN |= {("pandas", "BaseMaskedArray"), ("pandas", "ArrowExtensionArray")}


def library_of(operand: Any) -> str | None:
    """It is "pandas" or "xarray" for an array with labels, traced or not."""
    return _library_of(type(operand))  # type: ignore[arg-type]


def has_unknown_rules(operand: Any) -> bool:
    """Whether it computes otherwise than the plain array of its values would, in a way that is not followed here."""
    return not _UNKNOWN.isdisjoint(_class_names(type(operand)))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _library_of(kind: type) -> str | None:
    if _class_names(kind) & {("pandas", "Series"), ("pandas", "DataFrame"), ("gradwire", "TracedTable")}:
        return "pandas"
    return "xarray" if ("xarray", "DataArray") in _class_names(kind) else None


@functools.lru_cache(maxsize=256)
def _class_names(kind: type) -> set[tuple[str, str]]:
    return {(each.__module__.partition(".")[0], each.__name__) for each in kind.__mro__}
