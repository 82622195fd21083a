"""Time one step of the Gaussian process example through a server, beside PyTorch on this machine's CPU.

The data are random, with the example's ten features, and everything is float64. A relay on loopback counts the
bytes and round trips of some steps; the timed ones do not go through it.
"""

import argparse
import contextlib
import json
import math
import runpy
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import gradwire
import gradwire_server
from gradwire_server import host
from rounds import ROUNDS, interleave

LOSS = runpy.run_path(str(Path(__file__).parents[1] / "examples/gaussian_process.py"))["negative_log_likelihood"]
COUNTED_STEPS = 5
# HTTP/2 frames: one of headers opens each RPC.
PREFACE_BYTES, FRAME_HEADER_BYTES, HEADERS = 24, 9, 1


def by_torch(theta: np.ndarray, x: torch.Tensor, y: torch.Tensor) -> tuple[float, np.ndarray]:
    """The example's loss, line for line."""
    t = torch.tensor(theta, requires_grad=True)
    variance, scales, noise = t[0].exp(), t[1:-1].exp(), t[-1].exp()
    z = x / scales
    half_squares = (z**2).sum(1) / 2
    covariance = variance * (z @ z.T - half_squares - half_squares[:, None]).exp() + noise * torch.eye(
        len(y), dtype=x.dtype
    )
    factor = torch.linalg.cholesky(covariance)
    whitened = torch.linalg.solve_triangular(factor, y[:, None], upper=False)[:, 0]
    loss = whitened @ whitened / 2 + factor.diagonal().log().sum() + len(y) * math.log(2 * math.pi) / 2
    loss.backward()
    return loss.item(), t.grad.numpy()


class Traffic:
    """What has gone through a relay: the size of it all, and what each client connection has sent."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.sent: list[bytearray] = []

    def rpcs(self) -> int:
        count = 0
        for stream in self.sent:
            at = PREFACE_BYTES
            while at < len(stream):
                count += stream[at + 3] == HEADERS
                at += FRAME_HEADER_BYTES + int.from_bytes(stream[at : at + 3])
        return count

    def carry(self, near: socket.socket, address: str) -> None:
        self.sent.append(sent := bytearray())
        with near, socket.create_connection(tuple(address.split(":"))) as far, contextlib.suppress(OSError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                self.nbytes += len(data)
                sent += data if source is near else b""
                (far if source is near else near).sendall(data)


@contextlib.contextmanager
def relay(address: str) -> Iterator[tuple[str, Traffic]]:
    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=traffic.carry, args=(listener.accept()[0], address), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        traffic = Traffic()
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", traffic


def stepper(client: gradwire.Client, *data: np.ndarray) -> Callable[[np.ndarray], tuple]:
    held, step = [client.hold(each) for each in data], client.value_and_grad(LOSS)
    return lambda theta: step(theta, *held)


def seconds(step: Callable[[], object]) -> float:
    time.sleep(0.2)  # the other side's threads spin for a while after their work
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="the server's: cpu or cuda")
    parser.add_argument("-n", type=int, default=2000, help="the number of data points")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(host.usable_cores())
    x, y, theta = rng.standard_normal((options.n, 10)), rng.standard_normal(options.n), rng.uniform(0, 1, 12)
    tensors = torch.tensor(x), torch.tensor(y)

    with gradwire_server.embedded(options.device) as server:
        with relay(server.address) as (address, traffic), gradwire.Client(address) as client:
            (step := stepper(client, x, y))(theta)
            nbytes, rpcs = traffic.nbytes, traffic.rpcs()
            for _ in range(COUNTED_STEPS):
                step(rng.uniform(0, 1, 12))
            figures = {
                "round_trips": (traffic.rpcs() - rpcs) / COUNTED_STEPS,
                "bytes": (traffic.nbytes - nbytes) / COUNTED_STEPS,
            }
        with gradwire.Client(server.address) as client:
            about, step = client.describe(), stepper(client, x, y)
            np.testing.assert_allclose(np.hstack(step(theta)), np.hstack(by_torch(theta, *tensors)), rtol=1e-8)
            contestants = {
                "gradwire_s": lambda: seconds(lambda: step(theta)),
                "torch_s": lambda: seconds(lambda: by_torch(theta, *tensors)),
            }
            figures |= interleave(contestants, options.rounds)

    ratio = figures["gradwire_s"] / figures["torch_s"]
    print(f"n = {options.n}; server on {about.device} ({about.device_name}); PyTorch on {host.usable_cores()} cores")
    print(f"round trips a step  {figures['round_trips']:g}; target 1")
    print(f"bytes a step        {figures['bytes']:,.0f}, both ways; target under 10,000")
    ours, theirs = (1e3 * figures[name] for name in ("gradwire_s", "torch_s"))
    print(f"time a step         {ours:.1f} ms; PyTorch {theirs:.1f} ms; {ratio:.2f}x; target at most 1.2")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))
    return int(figures["round_trips"] != 1 or figures["bytes"] >= 10_000 or ratio > 1.2)


if __name__ == "__main__":
    sys.exit(main())
