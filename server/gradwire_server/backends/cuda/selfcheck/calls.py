"""Calls of the five core gradients, which are compiled and run as the server would: as stacks of any length."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.plans import Plan, plan_call
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_server.backends.cuda.selfcheck.inputs import Inputs


class GradientCase(NamedTuple):
    op: str
    arrays: dict[str, Array]
    params: tuple[tuple[str, Hashable], ...] = ()
    faults: tuple[tuple[int, int], ...] = ()  # the items that must fail, each with its code

    @property
    def plan(self) -> Plan:
        tensors = [(name, self.arrays[name]) for name in GRADIENTS[self.op].tensors if name in self.arrays]
        return plan_call(self.op, tuple((name, array.shape, array.dtype) for name, array in tensors), self.params)

    def __str__(self) -> str:
        arrays = [f"{name}={array.dtype}{list(array.shape)}" for name, array in self.arrays.items()]
        return f"{self.op}({', '.join(arrays + [f'{name}={value}' for name, value in self.params])})"


def cases(inputs: Inputs) -> Iterator[GradientCase]:
    """Matrices of order 2 get generated code, and the larger ones the library's routines."""
    dtype, random = inputs.dtype, inputs.random
    for n in 2, 12:
        arrays = {"out": random(9, n, n), "out_grad": random(9, n, n).real.astype(np.float16)}
        yield GradientCase("inverse_grad", arrays)

    for m, n in (2, 2), (5, 3), (3, 5):
        factors = np.linalg.qr(inputs.well_conditioned(5, m, n).astype(dtypes.compute_dtype(dtype)))
        q, r = (factor.astype(dtype) for factor in factors)
        r[3, 0, 0] = 0
        arrays = {"q": q, "r": r, "q_grad": random(*q.shape), "r_grad": random(*r.shape)}
        yield GradientCase("qr_grad", arrays, faults=((3, 1),))

    yield GradientCase("lu_unpack_grad", {"l_grad": random(3, 7, 5), "u_grad": random(3, 5, 5)})
    diagonal = (("offset", 1), ("wrap", True), ("batch_dims", 1))
    yield GradientCase("fill_diagonal_grad", {"out_grad": random(3, 9, 3)}, diagonal)

    def reduction(kind: str, x: Array) -> GradientCase:
        arrays = {"x": x, "out_grad": random(len(x), *x.shape[2:])}
        return GradientCase("reduce_grad", arrays, (("kind", kind), ("axes", (1,))))

    # Flushing subnormals would turn the first row to zeros.
    rows = random(3, 131)
    rows[0] *= np.finfo(dtypes.compute_dtype(dtype)).tiny / 16 if dtype in dtypes.COMPUTE else 1
    yield reduction("frobenius_norm", rows)
    # Each kind is a formula over the same few forms of kernel, so one dtype checks it.
    if dtype == dtypes.FLOAT32:
        yield from (reduction(kind, random(3, 70, 5)) for kind in ("mean", "amax", "prod", "logsumexp"))
