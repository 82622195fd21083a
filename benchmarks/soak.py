"""Send a server a million calls of every sort, and show that its memory stays flat.

The mix is what weeks of use would bring: shapes that never repeat, errors, cancellations, timeouts, chunked
calls, losses over held arrays, and clients that come and go. Results are checked.
"""

import argparse
import concurrent.futures
import statistics
import sys

import numpy as np

import gradwire
from sides import started

ROUND = 1000
# Until then kernels compile, and the caches of shapes fill.
WARM_UP = 0.2
FLAT_MB = 20


def one_round(address: str, rng: np.random.Generator) -> None:
    """A thousand calls, from a new client."""
    eye, large = np.eye(8, dtype=np.float32), np.eye(600, dtype=np.float32)
    with gradwire.Client(address) as client:
        checked = [(client.inverse_grad.future(y, y), -y) for y in [large, large[:200, :200], *[eye] * 668]]
        checked += [(client.qr_grad.future(eye, eye, None, eye), eye) for _ in range(200)]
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    rounds, rng = max(10, parser.parse_args().calls // ROUND), np.random.default_rng(0)
    megabytes = []
    with started("gradwire", "--metrics-listen", "127.0.0.1:0") as server:
        for done in range(1, rounds + 1):
            one_round(server.address, rng)
            megabytes.append(server.memory("VmRSS") / 1e6)
            if done % (tenth := rounds // 10) == 0:
                print(f"{done * ROUND:>10,} calls  {statistics.median(megabytes[-tenth:]):6.0f} MB", flush=True)
    warm = megabytes[int(WARM_UP * rounds) :]
    growth = statistics.median(warm[-tenth:]) - statistics.median(warm[:tenth])
    print(f"growth after the first {WARM_UP:.0%}: {growth:+.1f} MB; target under {FLAT_MB}")
    return int(growth >= FLAT_MB)


if __name__ == "__main__":
    sys.exit(main())
