"""The ops that are not generated code on the CPU, but the library's routines."""

from collections.abc import Callable, Sequence

from gradwire_graph.graph import Op
from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu import library
from gradwire_server.backends.cpu.pool import Pool

# By the name of the op. Each takes the op's attributes by keyword, but for `complete`, which shows in the shapes.
_ROUTINES: dict[str, Callable[..., None]] = {
    "matmul": library.matmul,
    "lu": library.lu,
    "lu_solve": library.lu_solve,
    "lu_inverse": library.lu_inverse,
    "cholesky_factor": library.cholesky,
    "cholesky_inverse": library.cholesky_inverse,
    "substitute": library.substitute,
    "qr": library.qr,
}


def run(pool: Pool, op: Op, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Fills the outputs. Every array is a stack with one batch axis."""
    if isinstance(op, LibraryOp):
        library.evaluate(pool, op, inputs, outputs)
    else:
        _ROUTINES[op.name](pool, *inputs, *outputs, **({} if op.name == "qr" else vars(op)))


def workspace(op: Op, specs: Sequence[Spec], threads: int) -> int:
    """The most bytes that `run` allocates, given the specs of the inputs and then the outputs."""
    if isinstance(op, LibraryOp):
        return library.evaluation_workspace(op, specs, threads)
    return library.workspace(_ROUTINES[op.name].__name__, *specs, threads=threads)
