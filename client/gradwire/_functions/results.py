"""From the tree that a traced function returns to the server's flat arrays, and back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradwire._trace.arrays.tracer import Tracer
from gradwire._trace.transforms.staging import as_result
from gradwire._trace.trees import LEAF, Structure, flatten
from gradwire._trace.user_code.places import misuse
from gradwire_proto.dtypes import Array


class Result:
    """Stands for one of the arrays that the server sends back."""

    def __init__(self, number: int, array: bool) -> None:
        self.number, self.array = number, array  # if it is no array, the caller gets a NumPy scalar


@dataclass(frozen=True)
class Results:
    """Called with the server's arrays, it gives the tree that the caller gets."""

    structure: Structure
    leaves: list[Result]

    def __call__(self, arrays: Sequence[Array]) -> Any:
        leaves = [arrays[x.number] if x.array else arrays[x.number][()] for x in self.leaves]
        return tuple(leaves) if self._is_plain_tuple else self.structure.build(leaves)

    @functools.cached_property
    def _is_plain_tuple(self) -> bool:
        """As a value and its gradient are. Building a tree takes several times as long."""
        return self.structure.kind is tuple and all(child == LEAF for child in self.structure.children)


def result_leaves(result: Any) -> tuple[list[Tracer], Structure]:
    leaves, structure = flatten(result)
    if not leaves:
        raise misuse(f"the function returned {structure}; expected an array, or a tree with one in it")
    return [*map(as_result, leaves)], structure
