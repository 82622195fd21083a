"""Opens a loss that release 0.1.0 pickled, as in a checkpoint. Nothing else uses this module."""

from typing import Any

from gradwire._programs import loss


class Loss:
    def __setstate__(self, state: dict[str, Any]) -> None:
        argnums = state["_argnums"] if state["_several"] else state["_argnums"][0]
        current = loss.Loss(state["_function"], argnums, with_value=state["_with_value"])
        self.__class__, self.__dict__ = loss.Loss, vars(current)  # type: ignore[assignment]
