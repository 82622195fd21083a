"""The server's life: its parts, its ports, and how it stops."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import grpc

from gradwire_proto import __version__, pem
from gradwire_server.admission.held_store import HeldStore
from gradwire_server.admission.limits import Admission
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.backends.base import Backend
from gradwire_server.cache import Cache
from gradwire_server.config import Config, ConfigError
from gradwire_server.engine.compiled import Programs
from gradwire_server.engine.engine import Engine
from gradwire_server.monitoring.metrics import Metrics
from gradwire_server.monitoring.usage import Usage
from gradwire_server.rpc.auth import Authenticator, server_credentials
from gradwire_server.rpc.intake import WINDOW_BYTES, Intake
from gradwire_server.rpc.interceptor import Interceptor
from gradwire_server.rpc.service import Service

_log = logging.getLogger(__name__)

# While calls are still running, a stopping server answers NOT_SERVING for this long before it closes its port.
_NOTICE_SECONDS = 2.0
# For the last replies to leave.
_LINGER_SECONDS = 1.0
_EXPIRY_PAUSE_SECONDS = 1.0

# Otherwise a second server would share a port without a word.
_OWN_PORT = ("grpc.so_reuseport", 0)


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
        self._credentials = server_credentials(config)
        self.admission = Admission(config)
        self.held = HeldStore(config)
        programs: Programs = Cache(config.program_cache_bytes, config.hold_seconds)
        self.engine = Engine(backend, programs, lambda: self.stop(status=1))
        self.programs = ProgramCache(config, self.engine, self.admission)
        self._usage = Usage(self.held, self.programs)
        self._metrics: Any = Metrics()
        if config.metrics_listen:
            from gradwire_server.monitoring.prometheus import Prometheus

            self._metrics = Prometheus(backend, self.admission, self._usage, lambda: not self._stopping.is_set())
        self.engine.on_launch = self._metrics.launched
        self._interceptor = Interceptor(Authenticator(config), self._metrics)

    def stop(self, status: int = 0) -> None:
        """Have `run` finish the calls that it has admitted, and return. Any thread may call this."""
        self._status = max(self._status, status)
        self._loop.call_soon_threadsafe(self._stopping.set)

    async def run(self, on_ready: Callable[[str], None]) -> int:
        config, backend, intake = self._config, self.engine.backend, Intake(self._config)
        service = Service(
            config, self.engine, self.admission, self.held, self.programs, intake, self._metrics, self._usage
        )
        server = grpc.aio.server(options=_options(config))
        server.add_generic_rpc_handlers([service.handler(self._interceptor), *self._standard_services()])
        address = _bind(server, config.listen, self._credentials)
        async with contextlib.AsyncExitStack() as side_ports:
            await self._open_side_ports(side_ports)
            await server.start()
            _log.info(
                "gradwire %s is listening on %s, with %s (%s)", __version__, address, backend.device, backend.name
            )
            on_ready(address)
            while not self._stopping.is_set():
                self.held.holdings.expire()
                self.programs.cache.expire()
                service.shared_files.expire()
                backend.trim()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _EXPIRY_PAUSE_SECONDS)
            await self._drain(server)
        return self._status

    def _standard_services(self) -> list[grpc.GenericRpcHandler]:
        """Gradients do not need them, so a checkout can serve on a host where nothing can be installed."""
        if missing := [name for name in ("grpc_health", "grpc_reflection") if not find_spec(name)]:
            _log.warning("health checks and reflection are off, since this Python lacks %s", " and ".join(missing))
            return []
        from gradwire_server.rpc.health import reflection_handler

        # Each has slots of its own, so none holds up another.
        return [self._health(self._config), reflection_handler(Intake(self._config), self._interceptor)]

    def _health(self, config: Config) -> grpc.GenericRpcHandler:
        from gradwire_server.rpc.health import Health

        return Health(Intake(config), self._stopping).handler(self._interceptor)

    async def _open_side_ports(self, stack: contextlib.AsyncExitStack) -> None:
        config = self._config
        if config.metrics_listen:
            host, _, port = config.metrics_listen.rpartition(":")
            try:
                bound = stack.enter_context(self._metrics.listening(host, int(port)))
            except OSError:
                raise _cannot_listen(config.metrics_listen) from None
            _log.info("metrics are on %s:%s", host, bound)
        if config.health_listen:
            # Probes speak no TLS, and must get through however busy the main port is.
            tiny = dataclasses.replace(config, max_message_bytes=1024)
            server = grpc.aio.server(options=[_OWN_PORT, ("grpc.max_receive_message_length", tiny.max_message_bytes)])
            server.add_generic_rpc_handlers([self._health(tiny)])
            _log.info("health is on %s", _bind(server, config.health_listen, None))
            await server.start()
            stack.push_async_callback(server.stop, 0)

    async def _drain(self, server: grpc.aio.Server) -> None:
        seconds = _LINGER_SECONDS if self._status else self._config.drain_seconds
        _log.info("stopping: admitted calls have %g s to finish", seconds)
        deadline = time.monotonic() + seconds
        self.admission.stop()
        await self._until_idle(min(deadline, time.monotonic() + _NOTICE_SECONDS))
        # This closes the port, and tells clients to go elsewhere.
        closing = asyncio.create_task(server.stop(seconds + _LINGER_SECONDS))
        await self._until_idle(deadline)
        if self.admission.busy:
            _log.warning("some calls did not finish in time; their clients will retry them")
        await asyncio.gather(closing, server.stop(_LINGER_SECONDS))
        await asyncio.to_thread(self.engine.close, _LINGER_SECONDS)

    async def _until_idle(self, deadline: float) -> None:
        while self.admission.busy and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


def _options(config: Config) -> list[tuple[str, int]]:
    return [
        _OWN_PORT,
        ("grpc.max_receive_message_length", config.max_message_bytes),
        # Lets the next chunks arrive while one is being copied. Probing would grow this without bound.
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ("grpc.http2.bdp_probe", 0),
        # Otherwise part of a burst of a few thousand RPCs is cancelled.
        ("grpc.server.max_pending_requests", 100_000),
        ("grpc.server.max_pending_requests_hard_limit", 100_000),
        # Otherwise a client's keepalive pings end its long call.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        # Our own pings find a client that has frozen or vanished, and so free what it holds.
        ("grpc.http2.max_pings_without_data", 0),
        *[
            (f"grpc.{name}_ms", _milliseconds(max(config.stall_seconds, 10)))
            for name in ("keepalive_time", "keepalive_timeout", "http2.ping_timeout")
        ],
        # A client looks a name up again only when a connection ends. Its calls in progress may still finish.
        ("grpc.max_connection_age_ms", _milliseconds(config.connection_seconds)),
    ]


def _milliseconds(seconds: float) -> int:
    return int(min(seconds * 1000, 2**31 - 1))


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise _cannot_listen(address, f"; or else {pem.KEY_TYPES}" if credentials else "") from None
    return f"{address.rpartition(':')[0]}:{port}"


def _cannot_listen(address: str, other_cause: str = "") -> ConfigError:
    return ConfigError(
        f"cannot listen on {address}: the port is in use, or the address is not this host's{other_cause}"
    )
