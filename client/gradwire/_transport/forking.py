"""Gets every thread out of gRPC before a fork.

gRPC prepares for a fork only if no thread is inside it. Otherwise the child shares its parent's poller, and either may
crash or hang.
"""

import os
import time
import weakref
from collections.abc import Callable

from gradwire._transport import shared_memory
from gradwire._transport.link import Link

_PATIENCE_SECONDS = 0.5
# For gRPC's own helper threads, which end just after their RPC.
_SETTLE_SECONDS = 0.02

_links: weakref.WeakSet[Link] = weakref.WeakSet()
_interrupted: list[Link] = []
# For each RPC that a fork has interrupted, how long the job has run between forks since the first time.
_restarted: dict[object, float] = {}
_last_fork = 0.0
pid = os.getpid()  # asking for it on each call would be a system call


def watch(link: Link) -> None:
    _links.add(link)


def _before() -> None:
    global _restarted
    links = list(_links)
    for link in links:
        link.paused = True
        link.end_lasting_rpcs()
    if not (in_flight := _in_flight(links)):
        return
    # Calls are pure, so one that takes too long is interrupted and sent again. Repeated forks must not starve it, so
    # the wait grows fourfold for each second that the job has run between forks since its first interruption. The
    # forks that start a pool come all at once, and so add almost nothing.
    between_forks = time.monotonic() - _last_fork
    waited_for = {each: _restarted[each] + between_forks if each in _restarted else 0.0 for each in in_flight}
    start = time.monotonic()
    try:
        for each, seconds in waited_for.items():
            _wait(start + _PATIENCE_SECONDS * 4 ** min(seconds, 10), lambda each=each: each not in _in_flight(links))
    finally:  # a Ctrl-C ends the wait, but Python forks all the same
        _restarted = {each: waited_for.get(each, 0.0) for each in _in_flight(links)}
        _interrupted.extend(link for link in links if link.in_flight)
        for link in _interrupted:
            link.close_channels()
        _wait(time.monotonic() + _PATIENCE_SECONDS, lambda: not _in_flight(links))
        time.sleep(_SETTLE_SECONDS)


def _in_flight(links: list[Link]) -> set[object]:
    return set().union(*[link.in_flight for link in links])


def _wait(deadline: float, is_done: Callable[..., bool]) -> None:
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.002)


def _in_parent() -> None:
    global _last_fork
    _last_fork = time.monotonic()
    while _interrupted:
        _interrupted.pop().reopen_channels()
    for link in list(_links):
        link.paused = False


def _in_child() -> None:
    global pid
    pid = os.getpid()
    for link in _links:
        link.buffers.close()
    _links.clear()
    _interrupted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=shared_memory.before_fork,
        after_in_parent=shared_memory.after_fork,
        after_in_child=shared_memory.after_fork,
    )
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
