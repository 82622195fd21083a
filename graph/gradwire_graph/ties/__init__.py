"""True derivatives for smooth functions that are spelled with kinks, such as max(x, 0) + log1p(exp(−|x|)) at 0.

Each op has a convention at a tie, and those conventions do not add up to a second derivative, or to a first one
through `sign`. But just beside the point there is no tie, and the function is made of smooth pieces only. So every tie
is decided as it is along one fixed path, and the pieces are differentiated at the point itself. The opposite path gives
the same answer if the function is smooth. If it is not, the result is the mean of the two.

A first run only watches for ties, and sets the program's flag at one. The runs that follow take the sides.
"""

from gradwire_graph.ties.derivatives import deciding_ties, watching_ties

__all__ = ["deciding_ties", "watching_ties"]
