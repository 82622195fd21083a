"""The server's settings, from flags and GRADWIRE_* variables."""

import argparse
import ipaddress
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire_graph.checks import MAX_RANK
from gradwire_proto import __version__
from gradwire_server.host import usable_memory

_NUMBER = r"\d+\.?\d*([eE]\+?\d+)?"
_UNITS = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for binary in ("", "i")
}


class ConfigError(Exception):
    """A setting cannot be used, for the reason given."""


@dataclass(frozen=True)
class Config:
    listen: str = "127.0.0.1:50051"
    device: str = "auto"
    drain_seconds: float = 60.0
    connection_seconds: float = 120.0
    cache_dir: str | None = None
    shared_memory: bool = True

    token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    allow_anonymous: bool = False

    max_call_bytes: int = field(default_factory=lambda: usable_memory() // 2)
    max_queued_bytes: int = field(default_factory=lambda: usable_memory() // 2)
    max_call_work: int = 10**15
    max_rank: int = MAX_RANK
    max_message_bytes: int = 64 << 20
    max_calls_per_message: int = 16384
    max_program_steps: int = 250_000
    max_held_bytes: int = field(default_factory=lambda: usable_memory() // 4)
    max_cache_bytes: int = field(default_factory=lambda: min(512 << 20, usable_memory() // 8))
    hold_seconds: float = 3600.0
    max_waiting: int = 256
    stall_seconds: float = 30.0

    health_listen: str | None = None
    metrics_listen: str | None = None
    log_level: str = "info"
    log_format: str = "text"

    @property
    def code_cache_bytes(self) -> int:
        """The back end's share of the cache, for kernels that several programs may use."""
        return self.max_cache_bytes // 4

    @property
    def program_cache_bytes(self) -> int:
        return self.max_cache_bytes - self.code_cache_bytes


def parse_config(arguments: Sequence[str] | None = None) -> Config:
    parser = argparse.ArgumentParser(
        prog="gradwire-server",
        description="Serve gradients over gRPC.",
        epilog="Each option can also be set by a variable: GRADWIRE_LISTEN for --listen, and so on.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    group = parser.add_argument_group("serving")

    def option(name: str, parse: Callable[[str], object], metavar: str, text: str, **more: Any) -> None:
        attribute = name.replace("-", "_")
        if (default := getattr(Config, attribute, None)) is True:
            text += " (default yes)"
        elif default:
            text += f" (default {default if isinstance(default, str) else f'{default:.10g}'})"
        variable = os.environ.get(f"GRADWIRE_{attribute.upper()}", "").strip() or None
        group.add_argument(
            f"--{name}", type=lambda value: parse(value.strip()), metavar=metavar, help=text, default=variable, **more
        )

    option("listen", _address, "HOST:PORT", "where to listen; port 0 takes a free one")
    option("device", parse_device, "auto|cpu|cuda[:N]", "auto takes the first GPU if it works")
    option("drain-seconds", _seconds, "S", "how long admitted calls may take after SIGTERM")
    option("connection-seconds", _seconds, "S", "how often clients must reconnect, and so look for new replicas")
    option("cache-dir", str, "DIRECTORY", "keep machine code here for the next start; it may be deleted at any time")
    option("shared-memory", _truth, "yes|no", "let this user's clients on this host pass large tensors through memory")

    group = parser.add_argument_group("security")
    option("token-file", str, "FILE", "accept only these bearer tokens, one on each line")
    option("tls-cert", str, "FILE", "speak TLS, with this PEM certificate chain")
    option("tls-key", str, "FILE", "the key of --tls-cert")
    option("tls-client-ca", str, "FILE", "accept only clients with a certificate from this authority")
    option("allow-anonymous", _truth, "yes|no", "serve anyone who can reach the port", nargs="?", const=True)

    group = parser.add_argument_group("limits")
    option("max-call-bytes", _size, "SIZE", "memory for one call, such as 8GiB (default half of all memory)")
    option("max-queued-bytes", _size, "SIZE", "memory for all calls together (default half of all memory)")
    option("max-call-work", _within(_count, 1, 2**63 - 1), "N", "float32 operations for one call")
    option("max-rank", _within(_count, 2, MAX_RANK), "N", "dimensions of a tensor")
    # The Python client needs at least these two minimums.
    option("max-message-bytes", _within(_size, 4 << 20, 1 << 30), "SIZE", "one gRPC message")
    option("max-calls-per-message", _within(_count, 256, 1 << 20), "N", "calls in one Compute")
    option("max-program-steps", _within(_count, 1, 1 << 20), "N", "steps, and likewise inputs, of a program")
    option("max-held-bytes", _size, "SIZE", "memory for held arrays and results (default a quarter of all memory)")
    option("max-cache-bytes", _size, "SIZE", "memory for programs (default 512MiB, or an eighth of all memory)")
    option("hold-seconds", _seconds, "S", "how long an array or a compiled loss is kept after its last use")
    option("max-waiting", _within(_count, 1, 1 << 20), "N", "RPCs of one client that may wait for memory")
    option("stall-seconds", _seconds, "S", "how long a client may take to send or read a MiB")

    group = parser.add_argument_group("monitoring")
    option("health-listen", _address, "HOST:PORT", "also serve gRPC health here, without TLS")
    option("metrics-listen", _address, "HOST:PORT", "serve Prometheus metrics here")
    option("log-level", _one_of("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error")
    option("log-format", _one_of("text", "json"), "text|json", "the form of a log line")

    given = vars(parser.parse_args(arguments))
    config = Config(**{name: value for name, value in given.items() if value is not None})
    if problem := _conflict(config):
        parser.error(problem)
    return config


def _conflict(config: Config) -> str | None:
    if "" in (config.token_file, config.tls_cert, config.tls_key, config.tls_client_ca):
        return "a file's name is empty"
    if (config.tls_cert is None) != (config.tls_key is None):
        return "--tls-cert and --tls-key must be given together"
    if config.tls_client_ca and not config.tls_cert:
        return "--tls-client-ca needs --tls-cert and --tls-key"
    if not (_is_loopback(config.listen) or config.token_file or config.tls_client_ca or config.allow_anonymous):
        return (
            f"anyone who can reach {config.listen} could use this server; "
            "give --token-file or --tls-client-ca, or else --allow-anonymous"
        )
    return None


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_device(text: str) -> str:
    return _matching(r"auto|cpu|cuda(:\d+)?", text.strip().lower(), "a device; expected auto, cpu, cuda or cuda:N")


def _one_of(*words: str) -> Callable[[str], str]:
    return lambda text: _matching("|".join(words), text.lower(), f"one of {', '.join(words)}")


def _truth(text: str) -> bool:
    return _one_of("yes", "true", "1", "no", "false", "0")(text) in ("yes", "true", "1")


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(_matching(_NUMBER, text, "a number of seconds"))) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def _count(text: str) -> int:
    return int(min(float(_matching(_NUMBER, text, "a number")), 2**63))


def _within(parse: Callable[[str], int], least: int, most: int) -> Callable[[str], int]:
    def checked(text: str) -> int:
        if not least <= (value := parse(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not between {least:,} and {most:,}")
        return value

    return checked


def _address(text: str) -> str:
    text = f"127.0.0.1:{text}" if text.isdigit() else text
    _matching(r"(\[[^]]+\]|[^:]+):\d+", text, "an address; expected HOST:PORT, such as 0.0.0.0:50051")
    if int(text.rpartition(":")[2]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} has a port above 65535")
    return text


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *((?:[kmgt]i?)?)b?", text.lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; expected bytes, or such as 512MiB or 8GB")
    return min(size, 2**62)


def _matching(pattern: str, text: str, what: str) -> str:
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
    return text
