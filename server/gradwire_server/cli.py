"""The `gradwire-server` command."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from gradwire_server import host
from gradwire_server.backends import disk_cache, open_backend
from gradwire_server.backends.base import DeviceError
from gradwire_server.config import Config, ConfigError, parse_config
from gradwire_server.monitoring import logs

_SERVER_EXTRA = ("grpc_health", "grpc_reflection", "llvmlite", "prometheus_client", "scipy", "threadpoolctl", "uvloop")


class StartError(Exception):
    """The server could not start, for a reason that its user can act on."""


def main(arguments: Sequence[str] | None = None) -> None:
    # Until it serves there is nothing to finish. As a container's first process it would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    config = parse_config(arguments)
    try:
        exit_at_once(run(config))
    except StartError as error:
        if config.log_format == "text":
            sys.exit(f"gradwire-server: {error}")
        logging.getLogger(__name__).critical("%s", error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def exit_at_once(status: int) -> NoReturn:
    """A normal exit runs the destructors of LLVM and BLAS, which crashes any thread that is still using them."""
    logging.shutdown()
    os._exit(status)


def run(config: Config, on_ready: Callable[[str], None] = lambda address: None) -> int:
    """Serve until a signal or the device's failure, and return the exit status."""
    logs.configure(config.log_level, config.log_format)
    host.keep_freed_memory()
    # A thread that compiles holds the GIL, and each call would wait 5 ms for it several times over.
    sys.setswitchinterval(0.0005)
    try:
        import uvloop

        from gradwire_server.rpc import auth
        from gradwire_server.server import serve

        # A GPU takes a while to start, and a mistake in these should not wait for it.
        auth.Authenticator(config), auth.server_credentials(config)
        disk_cache.use_directory(config.cache_dir)
        backend = open_backend(config.device, config.code_cache_bytes)
        # Calls make many short-lived objects and few cycles. The collector would walk all of SciPy's and gRPC's, often.
        gc.freeze()
        gc.set_threshold(50_000)
        return uvloop.run(serve(config, backend, on_ready))
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_EXTRA:
            raise
        raise StartError(f"{error.name} is not installed: the server needs the extra gradwire[server]") from None
    except DeviceError as error:
        raise StartError(f"cannot use device {config.device}: {error}") from None
    except ConfigError as error:
        raise StartError(str(error)) from None
