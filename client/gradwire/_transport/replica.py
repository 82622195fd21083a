"""One address of a server: the channels to it, and what this client knows of it."""

import contextlib
import math
import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from gradwire._held.ledger import RemoteResults
from gradwire._transport.settings import is_loopback
from gradwire._transport.stream import PackStream, Stream
from gradwire_proto import shared_memory
from gradwire_proto.chunks import CHUNK_BYTES
from gradwire_proto.v1 import service_pb2

_SERVICE = "/gradwire.v1.GradientService/"
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_SILENCE_MS, _SLOW_PING_MS = 5000, 60_000
# An address may stand for several servers. One of them counts as gone once another has answered so often in its place.
MAX_STRAYS = 16

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Lets the next chunks arrive while one is being copied.
    ("grpc.http2.lookahead_bytes", 4 * CHUNK_BYTES),
    # A name with several records is several replicas.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long a connection may take to open.
    ("grpc.min_reconnect_backoff_ms", _SILENCE_MS),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # While a call is in progress, pings find a server that has frozen or vanished. A busy one still answers them.
    ("grpc.keepalive_time_ms", _SILENCE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # Retries are ours: gRPC's stop at 256 KiB, and never cover a stream.
    ("grpc.enable_retries", 0),
    # The process-wide pool would hand a forked child its parent's connections.
    ("grpc.use_local_subchannel_pool", 1),
]


class Replica:
    """One address. Its RPCs take and give bytes."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.address = address
        self.up = False
        self.went_down = 0.0
        self.trouble = "no answer"
        self.probe: Any = None
        self.probes = 0
        self.next_probe = 0.0
        self.stream: Stream | None = None  # while no call is using it
        self.pack_streams: list[PackStream] = []  # likewise
        self.no_stream_until = 0.0
        self.slow_until = 0.0
        self.claims: dict[bytes, int] = {}  # the size of each array that it may be holding for this client
        self.has: set[bytes] = set()  # those that it had when last asked
        self.results = RemoteResults()
        self.room = math.inf  # for held arrays
        self.load = 0.0  # as it last reported
        self.is_on_this_host = False
        self.no_sharing_until = 0.0
        self._credentials = credentials
        self.open()

    def open(self) -> None:
        """Earlier channels are left to the RPCs that are still on them."""
        self.opened = time.monotonic()
        # Chunks have a connection of their own, so that small calls never queue behind them.
        ping_ms = _SLOW_PING_MS if self.opened < self.slow_until else _SILENCE_MS
        self.channels = [_channel(self.address, self._credentials, ping_ms) for _ in range(2)]
        self.compute: Any = self.channels[0].unary_unary(_SERVICE + "Compute")
        self.describe: Any = self.channels[0].unary_unary(_SERVICE + "Describe")
        # A proxy may take the two connections to different servers.
        self.releases: list[Any] = [channel.unary_unary(_SERVICE + "Release") for channel in self.channels]
        self.keep: Any = self.channels[1].unary_unary(_SERVICE + "Keep")
        self.check_health: Any = self.channels[0].unary_unary(_HEALTH_CHECK)
        self.compute_large: Any = self.channels[1].stream_stream(_SERVICE + "ComputeLarge")

    def idle_pack_stream(self, timeout: float) -> PackStream | None:
        with contextlib.suppress(IndexError):  # there is none, or another thread has just taken the last
            while not (stream := self.pack_streams.pop()).suits(timeout):
                stream.end()
            return stream
        return None

    def note_description(self, reply: bytes, *, was_down: bool = False) -> None:
        with contextlib.suppress(DecodeError):  # a call will report what is wrong with this server
            description = service_pb2.DescribeResponse.FromString(reply)
            self.room, self.load = description.limits.max_held_bytes, description.usage.load
            self.is_on_this_host = bool(description.host_key) and description.host_key == shared_memory.host_key()
            # If another server at this address has answered, the one with the results may well be there still.
            if was_down and not self.results.names_in_use():
                self.note_server(description.server_id)

    def note_server(self, server_id: bytes) -> None:
        """Of the servers at this address, held results go to this one from now on."""
        self.results.server_id, self.results.has_others = server_id, False
        self.has.clear()

    @property
    def shares_memory(self) -> bool:
        return self.is_on_this_host and time.monotonic() >= self.no_sharing_until


def _channel(address: str, credentials: grpc.ChannelCredentials | None, ping_ms: int) -> grpc.Channel:
    # $http_proxy is for other hosts, and gRPC would apply it to this one too.
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(address)))]
    options += ("grpc.keepalive_timeout_ms", ping_ms), ("grpc.http2.ping_timeout_ms", ping_ms)
    target = address if address.startswith("dns://") else f"dns:///{address}"
    return grpc.secure_channel(target, credentials, options) if credentials else grpc.insecure_channel(target, options)
