"""The two services under test, each a server in a process of its own and a client in this one."""

import contextlib
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import baseline
import gradwire

SERVERS = {
    "gradwire": [sys.executable, "-m", "gradwire_server", "--device", "cpu", "--listen", "127.0.0.1:0"],
    "baseline": [sys.executable, baseline.__file__],
}
CLIENTS: dict[str, Callable[[str], Any]] = {"gradwire": gradwire.Client, "baseline": baseline.Client}


def process_status(pid: int, field: str) -> int:
    """Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class Side(NamedTuple):
    name: str
    address: str
    pid: int
    client: Any

    def memory(self, field: str) -> int:
        """The server's VmRSS (now) or VmHWM (peak), in bytes."""
        return 1024 * process_status(self.pid, field)

    def wait_until_idle(self) -> None:
        """Until the server has compiled, in the background, the programs for batches of the calls so far."""

        def clock_ticks() -> int:
            user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            return int(user) + int(system)

        before = -math.inf
        while (now := clock_ticks()) > before + 2:
            before = now
            time.sleep(0.5)

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[Callable[[], int]]:
        """Yields a function that gives how far the server's peak has risen above its memory at the start."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # resets the peak
        start = self.memory("VmRSS")
        yield lambda: self.memory("VmHWM") - start


@contextlib.contextmanager
def started(name: str, *flags: str) -> Iterator[Side]:
    with subprocess.Popen([*SERVERS[name], *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (match := re.search(r"listening on (\S+),", log)):
                if not (line := server.stderr.readline()):
                    raise SystemExit(f"the {name} server did not start:\n{log}")
                log += line
            with contextlib.closing(CLIENTS[name](match[1])) as client:
                yield Side(name, match[1], server.pid, client)
        finally:
            server.kill()
