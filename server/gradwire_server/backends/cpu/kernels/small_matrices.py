"""The inverse and QR gradients of small matrices, several at a time: one in each SIMD lane."""

import numpy as np

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels.base import INDEX, Kernel, Recipe, at, compiled, inlined, reads, writes
from gradwire_server.backends.cpu.kernels.lanes import conj, lane_count, load, store, without_real, zeros_like
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.ops import qr
from gradwire_server.ops.layout import Signature

# Past these numbers of cells, BLAS on one matrix at a time is faster.
_MAX_INVERSE_CELLS = 12 * 12
_MAX_QR_CELLS = 32 * 32


def choose_inverse(signature: Signature) -> Recipe | None:
    small = signature.results[0].size <= _MAX_INVERSE_CELLS
    return Recipe(_build_inverse, (signature.compute,)) if small else None


def choose_qr(signature: Signature) -> Recipe | None:
    small = signature.results[0].size <= _MAX_QR_CELLS
    return Recipe(_build_qr, (signature.compute,)) if small and qr.is_reduced(signature) else None


@inlined
def _to_lanes(stack: Array, first: int, lanes: Array) -> None:
    """Copy matrices into lanes. Lanes past the end of the stack keep what they held, and are never read back."""
    width = lanes.shape[2]
    cells = lanes.size // width
    source, target = stack.reshape(-1), lanes.reshape(-1)
    for lane in range(min(width, stack.shape[0] - first)):
        for cell in range(cells):
            target[at(cell * width + lane)] = source[at((first + lane) * cells + cell)]


@inlined
def _from_lanes(lanes: Array, stack: Array, first: int) -> None:
    width = lanes.shape[2]
    cells = lanes.size // width
    source, target = lanes.reshape(-1), stack.reshape(-1)
    for lane in range(min(width, stack.shape[0] - first)):
        for cell in range(cells):
            target[at((first + lane) * cells + cell)] = source[at(cell * width + lane)]


def _build_inverse(dtype: DType) -> Kernel:
    width = lane_count(dtype)

    @compiled(reads(dtype, 3), reads(dtype, 3), writes(dtype, 3))
    def inverse_grad(ys: Array, dys: Array, das: Array) -> None:
        count, n, _ = ys.shape
        y, dy, t = (np.zeros((n, n, width), dtype), np.zeros((n, n, width), dtype), np.zeros((n, n, width), dtype))
        for first in range(0, count, width):
            _to_lanes(ys, first, y)
            _to_lanes(dys, first, dy)
            for i in range(n):  # T = Yᴴ dY
                for c in range(n):
                    total = zeros_like(y)
                    for s in range(n):
                        total += conj(load(y, s, i)) * load(dy, s, c)
                    store(t, i, c, total)
            for i in range(n):  # dA = −T Yᴴ
                for c in range(n):
                    total = zeros_like(y)
                    for s in range(n):
                        total -= load(t, i, s) * conj(load(y, c, s))
                    store(dy, i, c, total)
            _from_lanes(dy, das, first)

    def kernel(pool: Pool, signature: Signature, y: Array, dy: Array, da: Array) -> None:
        inverse_grad(y, dy, da)

    return kernel


@inlined
def _skew_part(q: Array, r: Array, dq: Array, dr: Array, qh_dq: Array, p: Array) -> None:
    """Set qh_dq to Qᴴ dQ, and p to N: the lower triangle of the skew part of Qᴴ dQ − dR Rᴴ."""
    (m, k, _), n = q.shape, r.shape[1]
    for i in range(k):
        for c in range(k):
            total = zeros_like(q)
            for s in range(m):
                total += conj(load(q, s, i)) * load(dq, s, c)
            store(qh_dq, i, c, total)
            for s in range(max(i, c), n):
                total -= load(dr, i, s) * conj(load(r, c, s))
            store(p, i, c, total)
    for i in range(k):
        store(p, i, i, without_real(load(p, i, i)))
        for c in range(i):
            store(p, i, c, load(p, i, c) - conj(load(p, c, i)))
            store(p, c, i, zeros_like(p))


@inlined
def _divide_by_adjoint(b: Array, r: Array, j: int) -> None:
    """b[:, :j] ← b[:, :j] R[:j, :j]⁻ᴴ"""
    for c in range(j - 1, -1, -1):
        for i in range(b.shape[0]):
            total = load(b, i, c)
            for s in range(c + 1, j):
                total -= load(b, i, s) * conj(load(r, c, s))
            store(b, i, c, total / conj(load(r, c, c)))


def _build_qr(dtype: DType) -> Kernel:
    """The steps are those of `ops.qr._reduced`, with the sums cut short at the triangles' edges."""
    width, absent = lane_count(dtype), np.empty((0, 0, 0), dtype)

    @compiled(*[reads(dtype, 3)] * 4, writes(dtype, 3), writes(np.dtype(np.int32), 1), INDEX)
    def qr_grad(qs: Array, rs: Array, dqs: Array, drs: Array, das: Array, faults: Array, j: int) -> None:
        (count, m, k), n = qs.shape, rs.shape[2]
        q, dq = np.zeros((m, k, width), dtype), np.zeros((m, k, width), dtype)
        r, dr = np.zeros((k, n, width), dtype), np.zeros((k, n, width), dtype)
        qh_dq, p = np.zeros((k, k, width), dtype), np.zeros((k, k, width), dtype)
        da = np.zeros((m, n, width), dtype)
        for item in range(count):
            for pivot in range(j - 1, -1, -1):
                if rs[item, at(pivot), at(pivot)] == 0:
                    faults[item] = pivot + 1

        for first in range(0, count, width):
            _to_lanes(qs, first, q)
            _to_lanes(rs, first, r)
            _to_lanes(dqs, first, dq)
            _to_lanes(drs, first, dr)
            _skew_part(q, r, dq, dr, qh_dq, p)
            if m > k:
                for i in range(m):  # B = dQ + Q (N − Qᴴ dQ)
                    for c in range(k):
                        total = load(dq, i, c)
                        for s in range(k):
                            total += load(q, i, s) * (load(p, s, c) - load(qh_dq, s, c))
                        store(da, i, c, total)
            _divide_by_adjoint(da if m > k else p, r, j)
            for i in range(m):  # dA = Q dR, plus B R⁻ᴴ if tall, else plus Q N R⁻ᴴ
                for c in range(n):
                    total = load(da, i, c) if m > k else zeros_like(q)
                    for s in range(min(c + 1, k)):
                        total += load(q, i, s) * load(dr, s, c)
                    for s in range(k if m == k and c < j else 0):
                        total += load(q, i, s) * load(p, s, c)
                    store(da, i, c, total)
            _from_lanes(da, das, first)

    def kernel(
        pool: Pool,
        signature: Signature,
        q: Array,
        r: Array,
        dq: Array | None,
        dr: Array | None,
        a: None,
        da: Array,
        faults: Array,
    ) -> None:
        grads = [absent if grad is None else grad for grad in (dq, dr)]
        qr_grad(q, r, *grads, da, faults, qr.pivots_needed(signature))

    return kernel
