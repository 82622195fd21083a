"""Time a step of logistic regression over Dask, and count its bytes, at one and at ten times the data.

Two local workers each have an embedded server, and all share this host's cores. Bytes are those that crossed the
loopback interface, so they count Dask's own messages and TCP's headers too. Linux only.
"""

import argparse
import statistics
import time

import dask.array as da
import numpy as np
import psutil

import gradwire.dask
from gradwire_server import host

COLUMNS = 50


def loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure(cluster: gradwire.dask.Cluster, rows: int, blocks: int, steps: int) -> str:
    def loss(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        scores = x @ w
        return np.sum(np.logaddexp(0, scores) - y * scores)

    x = da.random.default_rng(0).random((rows, COLUMNS), chunks=(rows // blocks, -1))
    y, w = x[:, 0].round(), np.full(COLUMNS, 0.01)
    times, sizes = [], []
    step = cluster.value_and_grad(loss, x, y, retrace=False)
    for _ in range(1 + steps):
        start, before = time.perf_counter(), loopback_bytes()
        _, gradient = step(w)
        times.append(time.perf_counter() - start)
        sizes.append(loopback_bytes() - before)
    step.close()
    right = ((1 / (1 + np.exp(-x @ w)) - y) @ x).compute(scheduler="threads")
    if not np.allclose(gradient, right, rtol=1e-9):
        raise SystemExit("a result is wrong")
    first = f"{(x.nbytes + y.nbytes) / 1e6:10,.0f}{blocks:8}{times[0]:15.2f}{sizes[0] / 1e6:10,.0f}"
    return f"{first}{1e3 * statistics.median(times[1:]):15.1f}{statistics.median(sizes[1:]) / 1e3:10,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=800_000, help="of the smaller data")
    parser.add_argument("--steps", type=int, default=21)
    options = parser.parse_args()
    print(f"{host.processor_name()}, {host.usable_cores()} cores; the median of {options.steps} steps\n")
    print(f"{'data, MB':>10}{'blocks':>8}{'first step, s':>15}{'MB':>10}{'a step, ms':>15}{'kB':>10}")
    for scale, blocks in (1, 8), (10, 8), (10, 80):
        with gradwire.dask.Cluster(device="cpu") as cluster:
            print(measure(cluster, scale * options.rows, blocks, options.steps), flush=True)


if __name__ == "__main__":
    main()
