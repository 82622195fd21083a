"""Machine code on disk, for the next start. A directory that is absent, damaged or read-only only costs time."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

_log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 30
_BLOCK_BYTES = 4096  # the least that a file takes
_CHECKSUM_BYTES = 32

hits = 0
_directory: Path | None = None
_bytes_until_pruning = 0


def use_directory(path: str | None) -> None:
    """For the whole process, as LLVM and NVRTC are."""
    global _directory
    _directory = Path(path).expanduser() if path else None
    if _directory:
        with contextlib.suppress(OSError):
            _directory.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(_directory, os.W_OK):
            _log.info("cannot write to --cache-dir %s, so new machine code will not be kept", _directory)


def cached(inputs: Sequence[str], compile_code: Callable[[], bytes]) -> bytes:
    """`inputs` must be all that the code depends on: its source, the compiler's release and the options."""
    global hits
    if _directory is None:
        return compile_code()
    key = hashlib.sha256("\0".join(inputs).encode()).digest()
    file = _directory / f"{key.hex()}.gradwire"
    if code := _read(file, key):
        hits += 1
        return code
    code = compile_code()
    with contextlib.suppress(OSError):
        _make_room(_directory, len(code))
        file.write_bytes(_checksum(key, code) + code)  # a reader that comes midway finds it damaged
    return code


def _read(file: Path, key: bytes) -> bytes | None:
    data = b""
    with contextlib.suppress(OSError):
        data = file.read_bytes()
        file.touch()
    code = data[_CHECKSUM_BYTES:]
    return code if data[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


def _make_room(directory: Path, nbytes: int) -> None:
    """Now and then, drops the files that were used least recently. It leaves room for those to come until next time."""
    global _bytes_until_pruning
    _bytes_until_pruning -= nbytes + _BLOCK_BYTES
    if _bytes_until_pruning > 0:
        return
    _bytes_until_pruning = _MAX_BYTES // 8
    room = _MAX_BYTES - _bytes_until_pruning - nbytes
    for file in sorted(directory.glob("*.gradwire"), key=os.path.getmtime, reverse=True):
        if (room := room - file.stat().st_size - _BLOCK_BYTES) < 0:
            file.unlink()
