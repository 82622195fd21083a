"""The server's settings, from flags and GRADWIRE_* variables."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradwire_proto import __version__
from gradwire_server.host import usable_memory

MAX_MESSAGE_BYTES = 64 << 20

_UNITS = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for binary in ("", "i")
}


def _half_of_memory() -> int:
    return usable_memory() // 2


@dataclass(frozen=True)
class Config:
    listen: str = "127.0.0.1:50051"
    device: str = "auto"
    max_call_bytes: int = field(default_factory=_half_of_memory)
    max_queued_bytes: int = field(default_factory=_half_of_memory)
    log_level: str = "info"


def parse_config(arguments: Sequence[str] | None = None) -> Config:
    parser = argparse.ArgumentParser(
        prog="gradwire-server",
        description="Serve gradients over gRPC.",
        epilog="Each option can also be set by a variable: GRADWIRE_LISTEN for --listen, and so on.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def option(name: str, parse: Callable[[str], object], metavar: str, text: str) -> None:
        variable = os.environ.get("GRADWIRE_" + name.upper().replace("-", "_"))
        parser.add_argument(f"--{name}", type=parse, metavar=metavar, help=text, default=variable or None)

    option("listen", _address, "HOST:PORT", f"where to listen; port 0 takes a free one (default {Config.listen})")
    option("device", parse_device, "auto|cpu|cuda[:N]", "auto takes the first GPU if it works (default auto)")
    option("max-call-bytes", _size, "SIZE", "memory for one call, such as 8GiB (default half of all memory)")
    option("max-queued-bytes", _size, "SIZE", "memory for all large calls together (default half of all memory)")
    option("log-level", _log_level, "debug|info|warning|error", "the least that is logged (default info)")
    given = vars(parser.parse_args(arguments))
    return Config(**{name: value for name, value in given.items() if value is not None})


def parse_device(text: str) -> str:
    return _matching(r"auto|cpu|cuda(:\d+)?", text, "a device; expected auto, cpu, cuda or cuda:N")


def _log_level(text: str) -> str:
    return _matching("debug|info|warning|error", text.lower(), "a level; expected debug, info, warning or error")


def _address(text: str) -> str:
    _matching(r"(\[[^]]+\]|[^:]+):\d+", text, "an address; expected HOST:PORT, such as 0.0.0.0:50051")
    if int(text.rpartition(":")[2]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} has a port above 65535")
    return text


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *((?:[kmgt]i?)?)b?", text.strip().lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; expected bytes, or such as 512MiB or 8GB")
    return size


def _matching(pattern: str, text: str, what: str) -> str:
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
    return text
