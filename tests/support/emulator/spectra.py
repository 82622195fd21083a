"""cuSOLVER's eigenvalue and singular value routines over NumPy, with their limits and the liberties that they take.

Their vectors need not have LAPACK's signs, and nothing is promised where the squares of the elements leave the range.
"""

import numpy as np

INT = np.dtype(np.int32)
SYEVJ_SETTINGS, GESVDJ_SETTINGS = 1 << 40, 2 << 40


def _jacobi_work(order, count):
    """As reported of the real ones: about a thousand elements for each matrix, counted in 32 bits."""
    return (count * (1000 + order**2) + 2**31) % 2**32 - 2**31


# From the arguments of each routine's `_bufferSize`.
WORK_ELEMENTS = {
    "syevd": lambda job, fill, n, *_: 2 * n * n + 6 * n + 1,
    "syevjBatched": lambda job, fill, n, *rest: _jacobi_work(n, rest[-1]),
    "gesvd": lambda m, n: m * n + 5 * n,
    "gesvdjBatched": lambda job, m, n, *rest: _jacobi_work(max(m, n), rest[-1]),
}
WORK_ELEMENTS |= {"heevd": WORK_ELEMENTS["syevd"], "heevjBatched": WORK_ELEMENTS["syevjBatched"]}


class Spectra:
    """A part of `Routines`, which has the dtype and gives the arrays."""

    def syevd(self, job, fill, n, a, lda, values, work, work_size, info):
        self._use(work, work_size, WORK_ELEMENTS["syevd"](job, fill, n))
        self._eigh(job, fill, self._stack(a, 1, n, n, lda), values, info)

    def syevjBatched(self, job, fill, n, a, lda, values, work, work_size, infos, settings, count):
        assert settings == SYEVJ_SETTINGS
        self._use(work, work_size, _jacobi_work(n, count))
        self._eigh(job, fill, self._stack(a, count, n, n, lda), values, infos)

    heevd, heevjBatched = syevd, syevjBatched

    def gesvd(self, job_u, job_vh, m, n, a, lda, values, u, ldu, vh, ldvh, work, work_size, _, info):
        assert m >= n, "gesvd takes no wide matrix"
        assert {chr(job_u), chr(job_vh)} <= {"A", "S"}
        self._use(work, work_size, WORK_ELEMENTS["gesvd"](m, n))
        u, vh = self._stack(u, 1, m, m if chr(job_u) == "A" else n, ldu), self._stack(vh, 1, n, n, ldvh)
        self._svd(self._stack(a, 1, m, n, lda), u, values, vh, info)

    def gesvdjBatched(self, job, m, n, a, lda, values, u, ldu, v, ldv, work, work_size, infos, settings, count):
        assert (job, settings) == (1, GESVDJ_SETTINGS)
        assert max(m, n) <= 32
        self._use(work, work_size, _jacobi_work(max(m, n), count))
        u, v = self._stack(u, count, m, m, ldu), self._stack(v, count, n, n, ldv)
        self._svd(self._stack(a, count, m, n, lda), u, values, v.mT, infos)
        np.conjugate(v, out=v)

    def _eigh(self, job, fill, matrices, values, infos):
        assert (job, fill) == (1, 0)
        values = self._values(values, matrices)
        for item, (w, v) in self._converged(np.linalg.eigh, np.tril(matrices), infos):
            values[item], matrices[item] = w, v * _signs(len(v))

    def _svd(self, matrices, u, values, vh, infos):
        values, complete = self._values(values, matrices), u.shape[1] == u.shape[2]
        for item, (left, s, right) in self._converged(lambda a: np.linalg.svd(a, complete), matrices, infos):
            u[item], values[item], vh[item] = left * _signs(left.shape[1]), s, _signs(len(right))[:, None] * right
        matrices[:] = np.nan

    def _converged(self, decompose, matrices, infos):
        """The number and the results of each matrix that converges. The others get an info."""
        infos, limits = self.array(infos, len(matrices), INT), np.finfo(self.dtype)
        for item, matrix in enumerate(matrices):
            largest = np.abs(matrix).max()
            assert largest == 0 or limits.tiny**0.5 < largest < limits.max**0.5, "its squares are out of range"
            try:
                results, infos[item] = decompose(matrix), 0
            except np.linalg.LinAlgError:
                infos[item] = min(matrix.shape) + 1
            else:
                yield item, results

    def _use(self, work, size, needed):
        assert size >= needed > 0
        self.array(work, size)[:] = np.nan

    def _values(self, address, matrices):
        count, k = len(matrices), min(matrices.shape[1:])
        return self.array(address, count * k, np.finfo(self.dtype).dtype).reshape(count, k)

    def _stack(self, address, count, rows, columns, leading):
        assert leading >= rows > 0
        return self.array(address, count * leading * columns).reshape(count, columns, leading)[..., :rows].mT


def _signs(count):
    return (-1) ** np.arange(count)
