"""What both sides must agree on to pass tensors through a file in memory. service.proto says how that is done."""

import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

SECRET_BYTES = 16

_ALIGNMENT = 64


@functools.cache
def host_key() -> bytes:
    """Equal for the processes that can open one another's files by number. It is empty where there is no /proc."""
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    except OSError:
        return b""
    return hashlib.sha256(f"{boot} {namespace} {os.geteuid()}".encode()).digest()


def file_name(secret: bytes) -> str:
    return f"gradwire-{secret.hex()}"


def starts(sizes: Iterable[int]) -> list[int]:
    """Where each of some tensors starts, and then the room that they all take."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return offsets
