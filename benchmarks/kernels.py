"""Time gradwire's kernels beside PyTorch's backward and JAX's jitted VJP, on data already on the device.

All three run in this process, on the same cores and with the same malloc settings. Forward passes are
not timed, every result is written out in full, and the three results must agree.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path

# JAX would otherwise take most of the card for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from contestants import Contestant, OnCpu, OnCuda
from gradwire_server import host
from gradwire_server.backends import open_backend
from gradwire_server.backends.base import DeviceError
from rounds import ROUNDS, blas_in_use, interleave, never_return_memory, seconds_per_call
from workloads import WORKLOADS, Workload, random

# After a call, a library's threads spin for a while, on cores that the next library needs.
SETTLE_SECONDS = {"cpu": 0.02, "cuda": 0.0}


def finished(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return tensor


def by_torch(outputs: tuple[torch.Tensor, ...], x: torch.Tensor, grads: list[np.ndarray]) -> Contestant:
    cotangents = [torch.from_numpy(grad).to(x.device) for grad in grads]

    def run() -> torch.Tensor:
        (dx,) = torch.autograd.grad(outputs, x, cotangents, retain_graph=True)
        # A sum's gradient is only a broadcast view, and a conjugate only a flag, until they are written out.
        return finished((dx.contiguous() if 0 in dx.stride() else dx).resolve_conj())

    return Contestant(run, lambda dx: dx.cpu().numpy())


def by_jax(workload: Workload, x: np.ndarray, grads: list[np.ndarray], outputs: list[np.ndarray]) -> Contestant:
    theirs, pull_back = jax.vjp(workload.in_jax, jax.device_put(x))
    if workload.op == "qr":  # the two libraries may give a column of Q different signs or phases
        turn = outputs[1].diagonal(0, -2, -1) / np.asarray(theirs[1]).diagonal(0, -2, -1)
        turn /= np.abs(turn)
        grads = [grads[0] * turn[..., None, :], grads[1] * turn.conj()[..., None]]
    cotangents = tuple(jax.device_put(grad.conj()) for grad in grads)
    # The forward's residuals are arguments, so that XLA cannot fold them into constants.
    backward = jax.jit(lambda pull_back, cotangents: pull_back(cotangents)[0])
    return Contestant(lambda: backward(pull_back, cotangents).block_until_ready(), lambda dx: np.conj(np.asarray(dx)))


def prepare(
    workload: Workload, dtype: np.dtype, ours: OnCpu | OnCuda, options: argparse.Namespace
) -> dict[str, Contestant]:
    rng = np.random.default_rng(0)
    x = workload.input(rng, dtype)
    leaf = torch.from_numpy(x).to(options.device).requires_grad_()
    graph = workload.in_torch(leaf)
    outputs = [np.ascontiguousarray(output.detach().resolve_conj().cpu().numpy()) for output in graph]
    grads = [random(rng, output.shape, output.dtype) for output in outputs]
    contestants = {
        "gradwire": ours(*workload.call(x, outputs, grads)),
        "torch": by_torch(graph, leaf, grads),
        "jax": by_jax(workload, x, grads, outputs),
    }
    if options.compile and dtype.kind != "c":  # Inductor generates no code for complex numbers
        torch.compiler.reset()
        contestants["torch_compile"] = by_torch(torch.compile(workload.in_torch)(leaf), leaf, grads)
    return contestants


def check(name: str, contestants: dict[str, Contestant], dtype: np.dtype) -> None:
    results = {who: each.to_numpy(each.run()) for who, each in contestants.items()}
    ours = results.pop("gradwire")
    for who, theirs in results.items():
        error = np.abs(ours - theirs).max() / np.abs(theirs).max()
        if not error < 1000 * np.finfo(dtype).eps:
            raise SystemExit(f"{name}: gradwire and {who} differ by {error:.2g} of the largest value")


def time_all(runs: dict[str, Callable[[], object]], device: str, rounds: int) -> dict[str, float]:
    pause = SETTLE_SECONDS[device]
    return interleave({who: functools.partial(seconds_per_call, run, pause) for who, run in runs.items()}, rounds)


def show_limits(device: str, rounds: int) -> None:
    n = 2048 if device == "cpu" else 8192
    a, b = torch.randn(n, n, device=device), torch.empty(n, n, device=device)
    runs = {"copy": lambda: finished(b.copy_(a)), "gemm": lambda: finished(torch.mm(a, a, out=b))}
    if device == "cpu":
        runs["numpy"] = lambda: np.matmul(a.numpy(), a.numpy(), out=b.numpy())
    with threadpool_limits(host.usable_cores(), user_api="blas"):
        seconds = time_all(runs, device, rounds)
    copy, gemm = seconds.pop("copy"), min(seconds.values())
    print(f"\nLimits, on float32 {n}x{n}:")
    print(f"  copy {copy * 1e3:9.3f} ms  {2 * a.nbytes / copy / 1e9:8.1f} GB/s, read and written")
    print(f"  gemm {gemm * 1e3:9.3f} ms  {2 * n**3 / gemm / 1e9:8.1f} GFLOP/s")


def run_table(workloads: list[Workload], dtype: np.dtype, ours: OnCpu | OnCuda, options: argparse.Namespace) -> list:
    columns = ["gradwire", "torch", "jax", *["torch_compile"] * options.compile]
    print(f"\n{f'{dtype}, ms':<34}" + "".join(f"{who:>14}" for who in columns) + f"{'ratio':>9}")
    rows, ratios = [], []
    for workload in workloads:
        name, contestants = f"{workload} {dtype}", prepare(workload, dtype, ours, options)
        check(name, contestants, dtype)
        seconds = time_all({who: each.run for who, each in contestants.items()}, options.device, options.rounds)
        rows.append({"workload": name} | {f"{who}_s": value for who, value in seconds.items()})
        ratios.append(min(value for who, value in seconds.items() if who != "gradwire") / seconds["gradwire"])
        elements = "".join(f"{seconds[who] * 1e3:14.3f}" if who in seconds else " " * 14 for who in columns)
        print(f"{workload!s:<34}{elements}{ratios[-1]:8.2f}x", flush=True)
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    print(f"Against the faster peer: geometric mean {mean:.2f}x, median {median:.2f}x, least {min(ratios):.2f}x")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the times, in seconds")
    parser.add_argument("--dtypes", default="float32,float64,complex64", help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the workloads whose names hold this")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    compiling = "also time torch.compile (default: on a GPU only)"
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help=compiling)
    options = parser.parse_args()
    options.compile = options.device == "cuda" if options.compile is None else options.compile

    never_return_memory()
    torch.set_num_threads(host.usable_cores())
    jax.config.update("jax_platforms", options.device)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in gradwire and PyTorch
    if options.compile:
        importlib.import_module("torch._functorch.config").donated_buffer = False  # or no retain_graph
    try:
        ours = OnCpu() if options.device == "cpu" else OnCuda(open_backend("cuda"))
    except DeviceError as error:
        raise SystemExit(f"cannot use the GPU: {error}") from None
    print(f"{ours.backend.name}; PyTorch {torch.__version__}, JAX {jax.__version__}; {options.rounds} rounds")
    print(blas_in_use())

    rows = []
    for dtype in map(np.dtype, options.dtypes.split(",")):
        chosen = [each for each in WORKLOADS if each.takes(dtype) and options.only in str(each)]
        if chosen:
            rows += run_table([w.for_gpu() if options.device == "cuda" else w for w in chosen], dtype, ours, options)
        if options.json:  # after each table, so that a time limit loses only the one in progress
            options.json.write_text(json.dumps(rows, indent=2) + "\n")
    show_limits(options.device, options.rounds)


if __name__ == "__main__":
    main()
