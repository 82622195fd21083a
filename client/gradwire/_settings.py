"""Where a client connects, and how."""

import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from gradwire_proto.errors import InvalidArgumentError

_DEFAULT_PORT = 50051
# gRPC's deadlines overflow on infinity, and no job waits three years.
_FOREVER = 1e8

_Pem = str | os.PathLike[str] | bytes


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Certificates for a connection, each a PEM file's path or its bytes.

    `ca` takes the place of the public authorities. `cert` and `key` identify the client, for mutual TLS.
    """

    ca: _Pem | None = None
    cert: _Pem | None = None
    key: _Pem | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS: cert and key must be given together")


@dataclass(frozen=True)
class Settings:
    addresses: tuple[str, ...]
    token: str | None = field(repr=False)
    tls: TLS | None

    @classmethod
    def of(cls, address: str | Sequence[str] | None, token: str | None, tls: TLS | bool | None) -> "Settings":
        if address is None:
            address = os.environ.get("GRADWIRE_ADDRESS") or f"localhost:{_DEFAULT_PORT}"
        addresses = address.split(",") if isinstance(address, str) else address
        if not isinstance(addresses, Sequence) or not addresses:
            raise InvalidArgumentError(f"Client: address is {address!r}; expected 'host:port' or a list of them")
        token = (os.environ.get("GRADWIRE_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch("[ -~]*", token):
            raise InvalidArgumentError("Client: token must be printable ASCII")
        if not isinstance(tls, TLS | bool | None):
            raise InvalidArgumentError(f"Client: tls is {tls!r}; expected True or gradwire.TLS(...)")
        return cls(tuple(map(_address, addresses)), token or None, TLS() if tls is True else tls or None)

    def __str__(self) -> str:
        return ", ".join(self.addresses)

    def credentials(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        return grpc.ssl_channel_credentials(*(_read_pem(self.tls, name) for name in ("ca", "key", "cert")))


def is_loopback(address: str) -> bool:
    return address.removeprefix("dns://").startswith(("localhost:", "127.", "[::1]:"))


def seconds(name: str, value: float | None) -> float:
    if value is None:
        return _FOREVER
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InvalidArgumentError(f"Client: {name} is {value!r}; expected a positive number of seconds")
    return min(float(value), _FOREVER)


def _address(text: object) -> str:
    pattern = r"(?:dns:///|(dns://[^/\s]+/))?(\[[^]]+\]|[\w.-]+)(?::(\d+))?"
    match = re.fullmatch(pattern, text.strip()) if isinstance(text, str) else None
    if not match or int(match[3] or 0) > 65535:
        raise InvalidArgumentError(f"Client: address is {text!r}; expected 'host:port', such as 'localhost:50051'")
    return f"{match[1] or ''}{match[2]}:{match[3] or _DEFAULT_PORT}"


def _read_pem(tls: TLS, name: str) -> bytes | None:
    source: _Pem | None = getattr(tls, name)
    try:
        return source if source is None or isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"TLS: cannot read {name}: {error}") from None
