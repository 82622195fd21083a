"""Gets every thread out of gRPC before a fork.

gRPC prepares for a fork only if no thread is inside it. Otherwise the child shares its parent's poller, and either may
crash or hang.
"""

import os
import time
import weakref

from gradwire._link import Link

_PATIENCE_SECONDS = 0.5
# For gRPC's own helper threads, which end just after their RPC.
_SETTLE_SECONDS = 0.02

_links: weakref.WeakSet[Link] = weakref.WeakSet()
_interrupted: list[Link] = []
pid = os.getpid()  # asking for it on each call would be a system call


def watch(link: Link) -> None:
    _links.add(link)


def _before() -> None:
    links = list(_links)
    for link in links:
        link.paused = True
    if not any(link.in_flight for link in links):
        return
    _wait_until_quiet(links)
    # Calls are pure, so those that take longer are simply sent again.
    _interrupted.extend(link for link in links if link.in_flight)
    for link in _interrupted:
        link.close_channels()
    _wait_until_quiet(links)
    time.sleep(_SETTLE_SECONDS)


def _wait_until_quiet(links: list[Link]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(link.in_flight for link in links) and time.monotonic() < deadline:
        time.sleep(0.002)


def _in_parent() -> None:
    while _interrupted:
        _interrupted.pop().reopen_channels()
    for link in list(_links):
        link.paused = False


def _in_child() -> None:
    global pid
    pid = os.getpid()
    _links.clear()
    _interrupted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
