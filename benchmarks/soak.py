"""Send a server millions of calls of every sort, and show that memory and threads stay flat on both sides.

The mix is what weeks of use would bring: shapes and graphs that never repeat, errors, cancellations, timeouts,
interrupts, chunked calls, held arrays and training loops whose state stays on the server. Three jobs with a token each
stay, and other clients come and go. Results are checked.
"""

import argparse
import concurrent.futures
import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import gradwire
from sides import process_status, started

ROUND = 1000
TOKENS = "first", "second", "third"
# Until then gradients compile, the heap grows and the caches fill. That of compiled losses is made small, so it does.
WARM_UP, FLAGS = 0.2, ("--max-cache-bytes", "32MiB", "--metrics-listen", "127.0.0.1:0")
# How far each figure may grow after that.
FLAT = {"server MB": 20, "server threads": 8, "client MB": 20, "client threads": 8}
SETTLE_SECONDS = 5  # before each look, for idle threads to end
CURVES = np.sin, np.cos, np.tanh, np.arctan, np.square, np.arcsinh


def single_calls(address: str, rng: np.random.Generator) -> None:
    """From a new client."""
    eye = np.eye(8, dtype=np.float32)
    # Their elements are small whole numbers, so the results are exact.
    large, medium, small = (rng.integers(-2, 3, (n, n)).astype(np.float32) for n in (600, 200, 8))
    with gradwire.Client(address, token=str(rng.choice(TOKENS))) as client:
        checked = [(client.inverse_grad.future(y, y), -y.T @ y @ y.T) for y in [large, medium, *[small] * 592]]
        checked += [(client.qr_grad.future(eye, eye, None, eye), eye) for _ in range(200)]
        Training(client, 16).run(rng, 4)
        for shape in rng.integers(1, 30, (100, 3)):
            x = np.ones(shape, np.float32)
            checked.append((client.reduce_grad.future("amax", x, shape[2] * x[..., 0], axis=2), x))
        held = client.hold(data := rng.random(rng.integers(1, 200, 2)))
        checked += [(client.grad(lambda w: np.sum(w * held)).future(data), data) for _ in range(10)]
        singular = [client.qr_grad.future(eye, 0 * eye, eye) for _ in range(10)]
        impatient = [client.with_options(timeout=0.002).inverse_grad.future(large, large) for _ in range(5)]
        cancelled = [client.inverse_grad.future(large, large) for _ in range(5)]
        concurrent.futures.wait(impatient)
        for future in cancelled:
            future.cancel()
        assert all(np.array_equal(future.result(), right) for future, right in checked)
        assert all(isinstance(future.exception(), gradwire.NotDifferentiableError) for future in singular)


def new_loss(rng: np.random.Generator) -> Callable:
    curves = rng.choice(CURVES, 5)

    def loss(w: np.ndarray, data: np.ndarray) -> np.ndarray:
        for curve in curves:
            w = curve(w)
        return np.mean(data @ w)

    return loss


def losses(client: gradwire.Client, rng: np.random.Generator) -> None:
    """One new loss, on new data, until a Ctrl-C."""
    loss, data = new_loss(rng), rng.random((rng.integers(1, 5000), rng.integers(1, 20)))
    step, w = client.value_and_grad(loss, retrace=bool(rng.integers(2))), rng.random(data.shape[1])
    with client.hold(data) as held:
        futures = [step.future(w, held) for _ in range(25)]
        for future in futures[::5]:
            future.cancel()
        assert all(future.cancelled() or np.isclose(future.result()[0], loss(w, data)) for future in futures)
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 4e-3), 0.5)
            while True:
                assert np.isclose(step(w, held)[0], loss(w, data))
        signal.setitimer(signal.ITIMER_REAL, 0)


def descend(state: dict[str, np.ndarray], batch: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    value, gradient = gradwire.value_and_grad(lambda w: np.mean((batch - w) ** 2))(state["w"])
    return {"w": state["w"] - 4 * gradient, "steps": state["steps"] + 1}, value


class Training:
    """A loop that lasts for the whole soak, and holds all its results. A local twin checks it.

    Its batches are small, since the client keeps those since the last snapshot, and that would blur a look at memory.
    """

    def __init__(self, client: gradwire.Client, width: int) -> None:
        self._step, self._batch = client.function(descend, retrace=False, hold=True), np.empty((2, width))
        self._twin, self._steps = np.zeros(width), 0
        self._state = client.hold({"w": self._twin, "steps": 0})

    def run(self, rng: np.random.Generator, steps: int) -> None:
        for _ in range(steps):
            batch = rng.random(out=self._batch)
            self._state, _ = self._step(self._state, batch)
            self._twin -= 8 * (self._twin - batch.mean(axis=0)) / len(self._twin)
        self._steps += steps
        self._step.future(self._state, self._batch).cancel()
        if rng.random() < 0.1:
            assert np.allclose(self._state["w"], self._twin)
            assert self._state["steps"] == self._steps


def settle() -> None:
    """Garbage is no leak, and nor is the freed memory that glibc keeps, which comes and goes by tens of megabytes."""
    gc.collect()
    time.sleep(SETTLE_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def figures(server: int) -> dict[str, float]:
    found = {}
    for side, pid in ("server", server), ("client", os.getpid()):
        found[f"{side} MB"] = process_status(pid, "VmRSS") * 1024 / 1e6
        found[f"{side} threads"] = process_status(pid, "Threads")
    return found


def has_grown(samples: list[dict[str, float]], slack: float = 1) -> bool:
    limits = {name: slack * most for name, most in FLAT.items()}
    growth = {name: samples[-1][name] - samples[int(WARM_UP * len(samples))][name] for name in FLAT}
    for name, most in limits.items():
        verdict = "met" if growth[name] < most else "MISSED"
        print(f"{name}, growth after the first {WARM_UP:.0%}: {growth[name]:+.1f}; target under {most:g}: {verdict}")
    return any(growth[name] >= most for name, most in limits.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2_400_000)
    parser.add_argument("--slack", type=float, default=1, help="widens each target, for a run too short to fill caches")
    options = parser.parse_args()
    rounds, rng, samples = max(10, options.calls // ROUND), np.random.default_rng(0), []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        tokens = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        print(*TOKENS, sep="\n", file=tokens, flush=True)
        server = stack.enter_context(started("gradwire", "--token-file", tokens.name, *FLAGS))
        jobs = [stack.enter_context(gradwire.Client(server.address, token=token)) for token in TOKENS]
        loops = [Training(job, width) for job, width in zip(jobs, (64, 256, 1024), strict=True)]
        for done in range(1, rounds + 1):
            single_calls(server.address, rng)
            losses(jobs[done % len(jobs)], rng)
            loops[done % len(loops)].run(rng, 40)
            if done % (rounds // 10) == 0:
                settle()
                samples.append(figures(server.pid))
                print(
                    f"{done * ROUND:>10,} calls",
                    *[f"{k} {v:.0f}" for k, v in samples[-1].items()],
                    sep="   ",
                    flush=True,
                )
    return int(has_grown(samples, options.slack))


if __name__ == "__main__":
    sys.exit(main())
