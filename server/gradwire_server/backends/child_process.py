"""Evaluates an op in another process, for routines that would hold the GIL and so freeze the whole server.

This file is also that process's main program. It reads pickled calls until the server closes the pipe, or dies.
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Sequence

import numpy as np

from gradwire_graph.checks import Shape
from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, InternalError

# What Python, NumPy and SciPy take in the child.
CHILD_BYTES = 96 << 20
# A routine gets through a smaller matrix in a few milliseconds, and other threads have their turn between matrices.
_MIN_ELEMENTS = 128 * 128

# A child takes half a second to start, so two are kept: for a long call, and for the short ones beside it.
_idle: queue.Queue["subprocess.Popen[bytes]"] = queue.Queue(maxsize=2)


def is_needed(op: LibraryOp, shape: Shape) -> bool:
    """Given the shape of the first input, a stack with one batch axis."""
    return op.holds_gil and math.prod(shape[1:]) >= _MIN_ELEMENTS


def results_of(op: LibraryOp, inputs: Sequence[Array]) -> tuple[Array, ...]:
    child = _take()
    assert child.stdin
    assert child.stdout
    try:
        pickle.dump((op, inputs), child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        outcome: tuple[Array, ...] | Exception = pickle.load(child.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        _end(child)
        raise InternalError(f"{op.name}: the process that computed it ended with status {child.returncode}") from None
    except BaseException:
        _end(child)
        raise
    try:
        _idle.put_nowait(child)
    except queue.Full:
        _end(child)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _take() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(queue.Empty):
        if (child := _idle.get_nowait()).poll() is None:
            return child
        _end(child)
    # It is run by its path, so that it imports none of the server. BLAS has one thread there, as it has here.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with contextlib.suppress(OSError), child:  # which closes its pipes, and waits for it
        pass


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which finishes its calls first
    np.seterr(all="ignore")
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError, BrokenPipeError):
        os.dup2(2, 1)  # whatever LAPACK prints must not pass for a reply
        while True:
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _outcome(op: LibraryOp, inputs: Sequence[Array]) -> tuple[Array, ...] | Exception:
    try:
        return op.results_of(*inputs)
    except (GradwireError, MemoryError) as error:
        return error


if __name__ == "__main__":
    _serve()
