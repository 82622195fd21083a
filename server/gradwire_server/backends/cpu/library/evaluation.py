"""The ops that call NumPy or SciPy themselves, on pieces of a batch that the pool's threads share."""

from collections.abc import Sequence

from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.pool import Pool

# What a library needs on one thread, whatever the sizes.
_THREAD_BYTES = 1 << 18


def evaluate(pool: Pool, op: LibraryOp, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    def fill(*pieces: Array) -> None:
        results = op.results_of(*pieces[: len(inputs)])
        for piece, result in zip(pieces[len(inputs) :], results, strict=True):
            piece[...] = result

    elements = max(stack[0].size for stack in (*inputs, *outputs))
    flops = op.flops(*[Spec(stack.shape[1:], stack.dtype) for stack in inputs])
    parallel.in_pieces(pool, fill, *inputs, *outputs, elements=elements, flops=max(flops, 32 * elements))


def evaluation_workspace(op: LibraryOp, specs: Sequence[Spec], threads: int) -> int:
    """Given the specs of the inputs and then the outputs."""
    count = specs[0].shape[0]
    at_once = min(count, threads * max(1, parallel.PIECE * count // max(spec.size for spec in specs)))
    return op.temporaries * sum(spec.nbytes // count for spec in specs) * at_once + threads * _THREAD_BYTES
