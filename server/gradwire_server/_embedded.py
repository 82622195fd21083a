"""The real server, in a child process that ends with its parent."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from gradwire_proto.errors import InvalidArgumentError, UnavailableError
from gradwire_server.config import parse_device


@dataclass(frozen=True)
class EmbeddedServer:
    address: str
    pid: int


@contextlib.contextmanager
def embedded(device: str = "auto") -> Iterator[EmbeddedServer]:
    """Run a server on a free loopback port for the length of a `with` block.

    `device` is "auto", "cpu", "cuda" or "cuda:N". If the server cannot start, this raises
    `gradwire.UnavailableError` with the reason.
    """
    try:
        device = parse_device(device)
    except argparse.ArgumentTypeError as error:
        raise InvalidArgumentError(f"embedded: {error}") from None
    parent = os.getpid()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "gradwire_server._child", device, str(parent)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if _has_stderr() else subprocess.DEVNULL,  # or the child's pipe would take its number
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        start_new_session=True,  # Ctrl-C is for the parent, which may still have calls to make
    )
    assert child.stdout is not None
    try:
        with child.stdout:
            state, _, detail = child.stdout.read().partition(" ")
        if state != "ready":
            raise UnavailableError(f"the embedded server did not start: {detail or f'exit status {child.wait()}'}")
        yield EmbeddedServer(detail, child.pid)
    finally:
        if os.getpid() == parent:  # a forked process that leaves the block does not own the server
            child.kill()  # calls are pure, so there is nothing to save
            child.wait()


def _has_stderr() -> bool:
    try:
        return os.get_inheritable(2)
    except OSError:
        return False
