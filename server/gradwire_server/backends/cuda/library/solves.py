"""Solves and inverses from triangular factors, over cuBLAS's trsm and the kernels of solves.cu.

An inverse solves for the identity, one panel of columns at a time. A panel of L⁻¹ is zero above the diagonal, so it
needs only the block of L below and to the right of its first column. With many panels that is a third of the
arithmetic of a whole solve, and each column is still the result of a substitution, with its small residual.
"""

from gradwire_graph.ops.factorisations import CholeskyInverse, LuInverse, LuSolve, Substitute
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.cublas import Solve
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.geometry import ceil_div
from gradwire_server.backends.cuda.library.routine import ADDRESS_BYTES, INT_BYTES, Routine, is_batched, items, tiled
from gradwire_server.backends.cuda.pointer import NULL, Pointer

_L, _U = Solve(lower=True, adjoint=False, unit=True), Solve(lower=False, adjoint=False, unit=False)
_COLUMNS_PER_MULTIPROCESSOR = 4  # a narrower solve would leave much of the GPU idle
_MAX_PANELS = 16  # so many come within a tenth of the least arithmetic
_PANEL_ALIGNMENT = 64  # in columns, so that each panel's rows are aligned as the matrix's are


class _Solver:
    """For a stack of right-hand sides. A batched solve takes lists of addresses, which a kernel writes beforehand."""

    def __init__(self, kernels: HandWritten, sides: Spec) -> None:
        self.launch = tiled(kernels, "solves.cu", sides.dtype)
        self._blas, self._sides = kernels.device.blas, sides
        count, n, _ = sides.shape
        self.list_bytes = 2 * count * ADDRESS_BYTES if is_batched(count, n) else 0

    def solve(self, t: Pointer, b: Pointer, order: Pointer, x: Pointer, lists: Pointer, *solves: Solve) -> None:
        """x ← b[order], and then each of the solves with t. A b of NULL is the identity."""
        self.launch("gather_rows", self._sides.size, b, order, x, t, lists, *self._sides.shape)
        for how in solves:
            self.solve_columns(t, x, lists, how, range(self._sides.shape[2]))

    def solve_columns(self, t: Pointer, x: Pointer, lists: Pointer, how: Solve, columns: range) -> None:
        """Solves in place for some columns of x, in the rows from the first one's place on the diagonal down."""
        (count, n, k), dtype, first = self._sides.shape, self._sides.dtype, columns.start
        shape, row_steps = (n - first, len(columns)), (n, k)
        if self.list_bytes:
            self._blas.trsm(dtype, shape, row_steps, lists.address, lists.address + count * ADDRESS_BYTES, how, count)
            return
        into_t, into_x = (first * (step + 1) * dtype.itemsize for step in row_steps)
        for triangle, sides in items(count, t, x):
            self._blas.trsm(dtype, shape, row_steps, triangle + into_t, sides + into_x, how)

    def solve_panels(self, t: Pointer, x: Pointer, lists: Pointer, panels: list[range], *solves: Solve) -> None:
        for number, panel in enumerate(panels):
            for how in solves:
                self.solve_columns(t, x, lists.part(number * self.list_bytes, self.list_bytes), how, panel)


def substitute(kernels: HandWritten, op: Substitute, t: Spec, spec: Spec, _: Spec) -> Routine:
    solver = _Solver(kernels, spec)

    def queue(t: Pointer, b: Pointer, x: Pointer, lists: Pointer) -> None:
        solver.solve(t, b, NULL, x, lists, Solve(op.lower, op.adjoint, op.unit))

    return Routine([solver.list_bytes], queue)


def lu_solve(kernels: HandWritten, op: LuSolve, packed: Spec, order: Spec, spec: Spec, _: Spec) -> Routine:
    solver = _Solver(kernels, spec)

    def queue(packed: Pointer, order: Pointer, b: Pointer, x: Pointer, lists: Pointer, unordered: Pointer) -> None:
        if op.adjoint:
            solver.solve(packed, b, NULL, unordered, lists, _U._replace(adjoint=True), _L._replace(adjoint=True))
            solver.launch("scatter_rows", spec.size, unordered, order, x, *spec.shape)
        else:
            solver.solve(packed, b, order, x, lists, _L, _U)

    return Routine([solver.list_bytes, spec.nbytes if op.adjoint else 0], queue)


def lu_inverse(kernels: HandWritten, op: LuInverse, spec: Spec, *_: Spec) -> Routine:
    """U⁻¹ L⁻¹, in 4n³/3 flops. The order would spoil the triangle of L⁻¹, so it is applied last, to the columns."""
    (count, n, _n), solver = spec.shape, _Solver(kernels, spec)
    panels = _panels(kernels.device, n)

    def queue_whole(packed: Pointer, order: Pointer, inverse: Pointer, lists: Pointer) -> None:
        solver.solve(packed, NULL, order, inverse, lists, _L, _U)

    def queue(packed: Pointer, order: Pointer, inverse: Pointer, lists: Pointer, x: Pointer, places: Pointer) -> None:
        solver.launch("start_inverse", spec.size, x, packed, lists, order, places, count, n, len(panels[0]), n)
        solver.solve_panels(packed, x, lists, panels, _L)
        solver.solve_columns(packed, x, lists, _U, range(n))
        solver.launch("permute_columns", spec.size, x, places, inverse, count, n)

    if len(panels) == 1:
        return Routine([solver.list_bytes], queue_whole)
    return Routine([len(panels) * solver.list_bytes, spec.nbytes, count * n * INT_BYTES], queue)


def cholesky_inverse(kernels: HandWritten, op: CholeskyInverse, spec: Spec, _: Spec) -> Routine:
    """L⁻ᴴ L⁻¹, in 2n³/3 flops. L⁻ᴴ is upper triangular, so the result's lower triangle needs no rows above it."""
    (count, n, _n), solver = spec.shape, _Solver(kernels, spec)
    panels, solves = (
        _panels(kernels.device, n),
        [Solve(lower=True, adjoint=adjoint, unit=False) for adjoint in (False, True)],
    )

    def queue(factor: Pointer, inverse: Pointer, lists: Pointer) -> None:
        width = len(panels[0])
        solver.launch("start_inverse", spec.size, inverse, factor, lists, NULL, NULL, count, n, width, width)
        solver.solve_panels(factor, inverse, lists, panels, *solves)
        if len(panels) > 1:
            solver.launch("mirror", spec.size, inverse, count, n)

    return Routine([len(panels) * solver.list_bytes], queue)


def narrowest_panel(device: Device) -> int:
    return max(_COLUMNS_PER_MULTIPROCESSOR * device.multiprocessors, _PANEL_ALIGNMENT)


def _panels(device: Device, n: int) -> list[range]:
    count = max(1, min(n // narrowest_panel(device), _MAX_PANELS))
    width = ceil_div(n, count * _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT
    return [range(first, min(first + width, n)) for first in range(0, n, width)]
