"""The ops that call NumPy or SciPy themselves, on pieces of a batch that the pool's threads share."""

from collections.abc import Sequence

from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends import child_process
from gradwire_server.backends.cpu.library import parallel
from gradwire_server.backends.cpu.pool import Pool

# What a library needs on one thread, whatever the sizes.
_THREAD_BYTES = 1 << 18


def evaluate(pool: Pool, op: LibraryOp, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    in_child = child_process.is_needed(op, inputs[0].shape)

    def fill(*pieces: Array) -> None:
        if len(pieces[0]) == 1 and op.item_rank == 1:
            # NumPy's running totals hold the GIL over a stack of a few rows, however long, but not over a vector.
            pieces = tuple([piece[0] for piece in pieces])
        given = pieces[: len(inputs)]
        results = child_process.results_of(op, given) if in_child else op.results_of(*given)
        for piece, result in zip(pieces[len(inputs) :], results, strict=True):
            piece[...] = result

    elements = max(stack[0].size for stack in (*inputs, *outputs))
    flops = op.flops(*[Spec(stack.shape[1:], stack.dtype) for stack in inputs])
    pool = Pool(1) if in_child else pool  # each thread would start a process of its own
    parallel.in_pieces(pool, fill, *inputs, *outputs, elements=elements, flops=max(flops, 32 * elements))


def evaluation_workspace(op: LibraryOp, specs: Sequence[Spec], threads: int) -> int:
    """Given the specs of the inputs and then the outputs."""
    count = specs[0].shape[0]
    fixed_bytes = threads * _THREAD_BYTES
    if child_process.is_needed(op, specs[0].shape):
        threads, fixed_bytes = 1, child_process.CHILD_BYTES
    at_once = min(count, threads * max(1, parallel.PIECE * count // max(spec.size for spec in specs)))
    return op.temporaries * sum(spec.nbytes // count for spec in specs) * at_once + fixed_bytes
