"""Calls of a function that is traced each time, and again if the server reports an error for one of its handlers."""

import contextvars
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from gradwire._calls.explain import Explanation, explain
from gradwire._calls.future import CallFuture, settle
from gradwire._calls.method import BoundMethod
from gradwire._calls.request import Request
from gradwire._functions.arguments import is_array
from gradwire._functions.function import TracedFunction
from gradwire._trace.bytecode.names import Use
from gradwire._trace.recorder.handlers import Handlers
from gradwire._trace.state.retraces import SurplusChanges
from gradwire._trace.state.snapshot import Roots, Snapshot
from gradwire._trace.trees import flatten
from gradwire_proto.errors import GradwireError

_Result = TypeVar("_Result")


def bound(client: Any, function: TracedFunction) -> BoundMethod[..., Any]:
    """Without `retrace` one trace serves many values, so the caller gets every error."""
    return RetracedMethod(client, function) if function.retraces else BoundMethod(client, function)


class RetracedMethod(BoundMethod[..., Any]):
    _build: TracedFunction

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attempts = _Attempts(self._build, args, kwargs)
        return attempts.first_result(lambda: self._client._call(attempts.request(self._client)))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        attempts = _Attempts(self._build, args, kwargs)
        return attempts.first_result(lambda: explain(self.__name__, self._client, attempts.request))

    def _start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> CallFuture:
        attempts = _Attempts(self._build, args, kwargs)
        request = attempts.request(self._client)
        if not attempts.handlers.has_sites:
            return self._client._submit(request)
        return _InBackground(self._client, attempts, request).call


class _Attempts:
    def __init__(self, function: TracedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.handlers = Handlers(SurplusChanges(functools.partial(_roots, function, args, kwargs)))
        self._places: Sequence[object] = ()  # of the latest request's steps

    def request(self, client: Any) -> Request:
        self._places = ()
        request = self.handlers.traced(lambda: self.function(client, *self.args, **self.kwargs))
        self._places = request.places
        return request

    def goes_on_after(self, error: BaseException | None) -> bool:
        return self.handlers.take(error, self._places)

    def first_result(self, attempt: Callable[[], _Result]) -> _Result:
        while True:
            try:
                return attempt()
            except GradwireError as error:
                if not self.goes_on_after(error):
                    raise


class _InBackground:
    """The attempts behind one future. Each after the first is traced by the thread that has ended the one before."""

    def __init__(self, client: Any, attempts: _Attempts, request: Request) -> None:
        # The caller does not wait, so it may change its arrays and its context before the next trace.
        attempts.args = [*map(_copied, attempts.args)]
        attempts.kwargs = {key: _copied(value) for key, value in attempts.kwargs.items()}
        self._client, self._attempts, self._context = client, attempts, contextvars.copy_context()
        self._errstate = np.geterr()  # NumPy 1 keeps it for each thread
        self._state = self._snapshot()
        self._current: CallFuture = client._submit(request)
        self.call = CallFuture(request, b"", time.monotonic(), client._timeouts, lambda _: None)
        self.call.add_done_callback(lambda _: self._current.cancel())
        self._current.add_done_callback(self._ended)

    def _snapshot(self) -> Snapshot:
        return Snapshot(_roots(self._attempts.function, self._attempts.args, self._attempts.kwargs), Use.READ)

    def _ended(self, attempt: Future[Any]) -> None:
        if attempt.cancelled():
            self.call.cancel()
        elif not self._attempts.goes_on_after(error := attempt.exception()):
            settle([(self.call, error or attempt.result())])
        else:
            try:
                self._current = self._context.run(self._next_attempt)
            except BaseException as raised:  # the function's own errors too, since no caller is here to get them
                settle([(self.call, raised)])
                return
            if self.call.ended:
                self._current.cancel()
            self._current.add_done_callback(self._ended)

    def _next_attempt(self) -> CallFuture:
        if changed := next((each for each in self._state.changes() if each.is_users_data), None):
            raise self._attempts.handlers.refusal(
                f"The function's handler did not get this error, since {changed.path} has changed while the call was "
                "in progress. Pass it to the function as an argument."
            )
        with np.errstate(**self._errstate):
            request = self._attempts.request(self._client)
        self._state = self._snapshot()
        return self._client._submit(request)  # type: ignore[no-any-return]


def _roots(function: TracedFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Roots:
    """An array argument is traced, so the function cannot change it."""
    others = [("an argument", x) for x in (*args, *kwargs.values()) if not is_array(x)]
    return [("the function", function.function), *others]


def _copied(argument: Any) -> Any:
    leaves, structure = flatten(argument)
    if np.ndarray not in map(type, leaves):
        return argument
    return structure.build([leaf.copy(order="K") if type(leaf) is np.ndarray else leaf for leaf in leaves])
