"""The inverse and QR gradients of matrices too short to vectorise along: one matrix in each SIMD lane.

Across matrices, any algorithm vectorises as it stands. In scratch space, each element of a matrix is a vector.
"""

from collections.abc import Callable

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels.base import allocating, inlined
from gradwire_server.backends.cpu.kernels.lanes import conj, lane_count, load, store, without_real, zeros_like
from gradwire_server.backends.cpu.kernels.memory import aligned_zeros, per_line, prefetch, transpose


@allocating
def _matrix(rows: int, columns: int, like: Array) -> Array:
    width = per_line(like)
    return aligned_zeros(rows * columns * width, like).reshape(rows, columns, width)


@inlined
def _get(matrix: Array, i: int, j: int) -> Array:
    return load(matrix, (i * matrix.shape[1] + j) * (per_line(matrix)))


@inlined
def _put(matrix: Array, i: int, j: int, value: Array) -> None:
    store(matrix, (i * matrix.shape[1] + j) * (per_line(matrix)), value)


@inlined
def _to_lanes(stack: Array, item: int, count: int, matrix: Array) -> None:
    """Lanes past `count` keep what they held, and are never read back. An absent stack leaves zeros."""
    elements, width = matrix.shape[0] * matrix.shape[1], per_line(matrix)
    if stack.size:
        transpose(matrix, 0, width, stack, item * elements, elements, count, elements)
        for line in range(elements):
            prefetch(stack, (item + width) * elements + line * width)


@inlined
def _from_lanes(matrix: Array, stack: Array, item: int, count: int) -> None:
    elements, width = matrix.shape[0] * matrix.shape[1], per_line(matrix)
    transpose(stack, item * elements, elements, matrix, 0, width, elements, count)


def inverse_for(dtype: DType) -> Callable[..., None]:
    width = lane_count(dtype)

    def inverse_grad(ys: Array, dys: Array, das: Array, n: int, first: int, last: int) -> None:
        y, dy, t = _matrix(n, n, das), _matrix(n, n, das), _matrix(n, n, das)
        for item in range(first, last, width):
            count = min(width, last - item)
            _to_lanes(ys, item, count, y)
            _to_lanes(dys, item, count, dy)
            # Two rows at a time share their loads. An odd last row is done twice.
            for i in range(0, n, 2):  # T = Yᴴ dY
                other = min(i + 1, n - 1)
                for c in range(n):
                    upper = lower = zeros_like(y)
                    for s in range(n):
                        upper += conj(_get(y, s, i)) * _get(dy, s, c)
                        lower += conj(_get(y, s, other)) * _get(dy, s, c)
                    _put(t, i, c, upper)
                    _put(t, other, c, lower)
            for i in range(0, n, 2):  # dA = −T Yᴴ
                other = min(i + 1, n - 1)
                for c in range(n):
                    upper = lower = zeros_like(y)
                    for s in range(n):
                        upper -= _get(t, i, s) * conj(_get(y, c, s))
                        lower -= _get(t, other, s) * conj(_get(y, c, s))
                    _put(dy, i, c, upper)
                    _put(dy, other, c, lower)
            _from_lanes(dy, das, item, count)

    return inverse_grad


@inlined
def _skew_part(q: Array, r: Array, dq: Array, dr: Array, qh_dq: Array, p: Array) -> None:
    """Set qh_dq to Qᴴ dQ, and p to N: the lower triangle of the skew part of Qᴴ dQ − dR Rᴴ."""
    (m, k, _), n = q.shape, r.shape[1]
    for i in range(k):
        for c in range(k):
            total = zeros_like(q)
            for s in range(m):
                total += conj(_get(q, s, i)) * _get(dq, s, c)
            _put(qh_dq, i, c, total)
            for s in range(max(i, c), n):
                total -= _get(dr, i, s) * conj(_get(r, c, s))
            _put(p, i, c, total)
    for i in range(k):
        _put(p, i, i, without_real(_get(p, i, i)))
        for c in range(i):
            _put(p, i, c, _get(p, i, c) - conj(_get(p, c, i)))
            _put(p, c, i, zeros_like(p))


@inlined
def _divide_by_adjoint(b: Array, r: Array, j: int, lower: bool) -> None:
    """b[:, :j] ← b[:, :j] R[:j, :j]⁻ᴴ. A `lower` triangular b stays so."""
    for c in range(j - 1, -1, -1):
        for i in range(c if lower else 0, b.shape[0]):
            total = _get(b, i, c)
            for s in range(c + 1, min(j, i + 1) if lower else j):
                total -= _get(b, i, s) * conj(_get(r, c, s))
            _put(b, i, c, total / conj(_get(r, c, c)))


def qr_for(dtype: DType) -> Callable[..., None]:
    """The steps are those of `ops.qr._reduced`, with the sums cut short at the triangles' edges."""
    width = lane_count(dtype)

    def qr_grad(
        qs: Array, rs: Array, dqs: Array, drs: Array, das: Array, m: int, n: int, j: int, first: int, last: int
    ) -> None:
        k = min(m, n)
        q, dq, r, dr = _matrix(m, k, das), _matrix(m, k, das), _matrix(k, n, das), _matrix(k, n, das)
        qh_dq, p, inner, da = _matrix(k, k, das), _matrix(k, k, das), _matrix(k, n, das), _matrix(m, n, das)
        for item in range(first, last, width):
            count = min(width, last - item)
            _to_lanes(qs, item, count, q)
            _to_lanes(rs, item, count, r)
            _to_lanes(dqs, item, count, dq)
            _to_lanes(drs, item, count, dr)
            _skew_part(q, r, dq, dr, qh_dq, p)
            if m > k:
                for i in range(k):
                    for c in range(k):
                        _put(p, i, c, _get(p, i, c) - _get(qh_dq, i, c))
                _divide_by_adjoint(dq, r, j, False)
            _divide_by_adjoint(p, r, j, m == k)
            for i in range(k):
                for c in range(n):
                    total = _get(dr, i, c) if i <= c else zeros_like(q)
                    _put(inner, i, c, total + _get(p, i, c) if c < j else total)
            for i in range(m):
                for c in range(n):
                    total = _get(dq, i, c) if m > k else zeros_like(q)
                    for s in range(k):
                        total += _get(q, i, s) * _get(inner, s, c)
                    _put(da, i, c, total)
            _from_lanes(da, das, item, count)
            if m > k and dqs.size == 0:
                dq[:] = 0

    return qr_grad
