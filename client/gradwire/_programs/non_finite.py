"""A server decides what to do about a derivative that is not finite."""

from collections.abc import Callable
from typing import Any

from gradwire._notices import NonFiniteGradientWarning
from gradwire_graph.plans import Plan

__all__ = ["NonFiniteGradientWarning", "screened"]


def screened(plan: Plan, finish: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return finish
