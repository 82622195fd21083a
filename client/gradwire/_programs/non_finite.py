"""What happens when a derivative comes back with NaN or inf in it.

A program first runs without guards, which is fastest. If a derivative is not finite it runs again with them, and
that mends all that came only of 0·inf. If that is not enough, a strict run finds the step to warn of.
"""

import cmath
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire._request import Request
from gradwire._trace.places import Place
from gradwire._trace.recording import MAX_CHECKED_DIRECTLY
from gradwire_graph.guards import Guards
from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire.losses import TracedPlan, program_key
from gradwire_proto.dtypes import COMPUTE, Array
from gradwire_proto.errors import GradwireError, NotDifferentiableError, TooLargeError

_PROGRAMS_REMEMBERED = 4096  # by keys of 32 bytes

Finish = Callable[[Sequence[Array]], Any]


class NonFiniteGradientWarning(RuntimeWarning):
    """A gradient has NaN or inf in it. The message names the op, the line and the element where that began."""


class Suspect(NamedTuple):
    """In place of a result whose derivatives are not all finite."""

    result: Any


def screened(plan: TracedPlan, finish: Finish) -> Finish:
    """As `finish`, except that it may give a Suspect."""
    if plan.wrt:
        return functools.partial(_screen_gradients, len(plan.wrt), finish)
    return functools.partial(_screen_all, plan.summed, finish) if plan.differentiates else finish


def _screen_gradients(count: int, finish: Finish, arrays: Sequence[Array]) -> Any:
    """A loss whose own value is not finite needs no explaining."""
    for array in arrays[-count:]:
        if not _is_finite(array) and np.isfinite(arrays[0]):
            return Suspect(finish(arrays))
    return finish(arrays)


def _screen_all(summed: Sequence[int], finish: Finish, arrays: Sequence[Array]) -> Any:
    """Without a loss, any result may be a derivative. After the results come the sums of those in `summed`."""
    count = len(arrays) - len(summed)
    results, sums = arrays[:count], dict(zip(summed, arrays[count:], strict=True))
    for index, array in enumerate(results):
        if not (index in sums and cmath.isfinite(sums[index])) and not _is_finite(array):
            return Suspect(finish(results))
    return finish(results)


def _is_finite(array: Array) -> bool:
    if array.size <= MAX_CHECKED_DIRECTLY:
        return b"\0" not in np.isfinite(array).tobytes()  # a third of the time of `all`
    # A finite sum settles it, in half the time.
    has_finite_sum = array.dtype in COMPUTE and np.isfinite(np.einsum("i->", array.ravel()))
    return bool(has_finite_sum or np.isfinite(array).all())


class FollowUp:
    """Remembers, for one client, the programs that need guards and the places that it has warned of."""

    def __init__(self) -> None:
        self._need_guards: set[bytes] = set()
        self._warned: set[Place] = set()

    def adjusted(self, request: Request) -> Request:
        """With guards, if its program has needed them before."""
        plan = request.plan
        if self._need_guards and isinstance(plan, TracedPlan) and program_key(plan) in self._need_guards:
            return dataclasses.replace(request, plan=_variants(plan)[Guards.ON])
        return request

    def result(self, request: Request, suspect: Suspect, call: Callable[[Request], Any]) -> Any:
        plan = request.plan
        assert isinstance(plan, TracedPlan)

        def again(guards: Guards) -> Any:
            return call(dataclasses.replace(request, plan=_variants(plan)[guards], copied=True))

        place: Any = request.places[-1] if request.places else Place("<loss>", 0)
        try:
            outcome = suspect if plan.guards else again(Guards.ON)
        except TooLargeError as error:
            self._warn(place, f"{plan.op}: a derivative is not finite, and the program is too large to guard: {error}")
            return suspect.result
        if type(outcome) is Suspect:
            try:
                again(Guards.STRICT)
            except NotDifferentiableError as error:
                self._warn(request.places[error._step - 1] if error._step else place, str(error))
                return outcome.result
            except GradwireError as error:
                self._warn(place, f"{plan.op}: a derivative is not finite, and looking for the cause failed: {error}")
                return outcome.result
        if len(self._need_guards) >= _PROGRAMS_REMEMBERED:
            self._need_guards.clear()
        self._need_guards.add(program_key(plan))
        return outcome.result if type(outcome) is Suspect else outcome

    def _warn(self, place: Any, message: str) -> None:
        if place not in self._warned:
            warnings.warn_explicit(message, NonFiniteGradientWarning, place.file, place.line)
            self._warned.add(place)


@once_per_plan
def _variants(plan: Plan) -> dict[Guards, Plan]:
    assert isinstance(plan, TracedPlan)
    return {guards: dataclasses.replace(plan, guards=guards, notes={}) for guards in (Guards.ON, Guards.STRICT)}
