"""The inverse and QR gradients of matrices that fit in cache, one at a time, with vectors along their rows.

At this size BLAS spends as long packing operands as multiplying them. Scratch matrices are padded to whole
vectors and to four rows. No sum runs over the padding, so whatever gathers there stays there.
"""

from collections.abc import Callable

from gradwire_proto.dtypes import Array, DType
from gradwire_server.backends.cpu.kernels.base import allocating, at, inlined, select, shared
from gradwire_server.backends.cpu.kernels.lanes import conj, load, splat, store, zeros_like
from gradwire_server.backends.cpu.kernels.memory import aligned_zeros, copy, per_line, prefetch, transpose


@allocating
def _matrix(rows: int, columns: int, like: Array) -> Array:
    width = per_line(like)
    rows, columns = -(-rows // 4) * 4, -(-columns // width) * width
    return aligned_zeros(rows * columns, like).reshape(rows, columns)


@shared
def _read(matrix: Array, stack: Array, item: int, rows: int, columns: int, upper: bool) -> None:
    """One matrix of a flat stack, or its upper triangle. An absent stack leaves zeros."""
    flat, step, width = matrix.reshape(-1), matrix.shape[1], per_line(matrix)
    whole = columns - columns % width
    for i in range(rows if stack.size else 0):
        start = (item * rows + i) * columns
        for c in range(0, whole, width):
            store(flat, i * step + c, load(stack, start + c))
            prefetch(stack, start + rows * columns + c)
        copy(flat, i * step + whole, stack, start + whole, columns - whole, None)
        for c in range(min(i, columns) if upper else 0):
            flat[at(i * step + c)] = 0


@shared
def _write(matrix: Array, stack: Array, item: int, rows: int, columns: int) -> None:
    flat, step, width = matrix.reshape(-1), matrix.shape[1], per_line(matrix)
    whole = columns - columns % width
    for i in range(rows):
        start = (item * rows + i) * columns
        for c in range(0, whole, width):
            store(stack, start + c, load(flat, i * step + c))
            prefetch(stack, start + rows * columns + c)
        copy(stack, start + whole, flat, i * step + whole, columns - whole, None)


@shared
def _adjoint(target: Array, source: Array, rows: int, columns: int) -> None:
    """target = source[:rows, :columns]ᴴ"""
    flat = target.reshape(-1)
    transpose(flat, 0, target.shape[1], source.reshape(-1), 0, source.shape[1], rows, columns)
    for element in range(0, flat.size, per_line(flat)):
        store(flat, element, conj(load(flat, element)))


_SET, _SET_NEGATED, _ADD, _SUBTRACT = range(4)


@inlined
def _update(c: Array, index: int, value: Array, how: int) -> None:
    old = load(c, index) if how >= _ADD else zeros_like(c)
    store(c, index, old - value if how & 1 else old + value)


@shared
def _multiply(c: Array, how: int, a: Array, b: Array, m: int, n: int, k: int, triangles: bool) -> None:
    """Update c with a[:m, :k]·b[:k, :n]. With `triangles`, a is upper triangular and b lower."""
    a_step, b_step, c_step = a.shape[1], b.shape[1], c.shape[1]
    for i in range(0, m, 4):
        for j in range(0, n, per_line(c)):
            c0 = c1 = c2 = c3 = zeros_like(c)
            for s in range(max(i, j) if triangles else 0, k):
                row = load(b, s * b_step + j)
                c0 += splat(a, i * a_step + s) * row
                c1 += splat(a, (i + 1) * a_step + s) * row
                c2 += splat(a, (i + 2) * a_step + s) * row
                c3 += splat(a, (i + 3) * a_step + s) * row
            _update(c, i * c_step + j, c0, how)
            _update(c, (i + 1) * c_step + j, c1, how)
            _update(c, (i + 2) * c_step + j, c2, how)
            _update(c, (i + 3) * c_step + j, c3, how)


@shared
def _solve(r: Array, b: Array, j: int, n: int) -> None:
    """b[:j, :n] ← r[:j, :j]⁻¹·b[:j, :n], by back substitution. Two sums run side by side, to hide latency."""
    r_step, b_step = r.shape[1], b.shape[1]
    for i in range(j - 1, -1, -1):
        for c in range(0, n, per_line(b)):
            even, odd = load(b, i * b_step + c), zeros_like(b)
            for s in range(j - 1, i + 1, -2):
                even -= splat(r, i * r_step + s) * load(b, s * b_step + c)
                odd -= splat(r, i * r_step + s - 1) * load(b, (s - 1) * b_step + c)
            if (j - i) % 2 == 0:
                even -= splat(r, i * r_step + i + 1) * load(b, (i + 1) * b_step + c)
            store(b, i * b_step + c, (even + odd) / splat(r, i * r_step + i))


def inverse_for(dtype: DType) -> Callable[..., None]:
    def inverse_grad(ys: Array, dys: Array, das: Array, n: int, first: int, last: int) -> None:
        y_h, dy, t = _matrix(n, n, das), _matrix(n, n, das), _matrix(n, n, das)
        for item in range(first, last):
            _read(t, ys, item, n, n, False)
            _read(dy, dys, item, n, n, False)
            _adjoint(y_h, t, n, n)
            _multiply(t, _SET, y_h, dy, n, n, n, False)
            _multiply(dy, _SET_NEGATED, t, y_h, n, n, n, False)
            _write(dy, das, item, n, n)

    return inverse_grad


def qr_for(dtype: DType) -> Callable[..., None]:
    """The steps are those of `ops.qr._reduced`. B R⁻ᴴ is taken as (R⁻¹ Bᴴ)ᴴ, so that it runs along rows."""
    zero = dtype.type(0)

    def qr_grad(
        qs: Array, rs: Array, dqs: Array, drs: Array, das: Array, m: int, n: int, j: int, first: int, last: int
    ) -> None:
        k = min(m, n)
        q, dq, wide = _matrix(m, k, das), _matrix(m, k, das), _matrix(k, m, das)
        r, dr, r_h = _matrix(k, n, das), _matrix(k, n, das), _matrix(n, k, das)
        qh_dq, p, w_h, da = _matrix(k, k, das), _matrix(k, k, das), _matrix(k, k, das), _matrix(m, n, das)
        for item in range(first, last):
            if drs.size == 0:
                dr[:] = 0
            _read(q, qs, item, m, k, False)
            _read(dq, dqs, item, m, k, False)
            _read(r, rs, item, k, n, True)
            _read(dr, drs, item, k, n, True)
            _adjoint(wide, q, m, k)
            _adjoint(r_h, r, k, n)
            _multiply(qh_dq, _SET, wide, dq, k, k, m, False)
            copy(p.reshape(-1), 0, qh_dq.reshape(-1), 0, p.size, None)
            _multiply(p, _SUBTRACT, dr, r_h, k, k, n, True)

            _adjoint(w_h, p, k, k)  # and then Nᴴ, which is the upper triangle of Pᴴ − P
            for i in range(k):
                for c in range(k):
                    w_h[i, c] = select(c >= i, w_h[i, c] - p[i, c], zero)
                w_h[i, i] /= 2
            if m > k:
                _adjoint(p, qh_dq, k, k)
                w_h -= p
                _adjoint(wide, dq, m, k)
                _solve(r, wide, j, m)
                _adjoint(da, wide, k, m)
            _solve(r, w_h, j, k)
            _adjoint(p, w_h, k, k)
            for i in range(k):
                for c in range(j):
                    dr[i, c] += p[i, c]
            _multiply(da, _ADD if m > k else _SET, q, dr, m, n, k, False)
            _write(da, das, item, m, n)

    return qr_grad
