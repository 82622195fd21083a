"""Who is calling, and the certificates that the server presents and accepts."""

import hashlib
import hmac
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from gradwire_proto import pem, text
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.cache import ANONYMOUS
from gradwire_server.config import Config, ConfigError


class Authenticator:
    def __init__(self, config: Config) -> None:
        self._tokens = _read_tokens(config.token_file) if config.token_file else {}
        self._mutual_tls = config.tls_client_ca is not None

    def identify(self, context: Any) -> str:
        """A name for the client that is safe to log: its token's, else its certificate's, else its connection's."""
        if self._tokens:
            return self._name_of_token(context.invocation_metadata())
        if self._mutual_tls:  # the handshake has checked it
            return f"certificate {hashlib.sha256(context.auth_context()['x509_pem_cert'][0]).hexdigest()[:32]}"
        return connection_name(context)

    def _name_of_token(self, metadata: Any) -> str:
        scheme, _, token = next((value for key, value in metadata if key == "authorization"), "").partition(" ")
        if scheme.lower() != "bearer":
            raise RefusalError(Cause.UNAUTHENTICATED, "this server needs a bearer token; set $GRADWIRE_TOKEN")
        # Digests all have one length, and every one is compared, so the time taken tells nothing.
        digest = _digest(token.strip())
        names = [name for known, name in self._tokens.items() if hmac.compare_digest(known, digest)]
        if not names:
            raise RefusalError(Cause.UNAUTHENTICATED, "the token is not one that this server accepts")
        return names[0]


def connection_name(context: Any) -> str:
    return ANONYMOUS + str(context.peer())


def server_credentials(config: Config) -> grpc.ServerCredentials | None:
    if config.tls_cert is None or config.tls_key is None:
        return None
    cert = _read_pem("--tls-cert", config.tls_cert, pem.certificates)
    key = _read_pem("--tls-key", config.tls_key, lambda data: pem.private_key(data, cert))
    authority = _read_pem("--tls-client-ca", config.tls_client_ca, pem.certificates) if config.tls_client_ca else None
    return grpc.ssl_server_credentials([(key, cert)], authority, require_client_auth=authority is not None)


def _read_tokens(path: str) -> dict[bytes, str]:
    """The name of each token, by its digest."""
    tokens: dict[bytes, str] = {}
    for number, line in enumerate(text.decode(_read("--token-file", path)).splitlines(), start=1):
        if token := re.sub(r"(^|\s)#.*", "", line).strip():
            if not re.fullmatch("[!-~]+", token):
                raise ConfigError(f"--token-file: line {number} of {path} is not one token: {_fault_of(token)}")
            tokens.setdefault(_digest(token), f"token on line {number}")
    if not tokens:
        raise ConfigError(f"--token-file: {path} has no tokens; expected one on each line")
    return tokens


def _fault_of(line: str) -> str:
    """Never quotes the line, which may hold a secret."""
    if "\0" in line or "\N{REPLACEMENT CHARACTER}" in line:
        return f"it cannot be read as text; save the file as {text.ENCODINGS}"
    if " " in line or "\t" in line:
        return "it has a space, and a comment must start with #"
    return "it has a character that is not printable ASCII, perhaps an invisible one"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read_pem(flag: str, path: str, checked: Callable[[bytes], bytes]) -> bytes:
    try:
        return checked(_read(flag, path))
    except ValueError as error:
        raise ConfigError(f"{flag}: cannot use {path}: {error}") from None


def _read(flag: str, path: str) -> bytes:
    if "-----BEGIN" in path or "\n" in path:
        raise ConfigError(f"{flag}: expected the name of a file, and not its text")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        # The value may be the secret itself, given by mistake.
        is_file_name = flag not in ("--token-file", "--tls-key") or re.search(r"^\.*/|\.(txt|pem|key)$", path)
        raise ConfigError(f"{flag}: cannot read {path if is_file_name else 'the file'}: {error.strerror}") from None
