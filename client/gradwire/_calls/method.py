"""The descriptor that gives each op its forms: blocking, `.future`, `.aio` and `.explain`."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from gradwire._calls.explain import Explanation, explain
from gradwire._calls.future import CallFuture
from gradwire._calls.request import Request
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError

P = ParamSpec("P")
R = TypeVar("R")


class _Sender(Protocol):
    def _call(self, request: Request) -> Any: ...
    def _submit(self, request: Request) -> CallFuture: ...


class Method(Generic[P, R]):
    """Wraps a function that turns an op's arguments into a request, whose result is an R."""

    def __init__(self, build: Callable[Concatenate[Any, P], Request]) -> None:
        self._build = build
        functools.update_wrapper(self, build)  # type: ignore[arg-type]

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: _Sender, owner: type) -> "BoundMethod[P, R]": ...
    def __get__(self, client: _Sender | None, owner: type | None = None) -> "Self | BoundMethod[P, R]":
        return self if client is None else BoundMethod(client, self._build)


class BoundMethod(Generic[P, R]):
    def __init__(self, client: _Sender, build: Callable[Concatenate[Any, P], Request]) -> None:
        self._client = client
        self._build = build
        self.__name__, self.__doc__ = build.__name__, build.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._client._call(self._build(self._client, *args, **kwargs))  # type: ignore[no-any-return]

    def future(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Start the call, on a copy of its arguments. Every gradwire error comes through the future."""
        try:
            return self._start(args, kwargs)
        except GradwireError as error:
            failed: Future[R] = Future()
            failed.set_exception(error)
            return failed

    def aio(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        """As `future`, for `await`. Cancelling its task cancels the call."""
        try:
            return _Awaited(self._start(args, kwargs))
        except GradwireError as error:
            return _raising(error)

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """Make the call with profiling, and report where its time and memory went. The result is not kept."""
        return explain(self.__name__, self._client, lambda client: self._build(client, *args, **kwargs))

    def _start(self, args: Any, kwargs: Any) -> CallFuture:
        return self._client._submit(self._build(self._client, *args, **kwargs))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self._build, None)).replace(
            return_annotation=inspect.Signature.empty
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if hasattr(self._client, self.__name__):
            return getattr, (self._client, self.__name__)
        return type(self), (self._client, self._build)

    def __repr__(self) -> str:
        return f"<{self.__name__} of {self._client!r}>"


def gradient(build: Callable[Concatenate[Any, P], Request]) -> Method[P, Array]:
    return Method(build)


def pair_of_gradients(build: Callable[Concatenate[Any, P], Request]) -> Method[P, tuple[Array, Array]]:
    return Method(build)


class _Awaited(Coroutine[Any, Any, Any]):
    """A task that is cancelled before its first step runs none of a plain coroutine, which so cannot end the call."""

    __slots__ = "_call", "_waiting"

    def __init__(self, call: CallFuture) -> None:
        self._call, self._waiting = call, call.awaited()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._waiting.__await__()

    def send(self, value: Any) -> Any:
        return self._waiting.send(value)

    def throw(self, *error: Any) -> Any:
        self._call.cancel()
        return self._waiting.throw(*error)

    def close(self) -> None:
        self._call.cancel()
        self._waiting.close()


async def _raising(error: Exception) -> Any:
    raise error
