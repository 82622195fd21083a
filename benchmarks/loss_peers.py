"""JAX, PyTorch and torch.compile, each in a process of its own, since they can hang or compile for minutes."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import types
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gradwire_server import host
from losses import Problem
from rounds import never_return_memory, seconds_per_call

# OpenBLAS's threads spin for about a tenth of a second after their work.
PAUSE_SECONDS = 0.15
HANG_SECONDS = 20  # a peer that has compiled, and takes longer than this over a round, is taken to have hung

Step = Callable[[], tuple[Any, ...]]  # computes the results, and waits for them


def namespace(library: types.ModuleType, **extras: Callable) -> types.SimpleNamespace:
    """The `xp` that the losses take."""
    return types.SimpleNamespace(**vars(library) | extras)


def by_jax(problem: Problem, device: str) -> Step:
    # JAX would otherwise take most of the card for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jax.experimental.sparse import BCOO

    jax.config.update("jax_platforms", device)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in gradwire and PyTorch
    xp = namespace(
        jax.numpy,
        logsumexp=jax.nn.logsumexp,
        solve_lower=functools.partial(jax.scipy.linalg.solve_triangular, lower=True),
        eye_like=lambda n, x: jax.numpy.eye(n, dtype=x.dtype),
        relu=jax.nn.relu,
        scan=jax.lax.scan,
        jacobian=jax.jacfwd,  # JAX's own `jacobian` always goes by rows
        **{name: getattr(jax, name) for name in ("grad", "value_and_grad", "hessian", "vmap")},
    )
    arguments = [BCOO.from_scipy_sparse(x) if issparse(x) else jax.device_put(x) for x in problem.arrays]
    function = functools.partial(problem.loss, xp)
    step = jax.jit(jax.value_and_grad(function) if problem.needs_gradient else function).lower(*arguments).compile()
    return lambda: jax.block_until_ready(step(*arguments))


def by_torch(problem: Problem, device: str, *, compiled: bool = False) -> Step:
    import torch

    torch.set_num_threads(host.usable_cores())
    torch.cuda.empty_cache()
    xp = namespace(
        torch,
        solve_lower=lambda a, b: torch.linalg.solve_triangular(a, b[:, None], upper=False)[:, 0],
        eye_like=lambda n, x: torch.eye(n, dtype=x.dtype, device=x.device),
    )
    loss, arrays, _ = problem
    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss, dynamic=False)

    def tensor(x: Any) -> torch.Tensor:
        if issparse(x):
            return torch.sparse_csr_tensor(x.indptr, x.indices, x.data, x.shape, device=device, check_invariants=True)
        return torch.tensor(x, device=device)

    parameters, *data = map(tensor, arrays)
    parameters.requires_grad_()

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        value = loss(xp, parameters, *data)
        (gradient,) = torch.autograd.grad(value, parameters)
        if gradient.is_cuda:
            torch.cuda.synchronize()
        return value, gradient

    step()  # compiles
    return step


PEERS = {"jax": by_jax, "torch": by_torch, "torch_compile": functools.partial(by_torch, compiled=True)}


def serve(name: str, device: str, limit: int, connection: Connection) -> None:
    """A peer's main program. A request is a problem to prepare, or None to time a round of the last one."""
    os.setsid()  # so that the compilers that it starts can be ended with it
    never_return_memory()
    with contextlib.suppress(EOFError):
        while True:
            if request := connection.recv():
                problem, file = request
                signal.alarm(limit)  # the signal ends the process, even when it is stuck in native code
                step = PEERS[name](problem._replace(arrays=pickle.loads(file.read_bytes())), device)
            signal.alarm(HANG_SECONDS)
            reply = [np.array(each.tolist()) for each in step()] if request else seconds_per_call(step, PAUSE_SECONDS)
            signal.alarm(0)
            connection.send(reply)


class Peer:
    """Keeps its process from one problem to the next. Once that has ended, it answers None until the next problem."""

    def __init__(self, name: str, device: str, limit: int) -> None:
        self.name = name
        self.failure: str | None = None
        self._settings = name, device, limit
        self._process: multiprocessing.Process | None = None

    def prepare(self, problem: Problem, file: Path) -> list[np.ndarray] | None:
        """Compiles and warms up the problem, whose arrays are in `file`, and returns its results."""
        if not self._process:
            spawn = multiprocessing.get_context("spawn")
            self._connection, theirs = spawn.Pipe()
            self._process = spawn.Process(target=serve, args=(*self._settings, theirs))
            with theirs:
                self._process.start()
        self.failure = None
        return self._ask((problem._replace(arrays=[]), file))

    def time_round(self) -> float | None:
        return None if self.failure else self._ask(None)

    def close(self) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may not have made its group yet
            process.join()
            self._process = None

    def _ask(self, request: tuple[Problem, Path] | None) -> Any:
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            self.failure = "timed out" if self._process.exitcode == -signal.SIGALRM else "failed"
            self.close()
            return None
