"""Checks certificates and keys, of which gRPC would only say that it cannot connect or listen.

Each check raises a ValueError that names the cause, and never quotes what it was given.
"""

import contextlib
import os
import ssl
from collections.abc import Iterator

from gradwire_proto import text

KEY_TYPES = "gRPC takes only keys of plain RSA, P-256 and P-384"
_BEGIN = b"-----BEGIN"
_DER_SEQUENCE = b"\x30"  # the first byte of a certificate or a key in binary form


def certificates(data: bytes) -> bytes:
    data = _as_pem(data)
    if b"CERTIFICATE-----" not in data:
        raise ValueError(
            "it holds a private key, and no certificate" if b"PRIVATE KEY" in data else "it has no certificate"
        )
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=data.decode("ascii"))
    except ssl.SSLError:
        raise ValueError("a certificate in it is damaged; check its line breaks") from None
    return data


def private_key(data: bytes, certificate: bytes) -> bytes:
    data = _as_pem(data)
    if b"PRIVATE KEY-----" not in data:
        raise ValueError(
            "it holds a certificate, and no private key" if b"CERTIFICATE" in data else "it has no private key"
        )
    if b"ENCRYPTED" in data:
        raise ValueError("it is encrypted; decrypt it with `openssl pkey`")
    if os.name == "posix":
        _check_pair(certificate, data)
    return data


def _check_pair(certificate: bytes, key: bytes) -> None:
    with _as_file(certificate) as certificate_file, _as_file(key) as key_file:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_ciphers("ALL:@SECLEVEL=0")  # it makes no connection, and only checks that the two match
        try:
            context.load_cert_chain(certificate_file, key_file, password="")
        except OSError:  # from a pipe, Python does not say which
            raise ValueError("it is not the key of this certificate, or is damaged") from None


def _as_pem(data: bytes) -> bytes:
    # PEM is ASCII. Anything else is a comment, or the byte order mark of a file that was joined to another.
    lines = text.decode(data).encode("ascii", "ignore").splitlines()
    if blocks := sum(line.count(_BEGIN) for line in lines):
        if blocks < data.replace(b"\0", b"").count(_BEGIN):  # as after PowerShell's >>, and the rest would be lost
            raise ValueError("it is partly UTF-16 and partly not; save it as UTF-8")
        return b"".join([line.strip() + b"\n" for line in lines])
    if data.startswith(_DER_SEQUENCE):
        raise ValueError("it looks like DER; convert it to PEM, as with `openssl x509 -inform der`")
    raise ValueError(f"it is not PEM, which has a line that starts with -----BEGIN, and is saved as {text.ENCODINGS}")


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """Python checks a key only from a file, and a pipe keeps it off the disk."""
    reading, writing = os.pipe()
    try:
        os.set_blocking(writing, False)
        with contextlib.closing(os.fdopen(writing, "wb", buffering=0)) as pipe:
            pipe.write(data)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
