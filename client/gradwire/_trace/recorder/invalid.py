"""The option `invalid`: whether a step that fails at its values raises an error, or gives NaN."""

from collections.abc import Sequence
from typing import Literal

from gradwire_graph.failures import InvalidAsNan, can_fail
from gradwire_graph.graph import Function, Graph, Node
from gradwire_proto.dtypes import BOOL
from gradwire_proto.errors import InvalidArgumentError

Invalid = Literal["raise", "nan"]


def checked_invalid(name: str, invalid: Invalid) -> Invalid:
    if not isinstance(invalid, str) or invalid not in ("raise", "nan"):
        raise InvalidArgumentError(f"{name}: invalid is {invalid!r}; expected 'raise' or 'nan'")
    return invalid


def finished(graph: Graph, outputs: Sequence[Node], invalid: Invalid) -> Function:
    if invalid == "raise":
        return graph.finish(outputs, keep=can_fail)
    InvalidAsNan()(graph.constant(False, BOOL))
    return graph.finish(outputs)
