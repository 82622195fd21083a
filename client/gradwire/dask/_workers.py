"""What runs on Dask's workers."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil

from gradwire._client import Client
from gradwire._settings import TLS
from gradwire._trace.trees import flatten
from gradwire.scipy._sparse import is_sparse
from gradwire_proto.errors import UnavailableError

_SERVERS_PER_CALL = 3
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class Servers:
    """How each worker finds its server."""

    name: str  # of the Cluster
    addresses: tuple[str, ...] | None  # None is a server of the worker's own
    device: str
    timeout: float
    token: str | None = field(repr=False)
    tls: TLS | bool | None


class Loss(NamedTuple):
    servers: Servers
    function: Callable[..., Any]
    has_aux: bool
    retrace: bool


class _Connection:
    def __init__(self, servers: Servers) -> None:
        self._cleanup, self._server, address = contextlib.ExitStack(), None, servers.addresses
        if address is None:
            from gradwire_server import embedded

            server = self._cleanup.enter_context(embedded(servers.device))
            self._server, address = psutil.Process(server.pid), (server.address,)
        self.client = Client(address, timeout=servers.timeout, token=servers.token, tls=servers.tls)

    def has_died(self) -> bool:
        """Only a server of the worker's own counts. For any other, the client waits and retries by itself."""
        try:
            return self._server is not None and self._server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def close(self) -> None:
        with self._cleanup:
            self.client.with_options(connect_timeout=0.01).close()


_connections: dict[str, _Connection] = {}
_closed: set[str] = set()  # a task may outlast its cluster, and must not start another server
_lock = threading.Lock()


def _connection_to(servers: Servers) -> _Connection:
    with _lock:
        if servers.name in _closed:
            raise UnavailableError("value_and_grad: the cluster is closed")
        if servers.name in _connections and _connections[servers.name].has_died():
            _connections.pop(servers.name).close()
        if servers.name not in _connections:
            _connections[servers.name] = _Connection(servers)
        return _connections[servers.name]


def disconnect(name: str) -> None:
    with _lock:
        _closed.add(name)
        if name in _connections:
            _connections.pop(name).close()


class Block:
    """Some rows of each array. Dask keeps them in the worker's memory, to be sent if the server lacks them."""

    def __init__(self, loss: Loss, arrays: tuple[Any, ...]) -> None:
        self.loss, self._arrays = loss, arrays
        client = _connection_to(loss.servers).client
        # Any other kind of array is passed as it is, for the client to follow its rules or to refuse it.
        self.held = [client.hold(x, copy=not x.dtype.isnative) if _can_hold(x) else x for x in arrays]
        self._steps: dict[_Connection, Any] = {}

    def step_on(self, connection: _Connection) -> Any:
        if (step := self._steps.get(connection)) is None:
            _, function, has_aux, retrace = self.loss
            step = connection.client.value_and_grad(function, has_aux=has_aux, retrace=retrace)
            self._steps = {connection: step}
        return step

    def __sizeof__(self) -> int:
        return sum(x.data.nbytes if is_sparse(x) else x.nbytes for x in self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.loss, self._arrays)


def hold(loss: Loss, *arrays: Any) -> Block:
    return Block(loss, arrays)


def evaluate(parameters: Any, args: tuple[Any, ...], kwargs: dict[str, Any], block: Block) -> Any:
    for _ in range(_SERVERS_PER_CALL):
        connection = _connection_to(block.loss.servers)
        call = block.step_on(connection).future(parameters, *block.held, *args, **kwargs)
        while not concurrent.futures.wait([call], _WATCH_SECONDS).done and not connection.has_died():
            pass
        if call.done() and not (isinstance(call.exception(), UnavailableError) and connection.has_died()):
            return call.result()
        call.cancel()
    raise UnavailableError(f"value_and_grad: a worker's server died {_SERVERS_PER_CALL} times under one block")


def add(results: list[Any]) -> Any:
    leaves, structures = zip(*map(flatten, results), strict=True)
    return structures[0].build([sum(terms) for terms in zip(*leaves, strict=True)])


def _can_hold(x: Any) -> bool:
    return type(x) in (np.ndarray, np.memmap) or is_sparse(x)
