"""Where a client connects, and how."""

import numbers
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from gradwire_proto import pem
from gradwire_proto.errors import InvalidArgumentError

_DEFAULT_PORT = 50051
# gRPC's deadlines overflow on infinity, and no job waits three years.
_FOREVER = 1e8

_Pem = str | os.PathLike[str] | bytes


@dataclass(frozen=True, kw_only=True, repr=False)
class TLS:
    """Certificates for a connection, each a PEM file's path, or its text as str or bytes.

    `ca` takes the place of the public authorities. `cert` and `key` identify the client, for mutual TLS.
    """

    ca: _Pem | None = None
    cert: _Pem | None = None
    key: _Pem | None = None

    def __repr__(self) -> str:
        """Any of them might hold the key, by mistake."""
        return f"TLS({', '.join(f'{name}=...' for name, value in vars(self).items() if value is not None)})"

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS: cert and key must be given together")


@dataclass(frozen=True)
class Settings:
    addresses: tuple[str, ...]
    token: str | None = field(repr=False)
    tls: TLS | None

    @classmethod
    def of(cls, address: str | int | Sequence[str] | None, token: str | None, tls: TLS | bool | None) -> "Settings":
        if address is None:
            address = os.environ.get("GRADWIRE_ADDRESS", "").strip() or f"localhost:{_DEFAULT_PORT}"
        addresses = str(address).split(",") if type(address) is int or isinstance(address, str) else address
        if not isinstance(addresses, Sequence) or not addresses:
            raise InvalidArgumentError(f"Client: address is {address!r}; expected 'host:port' or a list of them")
        token = (os.environ.get("GRADWIRE_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch("[ -~]*", token):
            raise InvalidArgumentError("Client: token must be printable ASCII")
        if not isinstance(tls, TLS | bool | None):
            raise InvalidArgumentError(f"Client: tls is a {type(tls).__name__}; expected True or gradwire.TLS(...)")
        return cls(tuple(map(_address, addresses)), token or None, TLS() if tls is True else tls or None)

    def __str__(self) -> str:
        return ", ".join(self.addresses)

    def credentials(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        ca, cert = (_read_pem(self.tls, name, pem.certificates) for name in ("ca", "cert"))
        key = _read_pem(self.tls, "key", lambda data: pem.private_key(data, cert or b""))
        return grpc.ssl_channel_credentials(ca, key, cert)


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
    if not match:
        raise InvalidArgumentError(f"Client: address is {text!r}; expected 'host:port', such as 'localhost:50051'")
    host, port = ("localhost", match[2]) if match[2].isdigit() and not match[3] else (match[2], match[3])
    if int(port or 0) > 65535:
        raise InvalidArgumentError(f"Client: address is {text!r}; expected 'host:port', with a port of at most 65535")
    return f"{match[1] or ''}{host if host.startswith('[') else host.lower()}:{port or _DEFAULT_PORT}"


def _read_pem(tls: TLS, name: str, checked: Callable[[bytes], bytes]) -> bytes | None:
    """Errors quote only a file's name: what was taken for a path may be a key that has lost its first line."""
    source: _Pem | None = getattr(tls, name)
    if source is None:
        return None
    source = source.strip() if isinstance(source, str) else source
    try:
        if isinstance(source, str) and "-----BEGIN" in source:
            return checked(source.encode())
        return checked(source if isinstance(source, bytes) else Path(source).read_bytes())
    except OSError as error:
        is_file_name = re.fullmatch(r".*\.\w{1,8}|.{1,60}", str(source))  # a key is longer, and has no dots
        cause = f"{error.strerror}: {str(source)!r}" if is_file_name else error.strerror
        raise InvalidArgumentError(f"TLS: cannot read {name}: {cause}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"TLS: cannot use {name}: {error}") from None
