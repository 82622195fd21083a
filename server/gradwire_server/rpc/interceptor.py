"""What every RPC passes through: authentication on the way in, and on the way out a status for any failure."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.rpc.auth import Authenticator, connection_name
from gradwire_server.rpc.intake import Context

# Takes the context and the client's name. It reads its own messages, so we authenticate before reading any.
Method = Callable[[Context, str], Awaitable[bytes | None]]

_log = logging.getLogger(__name__)

_CODES = {
    Cause.MALFORMED: grpc.StatusCode.INVALID_ARGUMENT,
    Cause.UNKNOWN_FIELD: grpc.StatusCode.UNIMPLEMENTED,
    Cause.NOT_SHARED: grpc.StatusCode.UNIMPLEMENTED,
    Cause.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Cause.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Cause.OVERLOADED: grpc.StatusCode.UNAVAILABLE,
    Cause.STALLED: grpc.StatusCode.UNAVAILABLE,
    Cause.STOPPING: grpc.StatusCode.UNAVAILABLE,
    Cause.INTERNAL: grpc.StatusCode.INTERNAL,
}
# gRPC's own way to say "alive, but wait before you retry".
_PUSHBACK = (("grpc-retry-pushback-ms", "50"),)
# A flood of refusals must not become a flood of lines.
_LOG_PAUSE_SECONDS = 10.0
# These are no sign of trouble. A client that cancels a call takes its shared memory away.
_NOT_LOGGED = (Cause.STOPPING, Cause.NOT_SHARED)


class Interceptor:
    def __init__(self, authenticator: Authenticator, metrics: Metrics) -> None:
        self._authenticator = authenticator
        self._metrics = metrics
        self._next_log: dict[Cause, float] = {}

    def unary(self, method: Method, *, public: bool = False) -> Any:
        """A handler for an RPC with one reply. To gRPC its requests are a stream, which is the same on the wire."""
        return grpc.stream_unary_rpc_method_handler(self._intercepted(method, public))

    def streaming(self, method: Method, *, public: bool = False) -> Any:
        return grpc.stream_stream_rpc_method_handler(self._intercepted(method, public))

    def _intercepted(self, method: Method, public: bool) -> Any:
        async def handle(_: object, context: Context) -> bytes | None:
            client = "anonymous"
            try:
                client = connection_name(context) if public else self._authenticator.identify(context)
                return await method(context, client)
            except RefusalError as error:
                cause, message = error.cause, str(error)
            except grpc.aio.InternalError:  # the client went during a write, which gRPC would log as our fault
                raise asyncio.CancelledError from None
            except grpc.aio.BaseError:  # the method has set a status itself
                raise
            except Exception:
                _log.exception("an RPC failed")
                cause, message = Cause.INTERNAL, "the server failed to handle this RPC; its log has the cause"
            # Out here the error's frames have been freed. A client that does not read can hold up its status for ever.
            self._note(cause, message, client, context)
            await context.abort(_CODES[cause], message, _PUSHBACK if cause is Cause.OVERLOADED else ())
            return None

        return handle

    def _note(self, cause: Cause, message: str, client: str, context: Context) -> None:
        self._metrics.refused(cause)
        if cause not in _NOT_LOGGED and (now := time.monotonic()) >= self._next_log.get(cause, 0):
            self._next_log[cause] = now + _LOG_PAUSE_SECONDS
            details = {"cause": cause, "client": client, "peer": context.peer()}
            _log.warning("refused an RPC: %s", message, extra={"details": details})
