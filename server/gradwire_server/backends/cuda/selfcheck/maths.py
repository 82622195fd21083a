"""A named node for each thing that CUDA's own maths or atomics would get wrong, and for random draws."""

from collections.abc import Iterator

import numpy as np

from gradwire_graph.graph import Node, apply
from gradwire_graph.ops.indexing import Scatter
from gradwire_graph.reference import Routines
from gradwire_server.backends.cuda.selfcheck.inputs import Inputs

# NumPy's vector code for a power need not be exact either, but the C library's for long doubles is.
ON_HOST: Routines = {"power": lambda op, x, y: np.power(x, y, dtype=np.result_type(x, np.longdouble))}


def cases(inputs: Inputs) -> Iterator[tuple[str, Node]]:
    if inputs.dtype.kind == "c":
        return

    def given(*values: float) -> Node:
        return inputs.node(np.array(values, inputs.dtype))

    tiny = float(np.finfo(inputs.dtype).tiny)
    x = given(-2.5, -0.3, 0.7, 3.5, 11)
    yield "erf", apply("erf", x)
    yield "gammaln", apply("gammaln", x)
    yield "j1", apply("j1", x)
    yield "i0e of a large number", apply("i0e", given(100, 800))
    yield "ndtri of a subnormal", apply("ndtri", given(tiny / 64, 0.3))
    yield "a function that runs on the host", apply("betainc", given(200, 2), given(200, 3), given(0.48, 0.3)) * 2

    # The differences are zero, so no error at all is allowed.
    powers = apply("power", given(19, 3, 2, 2, 81), given(2, 1, 11, -20, 0.75))
    yield "an exact power", powers - given(361, 3, 2048, 2.0**-20, 27)

    # Subnormal terms, and normal terms whose total is subnormal.
    terms = given(tiny / 8, tiny / 4, 0, 1.25 * tiny, -tiny)
    yield "a scatter of subnormals", Scatter(2)(terms, inputs.node(np.array([0, 0, 0, 1, 1], np.int32)))

    # One wrong bit anywhere in the hash changes half of the bits that it gives.
    words = [inputs.node(np.array([0, 2**32 - 1, 0x13198A2E + each], np.uint32)) for each in range(4)]
    hashes = apply("threefry", *words)
    yield "the high word of a hash", hashes
    yield "the low word of a hash", hashes.astype(words[0].dtype)
    yield "a normal draw", apply("to_normal", given(-0.9999999, -0.3, 0.01, 0.999))
