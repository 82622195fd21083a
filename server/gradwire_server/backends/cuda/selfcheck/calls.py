"""Single calls that run every hand-written kernel of the gradients."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gradwire_graph.ops.gradients.reductions import KINDS
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_server.backends.cuda.selfcheck.inputs import LARGE, LONG, Inputs


class Call(NamedTuple):
    op: str
    arrays: dict[str, Array]
    params: tuple[tuple[str, Hashable], ...] = ()

    def __str__(self) -> str:
        arrays = [f"{name}={array.dtype}{list(array.shape)}" for name, array in self.arrays.items()]
        return f"{self.op}({', '.join(arrays + [f'{name}={value}' for name, value in self.params])})"


def cases(inputs: Inputs) -> Iterator[Call]:
    dtype, random = inputs.dtype, inputs.random
    yield Call("inverse_grad", {"out": random(70, 4, 4), "out_grad": random(70, 4, 4)})
    # The second is too large for its kernel, so it runs as a formula.
    for shape in (70, 4, 4), (2, LARGE, LARGE):
        yield Call("inverse_grad", {"out": random(*shape), "out_grad": random(*shape).real.astype(np.float16)})

    for m, n in (5, 3), (3, 5):
        factors = np.linalg.qr(inputs.well_conditioned(9, m, n).astype(dtypes.compute_dtype(dtype)))
        q, r = (factor.astype(dtype) for factor in factors)
        yield Call("qr_grad", {"q": q, "r": r, "q_grad": random(*q.shape), "r_grad": random(*r.shape)})

    yield Call("lu_unpack_grad", {"l_grad": random(3, 7, 5), "u_grad": random(3, 5, 5)})
    diagonal = (("offset", 1), ("wrap", True), ("batch_dims", 1))
    yield Call("fill_diagonal_grad", {"out_grad": random(3, 9, 3)}, diagonal)

    for kind, allowed in KINDS.items():
        if dtype in allowed and kind not in ("max", "min"):
            for axis, kept in (1, 5), (2, 9):
                arrays = {"x": random(3, 9, 5), "out_grad": random(3, kept)}
                yield Call("reduce_grad", arrays, (("kind", kind), ("axes", (axis,))))

    # A slice long enough to be cut into segments, and one that flushing subnormals would turn to zeros.
    norm = (("kind", "frobenius_norm"), ("axes", (0,)))
    tiny = np.finfo(dtypes.compute_dtype(dtype)).tiny / 16
    for x in (random(LONG), (random(8) * tiny).astype(dtype)):
        yield Call("reduce_grad", {"x": x, "out_grad": np.ones((), dtype)}, norm)
