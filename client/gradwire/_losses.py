"""From a loss and its arguments to the request for its value and gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._arguments import as_array, integers
from gradwire._held import Held
from gradwire._request import Request
from gradwire._tracing.trace import Trace, UntraceableError
from gradwire._tracing.tracer import Tracer, is_number, lift
from gradwire_graph.rules.program import OP, plan_program
from gradwire_proto.dtypes import INEXACT, REAL, Array
from gradwire_proto.errors import InvalidArgumentError


class Loss:
    """Called with the function's arguments, it traces the function afresh."""

    def __init__(self, function: Callable[..., Any], argnums: int | Sequence[int], *, with_value: bool) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"{OP}: fn is {function!r}; expected a function")
        self._function = function
        self._argnums = integers(OP, "argnums", argnums)
        self._several = np.ndim(argnums) > 0
        self._with_value = with_value
        self.__name__ = f"{'value_and_grad' if with_value else 'grad'} of {getattr(function, '__name__', 'a loss')}"

    def __call__(self, client: object, /, *args: Any, **kwargs: Any) -> Request:
        if any(not -len(args) <= index < len(args) for index in self._argnums):
            raise InvalidArgumentError(f"{OP}: argnums is {self._argnums}, but {len(args)} arguments are positional")
        wanted, trace = [index % len(args) for index in self._argnums], Trace()
        with trace.active():
            variables = {index: _variable(trace, index, args[index]) for index in wanted}
            loss = self._loss([variables[i] if i in variables else _datum(a) for i, a in enumerate(args)], kwargs)
        program, sources, places = trace.finish(loss._value, [tracer._value for tracer in variables.values()])

        plan = plan_program(program)
        by_name = dict(zip(plan.specs, sources, strict=True))
        held = {name: source for name, source in by_name.items() if isinstance(source, Held)}
        arrays = by_name | {name: source._array() for name, source in held.items()}
        # For each gradient asked for: where it is among the results, and whether its argument was a scalar.
        picks = [(1 + list(variables).index(i), np.isscalar(args[i])) for i in wanted]
        return Request(plan, arrays, held=held, places=places, finish=functools.partial(self._shaped, picks))

    def _loss(self, args: list[Any], kwargs: Mapping[str, Any]) -> Tracer:
        try:
            result = self._function(*args, **{name: _datum(value) for name, value in kwargs.items()})
        except ValueError as error:
            # NumPy hides our error behind one of its own when a tracer is stored in an array.
            if isinstance(error.__cause__, UntraceableError):
                raise error.__cause__.with_traceback(error.__traceback__) from None
            raise
        loss = lift(result) if isinstance(result, Tracer | Held | np.ndarray | np.generic | float) else None
        if loss is None or loss.shape or loss.dtype not in REAL:
            got = type(result).__name__ if loss is None else f"an array of shape {loss.shape} and dtype {loss.dtype}"
            raise InvalidArgumentError(
                f"{OP}: the function returned {got}; expected a real floating-point scalar, such as np.sum(x).real"
            )
        return loss

    def _shaped(self, picks: list[tuple[int, bool]], results: Sequence[Array]) -> Any:
        gradients = tuple(results[place][()] if scalar else results[place] for place, scalar in picks)
        gradient = gradients if self._several else gradients[0]
        return (results[0][()], gradient) if self._with_value else gradient


def _variable(trace: Trace, index: int, argument: Any) -> Tracer:
    """An input of its own, even if the same array also comes in another way."""
    if isinstance(argument, np.matrix):
        raise InvalidArgumentError(f"{OP}: argument {index} is an np.matrix, which has rules of its own; use an array")
    source = argument if isinstance(argument, Held) else np.array(as_array(OP, f"argument {index}", argument))
    if source.dtype not in INEXACT:
        raise InvalidArgumentError(
            f"{OP}: argument {index} has dtype {source.dtype}, which has no gradient; cast it to float32 or float64"
        )
    return Tracer(trace.input(source), weak=is_number(argument), array=not np.isscalar(argument))


def _datum(argument: Any) -> Any:
    """Arrays are traced, so that the work on them is the server's. Anything else may steer the function."""
    traced = isinstance(argument, Held) or (
        type(argument) is np.ndarray and argument.ndim and argument.dtype.kind not in "OSU"
    )
    return lift(argument) if traced else argument
