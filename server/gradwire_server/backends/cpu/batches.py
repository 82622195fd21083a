"""Computes a batch of one gradient call: in pieces that fit the cache, each by its kernel or its formula."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradwire_graph.graph import Op, infer
from gradwire_graph.reference import Evaluator
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu import library
from gradwire_server.backends.cpu.kernels import Kernel
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops import can_fail, formula
from gradwire_server.ops.layout import Signature

# The temporaries for a piece this large stay in cache.
_PIECE_BYTES = 1 << 19
# For a batch this small, Python's cost outweighs the arithmetic.
_SMALL_BYTES = 1 << 13
# What a thread needs for a piece of any size: Python's objects, and NumPy's buffers.
_THREAD_BYTES = 1 << 19

# By the name of the op. Each takes the op's attributes by keyword, but for `complete`, which shows in the shapes.
ROUTINES: dict[str, Callable[..., None]] = {
    "matmul": library.matmul,
    "lu": library.lu,
    "lu_solve": library.lu_solve,
    "lu_inverse": library.lu_inverse,
    "cholesky_factor": library.cholesky,
    "cholesky_inverse": library.cholesky_inverse,
    "sandwich": library.sandwich,
    "substitute": library.substitute,
    "qr": library.qr,
}


def run_library(pool: Pool, op: Op, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    ROUTINES[op.name](pool, *inputs, *outputs, **({} if op.name == "qr" else vars(op)))


def compute(
    pool: Pool, signature: Signature, kernel: Kernel | None, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    """From the stacks that are present, fills the results, and then the codes if the op can fail."""
    if kernel and not signature.bytes_cast:
        # It has no temporaries to keep in cache, and shares out the whole batch itself.
        _launch(pool, signature, kernel, inputs, outputs)
        return

    def run(start: int, stop: int) -> None:
        sources, targets = ([stack[start:stop] for stack in side] for side in (inputs, outputs))
        with np.errstate(all="ignore"):
            if kernel:
                _launch_with_casts(pool, signature, kernel, sources, targets)
            else:
                _evaluate_formula(pool, signature, sources, targets)

    # A kernel's only temporaries are its casts, which may be no more than a reduction's small cotangent.
    temporary_bytes = signature.bytes_cast if kernel else signature.bytes_moved
    pool.split(len(outputs[0]), max(1, _PIECE_BYTES // temporary_bytes), run)


def workspace(signature: Signature, count: int, threads: int) -> int:
    """The most bytes that `compute` allocates, where the stacks are all in the dtype to compute in."""
    piece = max(1, _PIECE_BYTES // signature.bytes_moved)
    return min(count, threads * piece) * signature.workspace + threads * _THREAD_BYTES


def _launch(
    pool: Pool, signature: Signature, kernel: Kernel, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    if can_fail(signature):
        outputs[-1].fill(0)
    present = iter(inputs)
    kernel(pool, signature, *[item and next(present) for item in signature.inputs], *outputs)


def _launch_with_casts(
    pool: Pool, signature: Signature, kernel: Kernel, inputs: Sequence[Array], outputs: Sequence[Array]
) -> None:
    dtype, results, codes = signature.compute, outputs[: len(signature.results)], outputs[len(signature.results) :]
    computed = [stack if stack.dtype == dtype else np.empty(stack.shape, dtype) for stack in results]
    _launch(pool, signature, kernel, [stack.astype(dtype, copy=False) for stack in inputs], [*computed, *codes])
    for stack, values in zip(results, computed, strict=True):
        if values is not stack:
            dtypes.round_into(stack, values)


def _evaluate_formula(pool: Pool, signature: Signature, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    count = padded = len(outputs[0])
    if count * signature.bytes_moved <= _SMALL_BYTES and count & (count - 1):
        # Batches of small calls come in every size, and building a graph for each would cost more than running it.
        padded = 1 << count.bit_length()
        inputs = [np.concatenate([stack, stack[: padded - count]]) for stack in inputs]
    for stack, result in zip(outputs, _evaluator(pool, signature, padded)(inputs), strict=True):
        stack[...] = result[:count]


# Like the formulas, these are small whatever their sizes.
@functools.lru_cache(maxsize=256)
def _evaluator(pool: Pool, signature: Signature, count: int) -> Evaluator:
    return Evaluator(formula(signature, count), dict.fromkeys(ROUTINES, functools.partial(_evaluate_by_library, pool)))


def _evaluate_by_library(pool: Pool, op: Op, *inputs: Array) -> tuple[Array, ...]:
    specs = _result_specs(op, *[(stack.shape, stack.dtype) for stack in inputs])
    outputs = tuple([np.empty(spec.shape, spec.dtype) for spec in specs])
    run_library(pool, op, inputs if op.name == "matmul" else [np.ascontiguousarray(each) for each in inputs], outputs)
    return outputs


@functools.lru_cache(maxsize=1024)
def _result_specs(op: Op, *inputs: tuple[tuple[int, ...], DType]) -> tuple[Spec, ...]:
    return infer(op, *[Spec(*each) for each in inputs])
