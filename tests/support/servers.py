"""Real servers for tests: on a thread of this process, to reach into the back end, or as a command.

Unless a test asks, they share no memory with it, and so stand for servers on other hosts.
"""

import asyncio
import contextlib
import functools
import queue
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import grpc
import pytest
import uvloop

from gradwire._cli import main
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
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}

    async def run():
        server = Server(Config(**{"listen": "127.0.0.1:0", "shared_memory": False} | settings), backend)
        return await server.run(lambda address: ready.put((address, server)))

    status = asyncio.run_coroutine_threadsafe(run(), _loop())
    status.add_done_callback(lambda _: ready.put(None))
    running = Running(*ready.get(timeout=60) or status.result(), status)
    try:
        yield running
    finally:
        running.server.stop()
        status.result(timeout=60)


@contextlib.contextmanager
def server_process(*flags, listen="127.0.0.1:0", command=(sys.executable, "-m", "gradwire_server"), **popen):
    """Yields the process once it listens, with its `address`, any `health` and `metrics` addresses, and its `log`."""
    arguments = [*command, "--device", "cpu", "--listen", listen, "--shared-memory", "no", *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **popen) as process:
        process.log = []
        reader = threading.Thread(target=lambda: [process.log.append(line) for line in process.stderr])
        reader.start()
        try:
            wait_until(lambda: "listening on" in "".join(process.log) or not reader.is_alive(), 120)
            for name, words in ("address", "listening on"), ("health", "health is on"), ("metrics", "metrics are on"):
                match = re.search(rf"{words} ([\d.]+:\d+)", "".join(process.log))
                setattr(process, name, match and match[1])
            assert process.address, process.log
            yield process
        finally:
            process.kill()
            reader.join()


def run_program(address, program):
    """In a process of its own, which starts with a `client`."""
    lines = [
        "import os, threading, time, numpy as np, gradwire",
        "from tests.support.inverses import is_inverse_grad, lopsided",
        f"client = gradwire.Client({address!r}, timeout=60)",
        textwrap.dedent(program),
    ]
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=root, capture_output=True, timeout=200)


def run_command(*arguments):
    """The exit status of `gradwire`, or its message."""
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    return exit.value.code


def metrics_of(server):
    """Each sample of a server's metrics, by its name and labels as they are written."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = opener.open(f"http://{server.metrics}/metrics", timeout=30).read().decode().splitlines()
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))}


def calls_served(server):
    return sum(value for name, value in metrics_of(server).items() if name.endswith('status="ok"}'))


def memory_of(server, field):
    """VmRSS or VmHWM, in bytes."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])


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

    trivial_work = 0  # a delay must not stop the event loop

    def __init__(self, backend, before=lambda launch: None):
        self.device, self.name = backend.device, backend.name
        self.memory, self.target, self.load = backend.memory, backend.target, backend.load
        self.leaves_to_cpu, self.trim = backend.leaves_to_cpu, backend.trim
        self.before = before
        self.seen = []
        self._backend = backend

    def place(self, cost, compile_for):
        return self, compile_for(self.target)

    def runner(self, *, urgent):
        return self

    def run_program(self, program):
        self.seen.append(program)
        self.before(program)
        return self._backend.run_program(program)

    def run_and_hold(self, program, hold):
        self.seen.append(program)
        self.before(program)
        return self._backend.runner(urgent=False).run_and_hold(program, hold)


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


class Queue:
    """Holds calls back until all have come, and counts the calls in each launch."""

    def __init__(self, running):
        self.engine, self.launches = running.server.engine, []
        self.engine.on_launch = lambda op, calls: self.launches.append(calls)

    def run(self, calls):
        jobs, submit = [], self.engine.submit
        self.engine.submit = lambda more, alone: jobs.extend(more)
        futures = [call() for call in calls]
        wait_until(lambda: len(jobs) == len(calls), 30)
        self.engine.submit = submit
        self.launches.clear()
        submit(jobs)
        self.engine.run_trivial()
        for future in futures:
            future.exception()
        self.engine.batched_programs.wait()
        return futures
