"""What runs on Dask's workers."""

import concurrent.futures
import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil

from gradwire._trace.bytecode.names import Use
from gradwire._trace.recorder.invalid import Invalid
from gradwire._trace.state.objects import global_generators
from gradwire._trace.state.reports import Sharing, definition_of
from gradwire._trace.state.snapshot import Snapshot
from gradwire._trace.state.watches import Kind
from gradwire._trace.trees import flatten
from gradwire._transport.settings import TLS
from gradwire.dask._relay import Relay, Warned, WorkerClient
from gradwire.numpy._sparse import is_sparse
from gradwire_proto.errors import UnavailableError

_SERVERS_PER_CALL = 3
_WATCH_SECONDS = 0.2
_COPIES = Sharing(
    "value_and_grad: the loss",
    "over Dask each block has its own copy of that",
    "with a seed that is passed to the step",
    "pass what changes to the step as an argument",
)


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
    pickled: bytes  # the function
    has_aux: bool
    retrace: bool
    invalid: Invalid


class Part(NamedTuple):
    """Of the sum over the blocks."""

    result: Any
    warned: list[Warned]


class _Connection:
    def __init__(self, servers: Servers) -> None:
        self._cleanup, self._server, address = contextlib.ExitStack(), None, servers.addresses
        if address is None:
            from gradwire_server import embedded

            server = self._cleanup.enter_context(embedded(servers.device))
            self._server, address = psutil.Process(server.pid), (server.address,)
        self.client = WorkerClient(address, timeout=servers.timeout, token=servers.token, tls=servers.tls)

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
        self._steps: dict[tuple[_Connection, bytes], tuple[Callable[..., Any], Any]] = {}

    def step_on(self, connection: _Connection, pickled: bytes) -> tuple[Callable[..., Any], Any]:
        """The function, and the client's method for it."""
        if (found := self._steps.get((connection, pickled))) is None:
            function, (_, _, has_aux, retrace, invalid) = pickle.loads(pickled), self.loss
            step = connection.client.value_and_grad(function, has_aux=has_aux, retrace=retrace, invalid=invalid)
            self._steps = {(connection, pickled): (found := (function, step))}
        return found

    def __sizeof__(self) -> int:
        return sum(x.data.nbytes if is_sparse(x) else x.nbytes for x in self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.loss, self._arrays)


def hold(loss: Loss, *arrays: Any) -> Block:
    return Block(loss, arrays)


def evaluate(news: bytes | None, parameters: Any, args: tuple[Any, ...], kwargs: dict[str, Any], block: Block) -> Part:
    """`news` is the pickled function, if that is no longer the block's."""
    for _ in range(_SERVERS_PER_CALL):
        connection = _connection_to(block.loss.servers)
        function, step = block.step_on(connection, news or block.loss.pickled)
        relay = Relay()
        with relay.recording(), _changes_told(function, [*args, *kwargs.values()]):
            call = step.future(parameters, *block.held, *args, **kwargs)
        while not concurrent.futures.wait([call], _WATCH_SECONDS).done and not connection.has_died():
            pass
        if call.done() and not (isinstance(call.exception(), UnavailableError) and connection.has_died()):
            return Part(call.result(), relay.warned())
        call.cancel()
    raise UnavailableError(f"value_and_grad: a worker's server died {_SERVERS_PER_CALL} times under one block")


def add(parts: list[Part]) -> Part:
    leaves, structures = zip(*[flatten(part.result) for part in parts], strict=True)
    total = structures[0].build([sum(terms) for terms in zip(*leaves, strict=True)])
    return Part(total, list(dict.fromkeys([each for part in parts for each in part.warned])))


@contextlib.contextmanager
def _changes_told(function: Callable[..., Any], arguments: list[Any]) -> Iterator[None]:
    """Copies of one generator give every block the same draws. A worker's global generators are no copies."""
    before = Snapshot([("fn", function), *[("an argument", each) for each in arguments]], Use.READ)
    yield
    of_worker = [*map(id, global_generators().values())]
    for change in before.changes():
        is_draw = change.kind is Kind.GENERATOR and change.key not in of_worker
        if is_draw or (change.is_users_data and not change.was_only_filled()):
            _COPIES._replace(place=definition_of(function)).warn(change)


def _can_hold(x: Any) -> bool:
    return type(x) in (np.ndarray, np.memmap) or is_sparse(x)
