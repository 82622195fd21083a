"""What the failure of an RPC means.

A status code or a trailer decides wherever there is one. But gRPC gives one code to every failure of a connection, and
only its words tell them apart, so the patterns for those are all here. If gRPC rewords a failure, its calls are still
retried. The exception is a broken stream that a proxy reports as INTERNAL, which would then reach the caller.
"""

import re
from typing import Any

import grpc

from gradwire_proto import errors

_ERRORS: dict[grpc.StatusCode, type[errors.GradwireError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: errors.InvalidArgumentError,
    grpc.StatusCode.UNIMPLEMENTED: errors.UnsupportedError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.TooLargeError,
    grpc.StatusCode.UNAUTHENTICATED: errors.AuthenticationError,
    grpc.StatusCode.PERMISSION_DENIED: errors.AuthenticationError,
}
# A server that is stopping cancels what it has not finished.
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# How gRPC words a stream that broke, as when the server behind a proxy dies.
_BROKEN = re.compile("RST_STREAM|Stream removed|GOAWAY", re.IGNORECASE)
# How it words a server that has died, and some other failures that have the same words in them.
_LOST = re.compile("Socket closed|Connection reset|Broken pipe|end of TCP|RST_STREAM|Stream removed|status: 502", re.I)
_NOT_LOST = re.compile("failed to connect|ping timeout|GOAWAY|Cancelling all calls|Channel closed", re.IGNORECASE)
_BAD_HANDSHAKE = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|verification check failed", re.IGNORECASE)


def error_for(address: str, rpc: Any) -> errors.GradwireError:
    """For a failure that another attempt would not mend."""
    kind = _ERRORS.get(rpc.code(), errors.InternalError)
    return kind(f"{address} answered {rpc.code().name}: {rpc.details()}")


def is_overloaded(rpc: Any) -> bool:
    return rpc.code() == grpc.StatusCode.UNAVAILABLE and "grpc-retry-pushback-ms" in dict(rpc.trailing_metadata() or ())


def is_transient(rpc: Any) -> bool:
    if rpc.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
        return bool(_BROKEN.search(rpc.details() or ""))
    return rpc.code() in _TRANSIENT


def is_server_lost(rpc: Any) -> bool:
    """Whether a server that had the RPC has died. One that stops in good order says so first."""
    return is_transient(rpc) and bool(_LOST.search(rpc.details())) and not _NOT_LOST.search(rpc.details())


def is_ping_timeout(rpc: Any) -> bool:
    return "ping timeout" in rpc.details()


def is_bad_handshake(details: str) -> bool:
    return bool(_BAD_HANDSHAKE.search(details))
