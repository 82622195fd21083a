"""How every benchmark takes its figures: contestants by turns, and the median of the rounds."""

import statistics
from collections.abc import Callable, Mapping

ROUNDS = 9


def interleave(contestants: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each round starts one contestant further on, so that none always follows the same other."""
    names = list(contestants)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            figures[name].append(contestants[name]())
    return {name: statistics.median(values) for name, values in figures.items()}
