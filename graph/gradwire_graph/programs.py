"""From the program that a client sends to the plain steps that a server runs."""

from collections.abc import Sequence

from gradwire_graph.control.forward_values import with_forward_values
from gradwire_graph.graph import Function
from gradwire_graph.guards import Guards
from gradwire_graph.ties import deciding_ties, watching_ties
from gradwire_graph.transforms import Expansion, expanded, value_and_grad


def expanded_program(function: Function, wrt: Sequence[int], how: Expansion) -> Function:
    """It gives the function's outputs, the first one's gradient by each input in `wrt`, and then any flag."""
    function = with_forward_values(function, wrt)
    if watching := watching_ties(function, wrt):
        function, wrt = deciding_ties(function, wrt) if how.guards else (watching, wrt)
    if how.guards == Guards.SIDES:
        how = how._replace(guards=Guards.OFF)
    return value_and_grad(function, wrt, how) if wrt else expanded(function, how)


def second_runs(function: Function, wrt: Sequence[int]) -> tuple[Guards, ...]:
    """The ways to run a program again, in turn, for as long as its flag is set. Sides cost far less than guards."""
    return (Guards.SIDES, Guards.ON) if watching_ties(function, wrt) else (Guards.ON,)
