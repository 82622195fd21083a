"""Upper bounds on the memory that the routines allocate, for the server's budget."""

from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu.library import orthogonal, products
from gradwire_server.backends.cpu.library.parallel import BLOCK, PIECE

# Python's own objects, on one thread.
_OBJECT_BYTES = 1 << 15
# NumPy's iterator may buffer this many elements of each of three operands.
_BUFFERED = 8192
# Row numbers, masks and the like, for each row of a piece.
_ROW_BYTES = 64


def workspace(name: str, *specs: Spec, threads: int) -> int:
    """The most bytes that a routine allocates, given the specs of its inputs and then its outputs."""
    buffers = 3 * 16 * min(_BUFFERED, max(spec.size for spec in specs))
    if name == "matmul":
        needed = _for_matmul(specs[0], specs[1], threads)
    elif name == "qr":
        needed = _for_qr(specs[0], specs[1], threads)
    elif name in ("substitute", "lu_solve"):
        needed = _for_square(specs[0], specs[-1].shape[2], threads)
    elif name in ("lu", "lu_inverse", "cholesky", "cholesky_inverse"):
        needed = _for_square(specs[0], specs[0].shape[1], threads)
    else:
        raise ValueError(f"the library has no routine named {name!r}")
    return needed + threads * (_OBJECT_BYTES + buffers)


def _items_at_once(count: int, elements: int, threads: int) -> int:
    return min(count, threads * max(1, PIECE // elements))


def _for_matmul(a: Spec, b: Spec, threads: int) -> int:
    (count, m, k), n, size = a.shape, b.shape[2], a.dtype.itemsize
    # A spec has no strides, so both operands may need copying.
    needed = threads * size * sum(min(elements, products.MAX_COPY) for elements in (m * k, k * n, m * n))
    if products.is_long_sum(m, n, k):
        totals = _items_at_once(count, m * n, threads) * m * n
        runs = min(threads * PIECE, totals * k)
        needed += runs * size + (threads + 2) * totals * 16 + threads * min(PIECE, totals) * 16
    return int(needed)


def _for_qr(a: Spec, q: Spec, threads: int) -> int:
    count, m, n = a.shape
    longest, rank = max(n, q.shape[2]), min(m, n)
    items = _items_at_once(count, m * longest, threads)
    if m * longest <= orthogonal.MAX_FOR_NUMPY:
        return items * m * longest * 6 * (16 if a.dtype.kind == "c" else 8)
    work = min(items, threads) * longest * min(rank, orthogonal.REFLECTIONS)
    return int((items * (m * longest + rank + 2 * min(rank, BLOCK) ** 2) + work) * a.dtype.itemsize)


def _for_square(a: Spec, k: int, threads: int) -> int:
    """For the routines on square matrices of order n, with k right-hand sides."""
    (count, n, _), size = a.shape, a.dtype.itemsize
    items = _items_at_once(count, n * max(n, k), threads)
    needed = items * (n * _ROW_BYTES + 4 * size * min(n * max(n, k), PIECE))
    if BLOCK < n <= 3 * BLOCK:
        needed += items * 2 * n * n * size  # LAPACK may take the whole matrix, in a transposed copy
    if n * max(n, k) > BLOCK**2:
        # A blocked algorithm keeps its diagonal blocks' inverses and its tasks. A thread works on a panel or two.
        panel, tasks = n * min(n, BLOCK) * size, (n // BLOCK + 1) * (2 * threads + 2)
        needed += min(items, threads) * (2 * panel + tasks * 1024) + threads * (panel + 4 * min(n, BLOCK) ** 2 * size)
    return int(needed)
