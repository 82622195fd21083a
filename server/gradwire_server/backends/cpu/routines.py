"""The ops that are not generated code on the CPU: the library's routines, and the hand-written kernels."""

import functools
from collections.abc import Sequence

from gradwire_graph.graph import Op
from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu import batches, library
from gradwire_server.backends.cpu.kernels import KernelCache, recipe_for
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops import KernelCall, signature_of


def run(pool: Pool, op: Op, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Fills the outputs of a library op or a `KernelCall`. Every array is a stack with one batch axis."""
    if isinstance(op, KernelCall):
        batches.compute(pool, op.signature, _kernels().ready_for(op.signature), inputs, outputs)
    elif isinstance(op, LibraryOp):
        library.evaluate(pool, op, inputs, outputs)
    else:
        batches.run_library(pool, op, inputs, outputs)


def workspace(op: Op, specs: Sequence[Spec], threads: int) -> int:
    """The most bytes that `run` allocates, given the specs of the inputs and then the outputs."""
    if isinstance(op, KernelCall):
        return batches.workspace(op.signature, op.count, threads)
    if isinstance(op, LibraryOp):
        return library.evaluation_workspace(op, specs, threads)
    return library.workspace(batches.ROUTINES[op.name].__name__, *specs, threads=threads)


def has_kernel(op: Op, specs: Sequence[Spec]) -> bool:
    """Whether a gradient op, with inputs of these specs, should become a `KernelCall`."""
    signature = signature_of(op, specs)
    return signature.gradient is not None and not signature.gradient.moves_only and recipe_for(signature) is not None


@functools.cache
def _kernels() -> KernelCache:
    return KernelCache()
