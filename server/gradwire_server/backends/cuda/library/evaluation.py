"""The ops that have no routine on a GPU. Python evaluates them, with CuPy or on the host."""

import numpy as np

from gradwire_graph.ops.library import HOST, LibraryOp
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.library.routine import Routine
from gradwire_server.backends.cuda.pointer import Pointer


def evaluate(kernels: HandWritten, op: LibraryOp, *specs: Spec) -> Routine:
    """It allocates its temporaries itself, as `borrowed_bytes` allows for."""
    device, count = kernels.device, op.arity or 0

    def queue(*pointers: Pointer) -> None:
        arrays = [*map(device.view, pointers, specs)]
        with np.errstate(all="ignore"):
            if op.on_host:
                results = op.results_of(HOST, *map(device.to_host, arrays[:count]))
            else:
                results = op.results_of(device.libraries, *arrays[:count])
            for array, result in zip(arrays[count:], results, strict=True):
                array[...] = device.libraries.np.asarray(result)

    return Routine([], queue, in_python=True)
