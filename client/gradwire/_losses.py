"""From a loss and its arguments to the request for its value and gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire._arguments import as_array, flag, integers
from gradwire._held import Held
from gradwire._request import Request
from gradwire._signatures import TraceCache, is_float, signature_of
from gradwire._trace.places import UntraceableError
from gradwire._trace.trace import Trace, Traced
from gradwire._trace.tracer import Tracer, is_number, lift
from gradwire_graph.loss import OP
from gradwire_proto.dtypes import INEXACT, REAL, Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# A call's arguments, by position or by keyword.
_Arguments = Mapping[int | str, Any]


class _Argument(NamedTuple):
    """The source of an input that each call fills anew."""

    key: int | str


class Loss:
    """Called with a client and the function's arguments, it gives their request."""

    def __init__(
        self, function: Callable[..., Any], argnums: int | Sequence[int], *, with_value: bool, retrace: bool = True
    ) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"{OP}: fn is {function!r}; expected a function")
        self._function = function
        self._argnums = integers(OP, "argnums", argnums)
        self._several = np.ndim(argnums) > 0
        self._with_value = with_value
        self._traces = None if flag(OP, "retrace", retrace) else TraceCache()
        self.__name__ = f"{'value_and_grad' if with_value else 'grad'} of {getattr(function, '__name__', 'a loss')}"

    def __call__(self, client: Any, /, *args: Any, **kwargs: Any) -> Request:
        count = len(args)
        wanted = [index % count for index in self._argnums if -count <= index < count]
        if len(wanted) < len(self._argnums):
            raise InvalidArgumentError(f"{OP}: argnums is {self._argnums}, but {count} arguments are positional")
        arguments: dict[int | str, Any] = dict(enumerate(args), **kwargs)
        # The arguments that are inputs of their own, even if the same array also comes in another way.
        inputs: dict[int | str, Array | Held] = {index: _variable(index, args[index]) for index in wanted}
        variables = list(dict.fromkeys(wanted))

        if self._traces is None:
            inputs = {key: value if isinstance(value, Held) else np.array(value) for key, value in inputs.items()}
            traced = self._trace(client, arguments, inputs, variables)
        else:
            for key, value in arguments.items():
                if key not in inputs and (_is_array(value) or is_float(value)):
                    inputs[key] = value if isinstance(value, Held) else as_array(OP, "an argument", value)
            signature = signature_of(arguments, inputs)
            traced = self._traces.get(signature) or self._traces.put(
                signature, self._trace(client, arguments, inputs, variables)
            )

        arrays, held = {}, {}
        for name, source in zip(traced.plan.read, traced.sources, strict=True):
            value = inputs[source.key] if type(source) is _Argument else source
            if isinstance(value, Held):
                held[name], value = value, value._array()
            arrays[name] = value
        # For each gradient asked for: where it is among the results, and whether its argument was a scalar.
        picks = [(1 + variables.index(index), _is_scalar(args[index])) for index in wanted]
        finish = functools.partial(self._shaped, picks)
        return Request(traced.plan, arrays, held, places=traced.places, finish=finish, copied=self._traces is None)

    def _trace(self, client: Any, arguments: _Arguments, inputs: _Arguments, variables: list[int]) -> Traced:
        trace = Trace(lambda steps: client and client._step_limit(steps))
        try:
            with trace.active():
                tracers = {
                    key: Tracer(
                        trace.input(Spec(value.shape, value.dtype), _Argument(key)),
                        weak=is_number(arguments[key]),
                        array=not _is_scalar(arguments[key]),
                    )
                    for key, value in inputs.items()
                }
                loss = self._loss({key: tracers[key] if key in tracers else _datum(a) for key, a in arguments.items()})
            return trace.finish(loss._node, [tracers[index]._node for index in variables])
        finally:
            trace.close()

    def _loss(self, arguments: _Arguments) -> Tracer:
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        try:
            result = self._function(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})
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
        gradients = [results[place][()] if scalar else results[place] for place, scalar in picks]
        gradient = tuple(gradients) if self._several else gradients[0]
        return (results[0][()], gradient) if self._with_value else gradient


def _variable(index: int, argument: Any) -> Array | Held:
    if isinstance(argument, np.matrix):
        raise InvalidArgumentError(f"{OP}: argument {index} is an np.matrix, which has rules of its own; use an array")
    source = argument if isinstance(argument, Held) else as_array(OP, f"argument {index}", argument)
    if source.dtype not in INEXACT:
        raise InvalidArgumentError(
            f"{OP}: argument {index} has dtype {source.dtype}, which has no gradient; cast it to float32 or float64"
        )
    return source


def _is_scalar(argument: Any) -> bool:
    return type(argument) is not np.ndarray and np.isscalar(argument)


def _is_array(argument: Any) -> bool:
    if type(argument) is np.ndarray:
        return argument.ndim > 0 and argument.dtype.kind not in "OSU"
    return isinstance(argument, Held)


def _datum(argument: Any) -> Any:
    """Arrays are traced, so that the work on them is the server's. Anything else may steer the function."""
    return lift(argument) if _is_array(argument) else argument
