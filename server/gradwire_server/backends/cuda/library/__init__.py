"""The library calls of an executable, over cuBLAS, cuSOLVER, cuFFT and hand-written kernels.

Each is planned from its op and its arrays' specs into a `Routine`.
"""

from collections.abc import Callable, Sequence

from gradwire_graph.graph import Op
from gradwire_graph.ops.decompositions import EighRoutine, SvdRoutine
from gradwire_graph.ops.factorisations import CholeskyFactor, CholeskyInverse, Lu, LuInverse, LuSolve, Substitute
from gradwire_graph.ops.library import LibraryOp
from gradwire_graph.ops.linalg import Matmul, Qr
from gradwire_graph.ops.sequences import Argsort, Cumprod, Cumsum, Fft, Irfft, Rfft
from gradwire_proto.spec import Spec
from gradwire_server.backends import child_process
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.library import (
    factorisations,
    fourier,
    gradients,
    host,
    products,
    sequences,
    solves,
    spectra,
)
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import Pointer, room_for
from gradwire_server.compiler.executable import LibraryCall
from gradwire_server.compiler.gradient_routines import GradientRoutine

__all__ = ["Library", "Routine", "borrowed_bytes"]


# Each takes the kernels, the op, and the specs of its inputs and then its outputs.
_PLANNERS: dict[type[Op], Callable[..., Routine]] = {
    Lu: factorisations.lu,
    CholeskyFactor: factorisations.cholesky,
    Qr: factorisations.qr,
    Substitute: solves.substitute,
    LuSolve: solves.lu_solve,
    LuInverse: solves.lu_inverse,
    CholeskyInverse: solves.cholesky_inverse,
    EighRoutine: spectra.eigh,
    SvdRoutine: spectra.svd,
    Fft: fourier.fft,
    Rfft: fourier.rfft,
    Irfft: fourier.irfft,
    Cumsum: sequences.running_total,
    Cumprod: sequences.running_total,
    Argsort: sequences.argsort,
    GradientRoutine: gradients.gradient,
}


class Library:
    def __init__(self, kernels: HandWritten) -> None:
        self._kernels = kernels

    def workspace(self, op: Op, specs: Sequence[Spec]) -> int:
        """The bytes of a call's temporaries, given the specs of its inputs and then its outputs."""
        return products.workspace_bytes(specs) if isinstance(op, Matmul) else room_for(self.plan(op, specs).temporaries)

    def plan(self, op: Op, specs: Sequence[Spec]) -> Routine:
        """Of any call but a product."""
        if isinstance(op, LibraryOp) and op.on_host:
            return host.evaluate(self._kernels, op, *specs)
        return _PLANNERS[type(op)](self._kernels, op, *specs)

    def multiply(
        self, specs: Sequence[Spec], strides: Sequence[Sequence[int]], pointers: Sequence[Pointer], workspace: Pointer
    ) -> None:
        products.multiply(self._kernels, specs, strides, pointers, workspace)


def borrowed_bytes(call: LibraryCall) -> int:
    """What a call takes of the host's memory."""
    if not (isinstance(call.op, LibraryOp) and call.op.on_host):
        return 0
    nbytes = call.op.temporaries * sum(each.address.buffer.nbytes for each in call.inputs + call.outputs)
    in_child = child_process.is_needed(call.op, call.inputs[0].shape_for(1))
    return nbytes + child_process.CHILD_BYTES if in_child else nbytes
