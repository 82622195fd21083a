"""The driver's side. It only builds Dask's tasks: Dask places them, runs them again after a failure, and sums."""

import contextlib
import functools
import itertools
import math
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import dask
import dask.array
import distributed

from gradwire._arguments import flag
from gradwire._trace.recorder.invalid import Invalid, checked_invalid
from gradwire._trace.transforms.staging import check_function
from gradwire._transport.settings import TLS, Settings, seconds
from gradwire.dask import _workers
from gradwire.dask._relay import Repeater
from gradwire.dask._shipping import Shipper
from gradwire.dask._workers import Loss, Part, Servers
from gradwire_proto.errors import InvalidArgumentError

# How many results one task adds up.
_FAN_IN = 16


class Cluster:
    """Dask's workers, each with a gradwire server.

    Without `client`, it starts so many local `workers`, and ends them when it is closed. Without `address`, each
    worker starts a server of its own on `device`. Otherwise each connects to `address` as `gradwire.Client` would, so
    "localhost:50051" is a server beside each worker, and a list is replicas that share the blocks out.
    """

    def __init__(
        self,
        client: distributed.Client | None = None,
        address: str | Sequence[str] | None = None,
        *,
        workers: int = 2,
        device: str = "auto",
        timeout: float | None = 300.0,
        token: str | None = None,
        tls: TLS | bool | None = None,
    ) -> None:
        if not isinstance(client, distributed.Client | None):
            raise InvalidArgumentError(f"Cluster: client is {client!r}; expected a distributed.Client")
        if type(workers) is not int or workers < 1:
            raise InvalidArgumentError(f"Cluster: workers is {workers!r}; expected a positive integer")
        addresses = None if address is None else Settings.of(address, token, tls).addresses
        self._servers = Servers(uuid.uuid4().hex, addresses, device, seconds("timeout", timeout), token, tls)
        self._cleanup = contextlib.ExitStack()
        self._steps: weakref.WeakSet[Step] = weakref.WeakSet()
        self.client: distributed.Client = client or self._start(workers)
        self._cleanup.callback(self._disconnect_workers)

    def value_and_grad(
        self,
        fn: Callable[..., Any],
        *arrays: Any,
        has_aux: bool = False,
        retrace: bool = True,
        invalid: Invalid = "raise",
    ) -> "Step":
        """A function of the parameters: the sum of `fn(parameters, *blocks)` over the row blocks, and its gradient.

        All the arrays are cut into the first one's blocks of rows. The workers start to read them now.
        With `invalid="nan"`, a singular or indefinite matrix gives NaN, and no error.
        """
        check_function("value_and_grad", fn)
        has_aux, retrace = flag("value_and_grad", "has_aux", has_aux), flag("value_and_grad", "retrace", retrace)
        shipper = Shipper(fn)
        loss = Loss(self._servers, shipper.first, has_aux, retrace, checked_invalid("value_and_grad", invalid))
        rows = zip(*[array.to_delayed().ravel() for array in _in_row_blocks(arrays)], strict=True)
        blocks = [
            dask.delayed(functools.partial(_workers.hold, loss), name="gradwire-hold", pure=False)(*row) for row in rows
        ]
        # Left alone, Dask gives more blocks to whichever worker reads faster, and its server may lack the room.
        self.client.wait_for_workers(1)
        names, futures = sorted(self.client.nthreads()), list(blocks)
        for first, name in enumerate(names[: len(blocks)]):
            share = slice(first, None, len(names))
            futures[share] = self.client.compute(blocks[share], workers=[name], allow_other_workers=True)
        self._steps.add(step := Step(self.client, futures, shipper))
        return step

    def close(self) -> None:
        """Releases the blocks, and ends the servers and workers that it started."""
        for step in list(self._steps):
            step.close()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, workers: int) -> distributed.Client:
        # A worker that stole a task would take its block along, and send it to another server.
        with dask.config.set({"distributed.scheduler.work-stealing": False}):
            local = distributed.LocalCluster(n_workers=workers, threads_per_worker=2, dashboard_address="127.0.0.1:0")
        return self._cleanup.enter_context(distributed.Client(self._cleanup.enter_context(local), set_as_default=False))

    def _disconnect_workers(self) -> None:
        if self.client.status == "running":
            self.client.run(_workers.disconnect, self._servers.name, on_error="ignore")


class Step:
    """From `Cluster.value_and_grad`. It fits `scipy.optimize.minimize` with `jac=True`."""

    def __init__(self, client: distributed.Client, blocks: list[distributed.Future], shipper: Shipper) -> None:
        self._client, self._blocks, self._shipper = client, blocks, shipper
        self._warnings = Repeater()

    def __call__(self, parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Any other arguments reach the loss after the blocks."""
        if not self._blocks:
            raise InvalidArgumentError("value_and_grad: this step, or its cluster, is closed")
        # The parameters are part of the task. If they were a dependency, Dask might move a block to them.
        evaluate = functools.partial(_workers.evaluate, self._shipper.news(), parameters, args, kwargs)
        parts = self._map(evaluate, self._blocks)
        while len(parts) > 1:  # in a fixed order, so that the sum does not depend on which worker was quicker
            parts = self._map(_workers.add, [parts[start : start + _FAN_IN] for start in range(0, len(parts), _FAN_IN)])
        total: Part = parts[0].result()
        self._warnings.repeat(total.warned)
        return total.result

    def close(self) -> None:
        """Releases its blocks, on the workers and on their servers. Collection does the same."""
        while self._blocks:
            self._blocks.pop().release()

    def _map(self, function: Callable[..., Any], inputs: list[Any]) -> list[Any]:
        name = f"gradwire-step-{uuid.uuid4().hex}"
        keys = list(zip(itertools.repeat(name), range(len(inputs))))
        return list(self._client.map(function, inputs, key=keys))


def _in_row_blocks(arrays: Sequence[Any]) -> list[Any]:
    if not arrays:
        raise InvalidArgumentError("value_and_grad: expected one Dask array or more, after the loss")
    for number, array in enumerate(arrays):
        if not isinstance(array, dask.array.Array) or not array.ndim:
            raise InvalidArgumentError(
                f"value_and_grad: array {number} is a {type(array).__name__}; expected a Dask array with rows, as from "
                "dask.array.from_array or to_dask_array. Pass anything else to the step, after the parameters"
            )
        if _rows(array) != _rows(arrays[0]):
            raise InvalidArgumentError(
                f"value_and_grad: array {number} has {_rows(array)}, but array 0 has {_rows(arrays[0])}"
            )
    rows = {} if math.isnan(arrays[0].shape[0]) else {0: arrays[0].chunks[0]}
    return [array.rechunk(rows | dict.fromkeys(range(1, array.ndim), -1)) for array in arrays]


def _rows(array: Any) -> str:
    return f"{array.numblocks[0]} blocks of unknown length" if math.isnan(array.shape[0]) else f"{array.shape[0]} rows"
