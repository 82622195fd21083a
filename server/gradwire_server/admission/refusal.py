"""The ways in which a whole RPC fails."""

import enum


class Cause(enum.StrEnum):
    MALFORMED = "malformed"
    UNKNOWN_FIELD = "unknown_field"
    NOT_SHARED = "not_shared"
    TOO_LARGE = "too_large"
    UNAUTHENTICATED = "unauthenticated"
    OVERLOADED = "overloaded"
    STALLED = "stalled"
    STOPPING = "stopping"
    INTERNAL = "internal"


class RefusalError(Exception):
    """Ends the RPC. The client is sent the message."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
