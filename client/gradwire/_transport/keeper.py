"""Tells the servers which arrays and results this client still needs, from one thread that runs while it needs any."""

import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import grpc

from gradwire._calls.future import CallFuture
from gradwire._held.array import Held
from gradwire._held.ledger import write_releases
from gradwire._transport.link import Link
from gradwire._transport.replica import MAX_STRAYS, Replica
from gradwire._transport.threads import run_off_main_thread, start_thread
from gradwire_proto.v1 import service_pb2 as pb

_ROUND_SECONDS = 0.25
_RPC_SECONDS = 2.0
_KEYS_PER_MESSAGE = 100_000


class Keeper:
    def __init__(self, link: Link, pending_calls: Callable[[], list[CallFuture]]) -> None:
        self._link, self._pending_calls, self._pid = link, pending_calls, os.getpid()
        self._arrays: dict[bytes, list[weakref.ref[Held]]] = {}  # several may have the same contents
        # Keys that may no longer be needed. The collector may put one there from anywhere, even inside a lock.
        self._release_candidates: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lingering: set[bytes] = set()
        self._keeps: dict[Replica, Any] = {}
        self._in_use = self._running = False
        self._lock = threading.Lock()
        self._release_lock = threading.Lock()  # so that a `close` also waits for a release that the thread has begun

    def claim(self, replica: Replica, arrays: Iterable[Held]) -> None:
        """Before a call names these arrays to a replica."""
        self._in_use = True
        on_close = self._on_close
        for held in arrays:
            if held._key not in replica.claims or on_close not in held._on_close:
                self._add(replica, held)

    def start(self) -> None:
        """Once there is something to keep."""
        if self._running:
            return
        with self._lock:
            if not self._running:
                start_thread(self._run)
                self._running = True

    def release_results(self) -> None:
        """Those that are no longer in use. In a loop, each call takes the releases along before this looks."""
        self._link.ledger.sweep()
        for replica in self._link.replicas:
            if replica.results.releases():
                run_off_main_thread(functools.partial(self._release_results_at, replica))

    def release_all(self) -> None:
        self._link.ledger.clear()
        self.release_results()
        run_off_main_thread(functools.partial(self._send_releases, list(self._arrays), linger=False))

    def _add(self, replica: Replica, held: Held) -> None:
        key, reconsider = held._key, self._release_candidates.put
        with self._lock:
            if self._on_close not in held._on_close:
                others = [each for each in self._arrays.get(key, ()) if each() is not None]
                self._arrays[key] = [*others, weakref.ref(held, lambda _: reconsider(key))]
                held._on_close.add(self._on_close)
            if held._borrowed:
                self._lingering.add(key)
            replica.claims[key] = held._nbytes
        self.start()
        if held._snapshot is None:  # it was closed while its call was waiting
            reconsider(key)

    def _on_close(self, key: bytes) -> None:
        if os.getpid() == self._pid:  # a forked child has only a copy of its parent's keeper
            self._lingering.discard(key)
            self._release_candidates.put(key)  # in case a call still needs it, or a Ctrl-C comes now
            run_off_main_thread(functools.partial(self._release_unneeded, [key]))

    def _run(self) -> None:
        candidates: set[bytes] = set()
        while True:
            for replica in self._link.replicas:
                self._keep_open(replica)
            self._ask_for_loads()
            time.sleep(_ROUND_SECONDS)
            candidates.update(self._release_candidates.get() for _ in range(self._release_candidates.qsize()))
            candidates = self._release_unneeded(candidates)
            self.release_results()
            with self._lock:
                self._running = False  # before it looks, so that `start` cannot count on a thread that then ends
                has_results = any(replica.results.runs for replica in self._link.replicas)
                if self._link.closed or not (self._arrays or self._keeps or has_results):
                    return
                self._running = True

    def _release_unneeded(self, keys: Collection[bytes]) -> set[bytes]:
        """Returns those to look at again: calls still need them, or a server did not hear."""
        if not keys:
            return set()
        requests = [call.request for call in self._pending_calls() if not call.done()]
        busy = {held._key for request in requests if request for held in request.held.values()}.intersection(keys)
        unneeded = {key for key in keys if key in self._arrays and key not in busy and not self._is_open(key)}
        lingering = unneeded & self._lingering
        failed = self._send_releases(unneeded - lingering, linger=False) | self._send_releases(lingering, linger=True)
        with self._lock:
            for key in unneeded - failed:
                if not self._is_open(key) and not any(key in replica.claims for replica in self._link.replicas):
                    self._arrays.pop(key, None)
                    self._lingering.discard(key)
        return busy | failed

    def _is_open(self, key: bytes) -> bool:
        arrays = [each() for each in self._arrays.get(key, ())]
        return any(held is not None and held._snapshot is not None for held in arrays)

    def _send_releases(self, keys: Collection[bytes], *, linger: bool) -> set[bytes]:
        """Returns those that must be sent again. A server that is down drops them itself, as its Keep has ended."""
        failed: set[bytes] = set()
        with self._release_lock:
            for replica in self._link.replicas:
                claimed = {key: nbytes for key in keys if (nbytes := replica.claims.pop(key, None)) is not None}
                replica.has.difference_update(claimed)
                listed = list(claimed)
                for start in range(0, len(listed), _KEYS_PER_MESSAGE):
                    request = pb.ReleaseRequest(cache_keys=listed[start : start + _KEYS_PER_MESSAGE], linger=linger)
                    if self._ask(replica, replica.releases[0], request.SerializeToString()) is None and replica.up:
                        replica.claims.update(claimed)
                        failed.update(claimed)
        return failed

    def _release_results_at(self, replica: Replica) -> None:
        results = replica.results
        while releases := results.releases():
            request = pb.ReleaseRequest(results=write_releases(releases)).SerializeToString()
            expected = pb.ReleaseResponse(server_id=results.server_id).SerializeToString()
            for turn in range(2 * MAX_STRAYS):  # behind one address, it may well reach another server
                reply = self._ask(replica, replica.releases[turn % 2], request)
                if not reply or reply == expected:
                    break
            if reply is None and replica.up:
                return
            results.heard(releases)

    def _keep_open(self, replica: Replica) -> None:
        """The server takes the end of this RPC to mean that the client has gone."""
        keep, is_needed = self._keeps.get(replica), bool(replica.claims or replica.results.runs)
        if keep and (not is_needed or keep.done()):
            keep.cancel()
            del self._keeps[replica]
        if is_needed and replica not in self._keeps:
            keys, names = list(replica.claims)[:_KEYS_PER_MESSAGE], replica.results.names_in_use()[:_KEYS_PER_MESSAGE]
            request = pb.KeepRequest(cache_keys=keys, names=names).SerializeToString()
            with self._link.rpc_may_start() as may_start, contextlib.suppress(ValueError):  # the channel is closed
                if may_start:
                    self._keeps[replica] = keep = replica.keep.future(request, metadata=self._link.metadata)
                    self._link.in_flight.add(keep)
                    keep.add_done_callback(self._link.in_flight.discard)

    def _ask_for_loads(self) -> None:
        """Only while calls are being made, and there is a choice of where to send them."""
        if self._in_use and len(self._link.replicas) > 1:
            self._in_use = False
            self._link.reachable()
            for replica in self._link.replicas_up():
                if reply := self._ask(replica, replica.describe, b""):
                    replica.note_description(reply)

    def _ask(self, replica: Replica, method: Any, request: bytes) -> bytes | None:
        """None if it is worth asking again."""
        with self._link.rpc_may_start() as may_start:
            try:
                return method(request, timeout=_RPC_SECONDS, metadata=self._link.metadata) if may_start else None
            except grpc.RpcError as error:
                return b"" if self._link.failure(replica, error) else None
            except ValueError:  # the channel is closed
                return None
