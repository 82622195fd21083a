"""The ops that have no routine on a GPU. NumPy or SciPy evaluates them on the host, with a copy each way."""

import numpy as np

from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import Pointer


def evaluate(kernels: HandWritten, op: LibraryOp, *specs: Spec) -> Routine:
    """Its temporaries are in the host's memory, as `borrowed_bytes` allows for."""
    device, count = kernels.device, op.arity or 0

    def queue(*pointers: Pointer) -> None:
        given = zip(pointers[:count], specs[:count], strict=True)
        inputs = [np.ndarray(spec.shape, spec.dtype, device.read(pointer)) for pointer, spec in given]
        with np.errstate(all="ignore"):
            for pointer, spec, result in zip(pointers[count:], specs[count:], op.results_of(*inputs), strict=True):
                device.write(pointer, np.asarray(result, spec.dtype).ravel().view(np.uint8))

    return Routine([], queue, in_python=True)
