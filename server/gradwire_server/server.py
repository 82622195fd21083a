"""The gRPC server's life: its port, health and reflection, and how it stops."""

import asyncio
import logging
import signal
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gradwire_proto import __version__
from gradwire_proto.chunks import CHUNK_BYTES
from gradwire_server.backends.base import Backend
from gradwire_server.config import MAX_MESSAGE_BYTES, Config
from gradwire_server.engine import Engine
from gradwire_server.service import SERVICE_NAME, Service

_log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 30.0

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Lets the next chunks arrive while one is being copied.
    ("grpc.http2.lookahead_bytes", 4 * CHUNK_BYTES),
    # Otherwise a second server would share the port without a word.
    ("grpc.so_reuseport", 0),
    # Otherwise part of a burst of a few thousand RPCs is cancelled.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    # Otherwise a client's keepalive pings end its long call.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
]


class ListenError(Exception):
    pass


async def serve(config: Config, backend: Backend, on_ready: Callable[[str], None]) -> int:
    """Serve until SIGINT or SIGTERM, or until the device fails. Returns the exit status."""
    server = Server(config, backend)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    return await server.run(on_ready)


class Server:
    """Make it and run it inside an event loop."""

    def __init__(self, config: Config, backend: Backend) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        self._status = 0
        self.engine = Engine(backend, lambda: self.stop(status=1))

    def stop(self, status: int = 0) -> None:
        """Have `run` finish the calls in progress and return. Any thread may call this."""
        self._status = max(self._status, status)
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def run(self, on_ready: Callable[[str], None]) -> int:
        server = grpc.aio.server(options=_OPTIONS)
        server.add_generic_rpc_handlers([Service(self._config, self.engine).handler()])
        healthy = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        try:
            port = server.add_insecure_port(self._config.listen)
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {self._config.listen}: the port is in use, or the address is not this host's"
            ) from None

        self.engine.start()
        await server.start()
        for name in ("", SERVICE_NAME):
            await healthy.set(name, health_pb2.HealthCheckResponse.SERVING)
        address, backend = f"{self._config.listen.rpartition(':')[0]}:{port}", self.engine.backend
        _log.info("gradwire %s is listening on %s, with %s (%s)", __version__, address, backend.device, backend.name)
        on_ready(address)

        await self._stopping.wait()
        _log.info("stopping")
        await healthy.enter_graceful_shutdown()
        await server.stop(1.0 if self._status else _STOP_GRACE_SECONDS)
        await asyncio.to_thread(self.engine.close)
        return self._status
