"""Eigenvalues and singular values, over cuSOLVER and the kernels of spectra.cu.

A stack of small matrices goes to Jacobi's method, many at a time. Any other matrix goes alone to the routine that
LAPACK has under the same name. Either way, cuSOLVER's status becomes the matrix's code, and the host never reads it.
"""

from collections.abc import Iterator

from gradwire_graph.ops.decompositions import EighRoutine, SvdRoutine
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.library.routine import INT_BYTES, Routine, items, tiled
from gradwire_server.backends.cuda.pointer import Pointer

_MAX_JACOBI_ORDER = 32  # the limit of gesvdjBatched, and where PyTorch leaves syevjBatched
# Jacobi's routines take about a thousand elements of workspace for each matrix, however small, and count them in 32
# bits. So a large stack goes in groups, each of which is still enough to fill a GPU.
_MAX_GROUP = 1 << 14
_BY_COLUMNS, _BY_ROWS, _CONJUGATED_BY_ROWS = range(3)  # the layouts in spectra.cu


class _Steps:
    """What comes before and after cuSOLVER, for a stack of matrices."""

    def __init__(self, kernels: HandWritten, spec: Spec) -> None:
        self._device, self._spec = kernels.device, spec
        self._launch = tiled(kernels, "spectra.cu", spec.dtype)
        self._count = count = spec.shape[0]
        self.by_jacobi = count > 1 and max(spec.shape[1:]) <= _MAX_JACOBI_ORDER
        self.group_sizes = {min(count, _MAX_GROUP), (count - 1) % _MAX_GROUP + 1}
        self.temporaries = spec.nbytes, count * INT_BYTES, count * INT_BYTES  # the copies, the peaks and the infos

    def groups(self, *stacks: Pointer) -> Iterator[tuple[int, list[int]]]:
        """The size of each group, and where it starts in each of some stacks."""
        for first in range(0, self._count, _MAX_GROUP):
            starts = [stack.address + first * (stack.nbytes // self._count) for stack in stacks]
            yield min(_MAX_GROUP, self._count - first), starts

    def prepare(self, a: Pointer, copies: Pointer, peaks: Pointer, *, hermitian: bool, by_columns: bool) -> None:
        size, shape = self._spec.size, self._spec.shape
        self._device.zero(peaks)
        self._launch("find_peaks", size, a, peaks, *shape, int(hermitian))
        self._launch("scale_matrices", size, a, peaks, copies, *shape, int(hermitian), int(by_columns))

    def finish_values(self, values: Pointer, peaks: Pointer, infos: Pointer, codes: Pointer) -> None:
        k = min(self._spec.shape[1:])
        self._launch("finish_values", self._count * k, values, peaks, infos, codes, self._count, k)

    def finish_vectors(
        self, found: Pointer, peaks: Pointer, infos: Pointer, vectors: Pointer, spec: Spec, layout: int
    ) -> None:
        step = found.nbytes // self._count // spec.dtype.itemsize
        self._launch("finish_vectors", spec.size, found, peaks, infos, vectors, *spec.shape, step, layout)


def eigh(kernels: HandWritten, op: EighRoutine, spec: Spec, *_: Spec) -> Routine:
    (count, n, _n), dtype, solver, steps = spec.shape, spec.dtype, kernels.device.solver, _Steps(kernels, spec)

    def queue(a: Pointer, w: Pointer, v: Pointer, codes: Pointer, *rest: Pointer) -> None:
        copies, peaks, infos, work = rest
        steps.prepare(a, copies, peaks, hermitian=True, by_columns=True)
        if steps.by_jacobi:
            for size, (matrices, values, its_infos) in steps.groups(copies, w, infos):
                solver.syevj(dtype, n, size, matrices, values, its_infos, work)
        else:
            for matrix, values, info in items(count, copies, w, infos):
                solver.syevd(dtype, n, matrix, values, info, work)
        steps.finish_values(w, peaks, infos, codes)
        steps.finish_vectors(copies, peaks, infos, v, spec, _BY_COLUMNS)

    if steps.by_jacobi:
        work = max(solver.syevj_bytes(dtype, n, size) for size in steps.group_sizes)
    else:
        work = solver.syevd_bytes(dtype, n)
    return Routine([*steps.temporaries, work], queue)


def svd(kernels: HandWritten, op: SvdRoutine, spec: Spec, u_spec: Spec, _s: Spec, vh_spec: Spec, _: Spec) -> Routine:
    """gesvd takes no wide matrix. Read by columns, such a matrix is a tall one with the same factors, swapped."""
    (count, m, n), dtype, solver, steps = spec.shape, spec.dtype, kernels.device.solver, _Steps(kernels, spec)
    swapped = m < n and not steps.by_jacobi
    if steps.by_jacobi:
        layouts, found_bytes = (_BY_COLUMNS, _CONJUGATED_BY_ROWS), [count * side**2 * dtype.itemsize for side in (m, n)]
        work = max(solver.gesvdj_bytes(dtype, (size, m, n)) for size in steps.group_sizes)
    else:
        layouts = (_BY_ROWS, _BY_ROWS) if swapped else (_BY_COLUMNS, _BY_COLUMNS)
        found_bytes, work = [u_spec.nbytes, vh_spec.nbytes], solver.gesvd_bytes(dtype, max(m, n), min(m, n))

    def queue(a: Pointer, u: Pointer, s: Pointer, vh: Pointer, codes: Pointer, *rest: Pointer) -> None:
        copies, peaks, infos, found_u, found_v, work = rest
        steps.prepare(a, copies, peaks, hermitian=False, by_columns=not swapped)
        if steps.by_jacobi:
            for size, (matrices, left, values, right, its_infos) in steps.groups(copies, found_u, s, found_v, infos):
                solver.gesvdj(dtype, (size, m, n), matrices, left, values, right, its_infos, work)
        else:
            for matrix, left, values, right, info in items(count, copies, found_u, s, found_v, infos):
                if swapped:
                    solver.gesvd(dtype, (n, m, vh_spec.shape[1]), matrix, right, values, left, info, work)
                else:
                    solver.gesvd(dtype, (m, n, u_spec.shape[2]), matrix, left, values, right, info, work)
        steps.finish_values(s, peaks, infos, codes)
        steps.finish_vectors(found_u, peaks, infos, u, u_spec, layouts[0])
        steps.finish_vectors(found_v, peaks, infos, vh, vh_spec, layouts[1])

    return Routine([*steps.temporaries, *found_bytes, work], queue)
