"""Where pandas keeps a table's values."""

from collections.abc import Mapping
from typing import Any


def arrays_of(attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """From the `__dict__` of a Series or a DataFrame. The public way to its arrays may copy them."""
    return tuple([block.values for block in getattr(attributes.get("_mgr"), "blocks", ())])
