"""cuSOLVER's factorisations, in place on contiguous column-major matrices.

Each leaves its status in device memory, as an int32 `info` for each matrix, so no caller has to wait for it.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gradwire_proto.dtypes import DType
from gradwire_proto.errors import TooLargeError
from gradwire_server.backends.cuda.cublas import FILL_LOWER, PREFIXES
from gradwire_server.backends.cuda.launching.recording import Recordable, for_each_run
from gradwire_server.backends.cuda.pointer import Pointer

_WITH_VECTORS = 1  # from cusolver_common.h
_MAX_WORK_ELEMENTS = 2**31 - 1  # cuSOLVER counts them in an int, and does not always notice an overflow
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd", "syevjBatched": "heevjBatched"}


class Cusolver:
    def __init__(
        self, binding: Any, handle: Callable[[], int], idle: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """`binding` is `cupy.cuda.cusolver`, which sets the current stream. `handle` gives that stream's handle.

        `idle` makes a stream current on which nothing runs, so that the compiler can ask for sizes.
        """
        self._binding = binding
        self._handle = handle
        self._idle = idle
        self._idle_lock = threading.Lock()
        self._work_bytes = functools.lru_cache(maxsize=4096)(self._ask_work_bytes)
        self._syevj_settings = _for_each_handle(handle, binding.createSyevjInfo)
        self._gesvdj_settings = _for_each_handle(handle, binding.createGesvdjInfo)

    def getrf_bytes(self, dtype: DType, n: int) -> int:
        return self._work_bytes(dtype, "getrf", n, n, 0, n)

    def getrf(self, dtype: DType, n: int, a: int, work: Pointer, swaps: int, info: int) -> None:
        self._call(dtype, "getrf", n, n, a, n, work.address, swaps, info)

    def potrf_bytes(self, dtype: DType, n: int) -> int:
        return self._work_bytes(dtype, "potrf", FILL_LOWER, n, 0, n)

    def potrf(self, dtype: DType, n: int, a: int, work: Pointer, info: int) -> None:
        """Of the lower triangle, for which others report it to be about twice as fast as for the upper."""
        self._call(dtype, "potrf", FILL_LOWER, n, a, n, *_sized(work, dtype), info)

    def potrf_batched(self, dtype: DType, n: int, matrices: int, infos: int, count: int) -> None:
        self._call(dtype, "potrfBatched", FILL_LOWER, n, matrices, n, infos, count)

    def qr_bytes(self, dtype: DType, m: int, n: int, k: int) -> int:
        """For `geqrf` and then `orgqr`."""
        factoring = self._work_bytes(dtype, "geqrf", m, n, 0, m)
        return max(factoring, self._work_bytes(dtype, "orgqr", m, k, min(m, n), 0, m, 0))

    def geqrf(self, dtype: DType, m: int, n: int, a: int, scales: int, work: Pointer, info: int) -> None:
        self._call(dtype, "geqrf", m, n, a, m, scales, *_sized(work, dtype), info)

    def orgqr(self, dtype: DType, shape: tuple[int, int, int], a: int, scales: int, work: Pointer, info: int) -> None:
        """Replaces the reflectors of an m×n matrix with k columns of Q, where `shape` is (m, n, k)."""
        m, n, k = shape
        self._call(dtype, "orgqr", m, k, min(m, n), a, m, scales, *_sized(work, dtype), info)

    def syevd_bytes(self, dtype: DType, n: int) -> int:
        _check_work(3 * n * n, n, n)
        return self._work_bytes(dtype, "syevd", _WITH_VECTORS, FILL_LOWER, n, 0, n, 0)

    def syevd(self, dtype: DType, n: int, a: int, values: int, info: int, work: Pointer) -> None:
        """Replaces a Hermitian matrix, given by its lower triangle, with its eigenvectors."""
        self._call(dtype, "syevd", _WITH_VECTORS, FILL_LOWER, n, a, n, values, *_sized(work, dtype), info)

    def syevj_bytes(self, dtype: DType, n: int, count: int) -> int:
        arguments = _WITH_VECTORS, FILL_LOWER, n, 0, n, 0
        return self._work_bytes(dtype, "syevjBatched", *arguments, self._syevj_settings, count)

    def syevj(self, dtype: DType, n: int, count: int, a: int, values: int, infos: int, work: Pointer) -> None:
        """As `syevd`, for a stack of small matrices, by Jacobi's method."""
        arguments = _WITH_VECTORS, FILL_LOWER, n, a, n, values, *_sized(work, dtype), infos
        self._call(dtype, "syevjBatched", *arguments, for_each_run(self._syevj_settings), count)

    def gesvd_bytes(self, dtype: DType, m: int, n: int) -> int:
        _check_work(m * n + 3 * n * n, m, n)
        return self._work_bytes(dtype, "gesvd", m, n)

    def gesvd(
        self, dtype: DType, shape: tuple[int, int, int], a: int, u: int, s: int, vh: int, info: int, work: Pointer
    ) -> None:
        """Of an m×n matrix that is not wide. `shape` is (m, n, k), where U is to have k columns: n of them, or all."""
        m, n, k = shape
        job = ord("S" if k == n else "A")
        self._call(dtype, "gesvd", job, job, m, n, a, m, s, u, m, vh, n, *_sized(work, dtype), 0, info)

    def gesvdj_bytes(self, dtype: DType, shape: tuple[int, int, int]) -> int:
        count, m, n = shape
        arguments = _WITH_VECTORS, m, n, 0, m, 0, 0, m, 0, n
        return self._work_bytes(dtype, "gesvdjBatched", *arguments, self._gesvdj_settings, count)

    def gesvdj(
        self, dtype: DType, shape: tuple[int, int, int], a: int, u: int, s: int, v: int, infos: int, work: Pointer
    ) -> None:
        """Of a stack of small matrices, by Jacobi's method. It gives all of U, and all of V in place of Vᴴ."""
        count, m, n = shape
        arguments = _WITH_VECTORS, m, n, a, m, s, u, m, v, n, *_sized(work, dtype), infos
        self._call(dtype, "gesvdjBatched", *arguments, for_each_run(self._gesvdj_settings), count)

    def _ask_work_bytes(self, dtype: DType, name: str, *arguments: int | Callable[[], int]) -> int:
        """An argument that depends on the stream is given as a function."""
        ask = getattr(self._binding, f"{_full_name(dtype, name)}_bufferSize")
        with self._idle_lock, self._idle():
            elements = int(ask(self._handle(), *[each() if callable(each) else each for each in arguments]))
        if elements < 0:
            raise TooLargeError(f"a matrix is too large for cuSOLVER's {name}, whose workspace overflows 32 bits")
        return max(1, elements) * dtype.itemsize

    def _call(self, dtype: DType, name: str, *arguments: int) -> None:
        getattr(Recordable(self._binding), _full_name(dtype, name))(for_each_run(self._handle), *arguments)


def _for_each_handle(handle: Callable[[], int], create: Callable[[], int]) -> Callable[[], int]:
    """Jacobi's routines keep their results in their settings, so no two streams may share those."""
    of_handle = functools.cache(lambda _: int(create()))
    return lambda: of_handle(handle())


def _full_name(dtype: DType, name: str) -> str:
    return PREFIXES[dtype.char] + (_COMPLEX_NAMES.get(name, name) if dtype.kind == "c" else name)


def _sized(work: Pointer, dtype: DType) -> tuple[int, int]:
    return work.address, work.nbytes // dtype.itemsize


def _check_work(elements: int, m: int, n: int) -> None:
    if elements > _MAX_WORK_ELEMENTS:
        raise TooLargeError(f"a {m}×{n} matrix is too large for cuSOLVER to decompose: its workspace overflows 32 bits")
