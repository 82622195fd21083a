"""`np.errstate(over="raise")` and the like. NumPy reads the processor's flags; a trace compares results with inputs."""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np

from gradwire._internals.numpy import errstate_key
from gradwire._trace.user_code.places import module_of, user_frame
from gradwire_graph.graph import Node, apply
from gradwire_graph.ops.factorisations import FLOATING_POINT_FAULTS
from gradwire_proto.dtypes import FLOAT64, INEXACT

# They are infinite at a finite argument only at a pole.
_LOGARITHMS = "log", "log2", "log10", "log1p", "arctanh"
# These have a pole where the input with this number is zero.
_POLES = {"divide": 1, "floor_divide": 1, "remainder": 1, "fmod": 1, "reciprocal": 0, "power": 0, "float_power": 0}
_MAY_UNDERFLOW = "multiply", "divide", "reciprocal", "square", "power", "float_power", "exp", "exp2"
# These write functions as formulas, whose steps may pass through inf or NaN where the function does not.
_WITH_FORMULAS = "gradwire.numpy.", "gradwire.scipy", "gradwire.random", "gradwire.functions"
_PASSING_ON = {f"gradwire.numpy.{name}" for name in ("_labelled", "_methods", "_namespace", "_operators")}
_ONE_OP: set[CodeType] = set()

_Function = TypeVar("_Function", bound=Callable[..., Any])


def not_a_formula(function: _Function) -> _Function:
    """For a function among the formulas whose one op is the very thing that its caller asked for."""
    _ONE_OP.add(function.__code__)
    return function


def may_raise() -> bool:
    """Whether a floating-point error could be an exception now. This is asked at every step."""
    filters = warnings.filters
    return bool(_treated_as("raise", errstate_key()) or (filters and filters[0][0] == "error" and warned_kinds()))


def raised_kinds() -> frozenset[str]:
    return _treated_as("raise", errstate_key())


def warned_kinds() -> frozenset[str]:
    """Those whose warning is an exception, as after `warnings.simplefilter("error")`. Only the newest filter counts."""
    for action, message, category, module, _ in warnings.filters[:1]:
        if action == "error" and issubclass(RuntimeWarning, category) and not module:
            kinds = _treated_as("warn", errstate_key())
            return frozenset(
                x for x in kinds if not message or message.match(f"{FLOATING_POINT_FAULTS[x]} encountered")
            )
    return frozenset()


@functools.lru_cache(maxsize=64)
def _treated_as(treatment: str, settings: Hashable) -> frozenset[str]:
    """The kinds of error that NumPy treats so now. The settings only say when to ask it again."""
    return frozenset(kind for kind, found in np.geterr().items() if found == treatment)


def is_users_call() -> bool:
    """Whether the op that is being recorded is one that the user's code asked for, and no part of a formula."""
    frame: FrameType | None = sys._getframe(1)
    user = user_frame()
    while frame and frame is not user:
        module = module_of(frame)
        if module.startswith(_WITH_FORMULAS) and module not in _PASSING_ON and frame.f_code not in _ONE_OP:
            return False
        frame = frame.f_back
    return True


def traps(name: str, inputs: Sequence[Node], out: Node, elementwise: bool) -> Iterable[tuple[str, Node]]:
    """Each kind of error that NumPy's function of this name can meet, and the elements at which it does."""
    if not inputs or not all(node.spec.size for node in (*inputs, out)):
        return ()
    if name == "cast" and np.can_cast(inputs[0].dtype, out.dtype):
        return ()
    inputs = [x if x.dtype in INEXACT else x.astype(FLOAT64) for x in inputs]
    return _of_floats(name, inputs, out, elementwise) if out.dtype in INEXACT else _of_integers(name, inputs, out)


def _of_floats(name: str, inputs: Sequence[Node], out: Node, elementwise: bool) -> Iterator[tuple[str, Node]]:
    def for_all_inputs(test: Callable[[Node], Node]) -> Node:
        masks = [test(x) if elementwise else test(x).reduce("min", *range(len(x.shape))) for x in inputs]
        return functools.reduce(operator.and_, masks)

    is_nan, from_finite = apply("isnan", out), for_all_inputs(lambda x: apply("isfinite", x))
    became_infinite = from_finite & ~apply("isfinite", out) & ~is_nan
    if name in _LOGARITHMS:
        yield "divide", became_infinite
    elif name in _POLES:
        at_pole = inputs[_POLES[name]].equals(0)
        yield "divide", became_infinite & at_pole
        yield "over", became_infinite & ~at_pole
    else:
        yield "over", became_infinite
    if name in _MAY_UNDERFLOW:
        yield "under", from_finite & for_all_inputs(lambda x: ~_is_tiny(x)) & _is_tiny(out)
    yield "invalid", is_nan & for_all_inputs(lambda x: ~apply("isnan", x))


def _of_integers(name: str, inputs: Sequence[Node], out: Node) -> Iterator[tuple[str, Node]]:
    if _POLES.get(name) == 1:
        yield "divide", inputs[1].equals(0)
    elif name == "cast" and out.dtype.kind != "b":
        yield "invalid", ~apply("isfinite", inputs[0])


def _is_tiny(x: Node) -> Node:
    """Zero or subnormal. The float32 that stands in for bfloat16 has the same range."""
    dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(np.float32)
    return abs(x) < float(np.finfo(dtype).smallest_normal)
