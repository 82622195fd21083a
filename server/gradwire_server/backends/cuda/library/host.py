"""The ops that have no routine on a GPU. NumPy or SciPy evaluates them on the host, with a copy each way."""

import numpy as np

from gradwire_graph.ops.library import LibraryOp
from gradwire_proto.spec import Spec
from gradwire_server.backends import child_process
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import Pointer


def evaluate(kernels: HandWritten, op: LibraryOp, *specs: Spec) -> Routine:
    """Its temporaries are in the host's memory, as `borrowed_bytes` allows for."""
    device, count = kernels.device, op.arity or 0
    in_child = child_process.is_needed(op, specs[0].shape)

    def queue(*pointers: Pointer) -> None:
        given = zip(pointers[:count], specs[:count], strict=True)
        inputs = [np.ndarray(spec.shape, spec.dtype, device.read(pointer)) for pointer, spec in given]
        with np.errstate(all="ignore"):
            results = child_process.results_of(op, inputs) if in_child else op.results_of(*inputs)
            for pointer, spec, result in zip(pointers[count:], specs[count:], results, strict=True):
                device.write(pointer, np.asarray(result, spec.dtype).ravel().view(np.uint8))

    return Routine([], queue, in_python=True)
