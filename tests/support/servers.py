"""Real servers for tests: on a thread of this process, to reach into the back end, or as a command."""

import asyncio
import contextlib
import functools
import queue
import re
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import grpc
import uvloop

from gradwire_proto.v1 import service_pb2_grpc
from gradwire_server.config import Config
from gradwire_server.server import Server


class Running(NamedTuple):
    address: str
    server: Server
    status: object  # a future of the exit status


@functools.cache
def _loop():
    # One for all servers: grpc.aio does not cope with several in a process.
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextlib.contextmanager
def serving(backend, **settings):
    ready = queue.Queue()

    async def run():
        server = Server(Config(**{"listen": "127.0.0.1:0"} | settings), backend)
        return await server.run(lambda address: ready.put((address, server)))

    status = asyncio.run_coroutine_threadsafe(run(), _loop())
    running = Running(*ready.get(timeout=60), status)
    try:
        yield running
    finally:
        running.server.stop()
        status.result(timeout=60)


@contextlib.contextmanager
def server_process(*flags, listen="127.0.0.1:0", command=(sys.executable, "-m", "gradwire_server"), **popen):
    """Yields the process, with its `address`, once it listens."""
    arguments = [*command, "--device", "cpu", "--listen", listen, *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            log = ""
            while not (match := re.search(r"listening on (\S+),", log)):
                log += (line := process.stderr.readline())
                assert line, log
            process.address = match[1]
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def bare_stub(address):
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        yield service_pb2_grpc.GradientServiceStub(channel)


def unused_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class Watched:
    """A back end that records each launch, and first lets `before(launch)` delay it or make it fail."""

    depth = 1
    trivial_work = 0  # a delay must not stop the event loop

    def __init__(self, backend, before=lambda launch: None):
        self.device, self.name = backend.device, backend.name
        self.before = before
        self.seen = []
        self._backend = backend

    def runner(self, *, urgent):
        return self

    def start(self, launch):
        self.seen.append(launch)
        self.before(launch)
        return self._backend.start(launch)


class Gate:
    """For `Watched`: holds the launches that `holds` picks until it is opened."""

    def __init__(self, holds=lambda launch: True):
        self.reached, self._open, self._holds = threading.Event(), threading.Event(), holds

    def __call__(self, launch):
        if self._holds(launch):
            self.reached.set()
            assert self._open.wait(60)

    def open(self):
        self._open.set()
