"""A row for every function of NumPy and SciPy that can be traced, with its usual options.

A row's code runs as it is, on plain arrays for the right answer and on traced ones for ours. It takes two arrays of
shape (3, 4), whose elements are of order 1, and gives any tree of arrays.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import scipy.special

import gradwire.numpy as np
from gradwire import functions
from gradwire._trace.dispatch.table import numpy_function
from gradwire.scipy import linalg, special, stats
from gradwire.scipy.spatial import distance


class Row(NamedTuple):
    names: list[str]
    code: Callable
    complex: bool = True
    needs_values: bool = False  # whether Python must see some, so that it cannot run under vmap
    single: bool = True  # whether float32 has the digits for it


SHAPE = 3, 4
ROWS = []


def row(names, code, **options):
    ROWS.append(Row(names.split(), code, **options))


def real(names, code, **options):
    row(names, code, complex=False, **options)


def each(names, code, prefix="", **options):
    """A row for each function, which the code takes first."""
    for name in names.split():
        function = (
            operator.attrgetter(name)({"": np, "scipy.special.": scipy.special}[prefix])
            if prefix or numpy_function(name)
            else None
        )
        if function:
            row(prefix + name, lambda a, b, function=function: code(function, a, b), **options)


def whole(a):
    return (a.real * 3).astype(int)


def fraction(a):
    return 0.5 + 0.4 * np.tanh(a)


def positive(a):
    return 0.3 + a * a


def square(a):
    return a[:, :3] + 3 * np.eye(3, dtype=a.dtype)[[1, 2, 0]]


def definite(a):
    return a @ a.conj().T + np.eye(3, dtype=a.dtype)


def with_nans(a):
    return np.where(np.arange(12).reshape(3, 4) % 5 == 0, np.nan, a)


def edited(edit):
    def code(a, b):
        x = a.copy()
        edit(x, b)
        return x

    return code


# Elementwise functions.
each(
    "negative positive exp expm1 exp2 log log1p log2 log10 sqrt square reciprocal absolute sign conjugate real imag "
    "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh "
    "rint angle isreal iscomplex iscomplexobj isrealobj",
    lambda f, a, b: f(fraction(a)),
)
each("arccosh", lambda f, a, b: f(1 + positive(a)))
each(
    "floor ceil trunc fix fabs cbrt deg2rad radians rad2deg degrees signbit sinc modf i0",
    lambda f, a, b: [f(2 * a), f(a / 9)],
    complex=False,
)
each("floor ceil trunc sign absolute square invert exp", lambda f, a, b: f(whole(a)), complex=False)
each("add subtract multiply divide equal not_equal", lambda f, a, b: [f(a, b[0]), f(2, b), f(whole(a), 2.5)])
each("power float_power", lambda f, a, b: [f(positive(a), b), f(a, 2), f(2, b)])
each(
    "maximum minimum logaddexp logaddexp2 hypot arctan2 copysign nextafter heaviside "
    "less less_equal greater greater_equal",
    lambda f, a, b: [f(a, b[0]), f(0.5, b)],
    complex=False,
)
each("fmax fmin", lambda f, a, b: f(with_nans(a), b), complex=False)
each(
    "floor_divide remainder fmod divmod",
    lambda f, a, b: [f(3 * a, b), f(whole(a), whole(b) | 1), f(whole(a), -1)],
    complex=False,
)
each("bitwise_and bitwise_or bitwise_xor", lambda f, a, b: [f(whole(a), whole(b)), f(a > 0, b > 0)], complex=False)
each("left_shift right_shift", lambda f, a, b: [f(whole(a), abs(whole(b))), f(whole(a), 70)], complex=False)
each("logical_and logical_or logical_xor", lambda f, a, b: f(whole(a), b.real > 0))
each("logical_not invert", lambda f, a, b: f(a.real > 0))
each("isnan isfinite isinf", lambda f, a, b: f(np.where(b.real > 0, np.inf, with_nans(a))))
each("isposinf isneginf", lambda f, a, b: f(np.where(b > 0, np.inf, -np.inf)), complex=False)
each("round around", lambda f, a, b: [f(a), f(a, 1), f(whole(a) * 7, -1), a.round(2)])
row("where select", lambda a, b: [np.where(a.real > 0, a, b[0]), np.select([a.real > 1, b.real > 0], [a, 2 * b], -1)])
real("clip", lambda a, b: [np.clip(a, -0.5, 0.7), a.clip(b), np.clip(a, None, 0.1)])
row("nan_to_num", lambda a, b: np.nan_to_num(np.where(b.real > 1, np.inf, with_nans(a)), nan=2.0, posinf=5.0))
row("isclose allclose array_equal", lambda a, b: [np.isclose(a, b, atol=1), np.allclose(a, a), np.array_equal(a, b)])
row("real_if_close", lambda a, b: [np.real_if_close(a), np.real_if_close(a.real + 0j)], needs_values=True)
row("astype", lambda a, b: [a.astype(complex), a.real.astype("i2"), np.astype(a.real, bool)])

# Operators, and the methods that stand for functions.
row("add subtract multiply divide", lambda a, b: [2 - a - b[:, :1] + (+b), -a * b[0, 0] * 0.5, a / (3 + b) + 1 / a])
row("power", lambda a, b: [positive(a) ** b, a**2, a**3, a**0, 2.0**b])
real("less equal", lambda a, b: [(a > 0.1) & ~(b >= 0.3) | (b[0] < -1), a * ((a != 9) & ~(b == 9) & (a <= 0.5))])
row("conjugate real imag", lambda a, b: (a * (1 + 2j)).conj().imag + (b + 1j * a).real)
row("take", lambda a, b: [a[-1, None, ..., ::2], b[1:2, 1:][0], a[:, 5:].sum(), sum(b[0]), a[2:0:-1, ::-2]])
row(
    "matmul",
    lambda a, b: [a.T @ b.mT.T, a[:, :2] @ b[:, 2:].T, a[:, :0] @ b[:0], a[:, 0].dot(b), a[0] @ np.stack([a, b]).mT],
)

row(
    "diag_indices_from tril_indices_from triu_indices_from",
    lambda a, b: [a[np.diag_indices_from(a[:, :3])], a[np.tril_indices_from(a, -1)], a[np.triu_indices_from(a, k=2)]],
)
row("exp linalg.norm", lambda a, b: [np.exp([a[0, 0], 1]), np.linalg.norm([a[0, 0], b[0, 0]]), np.abs((a[0], b[0]))])
real(
    "std clip dot",
    lambda a, b: [a.std(0, None, None, 1), np.clip(a, -1, 1, +b), np.dot(a, b.T, np.zeros((3, 3), a.dtype))],
)
row(
    "linalg.pinv linalg.svd",
    lambda a, b: [np.linalg.pinv(square(a), hermitian=True), np.linalg.svd(square(a), hermitian=True).S],
)

# Shapes.
row(
    "shape ndim size result_type can_cast",
    lambda a, b: [np.shape(a), np.ndim(a), np.size(a, 1), np.result_type(a, 1).itemsize, np.can_cast(a, "f")],
)
row("reshape ravel", lambda a, b: [a.reshape(2, -1), np.reshape(a, (6, 2), order="F"), np.ravel(a.T), a.flatten("F")])
row("squeeze expand_dims", lambda a, b: [np.squeeze(a[None, :, :1]), np.expand_dims(a, (0, -1)), a[None].squeeze(0)])
each("atleast_1d atleast_2d atleast_3d", lambda f, a, b: [f(a[0, 0]), f(a[0], b)])
row("broadcast_to broadcast_arrays", lambda a, b: [np.broadcast_to(a[0], (2, 4)), np.broadcast_arrays(a[:, :1], b[0])])
row(
    "transpose swapaxes moveaxis rollaxis",
    lambda a, b: [
        f(np.stack([a, b]), *x)
        for f, *x in [(np.transpose, (1, 2, 0)), (np.swapaxes, 0, -1), (np.moveaxis, 0, 2), (np.rollaxis, 2)]
    ],
)
each("matrix_transpose linalg.matrix_transpose flipud fliplr flip rot90 unstack copy", lambda f, a, b: f(a))
row("flip rot90", lambda a, b: [np.flip(a, -1), *[np.rot90(a, k, (1, 0)) for k in (0, 2, 3)]])
row("split array_split", lambda a, b: [np.split(a, 2, 1), np.split(a, [1, 5]), np.array_split(a, 3, -1)])
row(
    "vsplit hsplit dsplit", lambda a, b: [np.vsplit(a, 3), np.hsplit(a, [1]), np.hsplit(a[0], 2), np.dsplit(a[None], 2)]
)
row(
    "diagonal linalg.diagonal", lambda a, b: [np.diagonal(a, 1), a.diagonal(-1, 1, 0), np.linalg.diagonal(a, offset=-9)]
)
row(
    "lib.stride_tricks.sliding_window_view",
    lambda a, b: [np.lib.stride_tricks.sliding_window_view(a, *x) for x in [[(2, 3)], [2, 0]]],
)

# New arrays.
row(
    "array",
    lambda a, b: [np.array([[a[0, 0], 1], [0, b[1, 1]]]), np.array(a, complex, ndmin=3), np.array([a[0], b[1]])],
)
each("asarray asanyarray ascontiguousarray from_dlpack", lambda f, a, b: f(a))
row("zeros ones full", lambda a, b: [np.zeros(3), np.ones((2, 1), int), np.full((2, 4), a[0]), np.full(2, 7)])
row("empty empty_like", lambda a, b: [np.empty((2, 0)), np.empty_like(a, int, shape=0)])
row(
    "zeros_like ones_like full_like",
    lambda a, b: [np.zeros_like(a), np.ones_like(a, int), np.full_like(a, b[0, 0], shape=2)],
)
row("eye identity tri", lambda a, b: [np.eye(2, 3, 1), np.identity(2, int), np.tri(3, 2, -1)])
row("arange", lambda a, b: [np.arange(4), np.arange(7, 0, -2), np.arange(0, 1, 0.25), np.arange(0)])
row(
    "linspace",
    lambda a, b: [np.linspace(a[0, 0], 2, 4), np.linspace(a[0], b[0], 3, False, True, axis=1), np.linspace(0, 1, 3)],
)
real("logspace", lambda a, b: np.logspace(a[0, 0], 1, 3, base=2))
row("meshgrid", lambda a, b: [np.meshgrid(a[0], b[:, 0]), np.meshgrid(a[0], [1, 2], b[0], indexing="ij", sparse=True)])
row("diag diagflat", lambda a, b: [np.diag(a[0]), np.diag(a[0], 1), np.diag(a, -1), np.diagflat(a[:2, :2], -2)])
each("tril triu", lambda f, a, b: [f(a), f(a, -1), f(a[0], 1)])

# Joins and repeats.
row(
    "concatenate stack",
    lambda a, b: [np.concatenate([a, b[:1], np.ones((1, 4), int)]), np.concatenate([a, b], None), np.stack([a, b], -1)],
)
each("hstack vstack dstack column_stack", lambda f, a, b: [f([a, b]), f([a[0], b[0]])])
row(
    "append block",
    lambda a, b: [
        np.append(a, 1),
        np.append(a, b, 0),
        np.block([[a, b[:, :1]], [b[0], 1]]),
        np.r_[a[0], 0, 1:3],
        np.c_[a, b[:, 0]],
    ],
)
row("roll", lambda a, b: [np.roll(a, 5), np.roll(a, -1, 0), np.roll(a, (1, 6), (0, 1)), np.roll(a, 0, 1)])
row(
    "repeat tile resize",
    lambda a, b: [
        np.repeat(a, 2),
        a.repeat([1, 0, 3], 0),
        np.tile(a, 2),
        np.tile(a[0], (2, 1, 3)),
        np.resize(a, (5, 3)),
    ],
)
row(
    "pad",
    lambda a, b: [
        np.pad(a, 1),
        np.pad(a, ((1, 0), (2, 1)), constant_values=((1, 2), (3, 4))),
        np.pad(a, 1, constant_values=b[0, 0]),
    ],
)
real(
    "pad",
    lambda a, b: [
        np.pad(a, (2, 11), mode) for mode in ("edge", "wrap", "reflect", "symmetric", "mean", "median", "maximum")
    ],
)
row(
    "delete insert",
    lambda a, b: [
        np.delete(a, [0, 2], 1),
        np.delete(a, np.s_[::5]),
        np.insert(a, 1, b[0], 0),
        np.insert(a, [0, 2], b[:, :2], 1),
        np.insert(a[0], 4, [1, 2]),
    ],
)

# Indexing, and edits.
row("take", lambda a, b: [np.take(a, [[5, -1]]), a.take(whole(b), 1, mode="wrap"), np.take(a, whole(b), mode="clip")])
row(
    "take_along_axis",
    lambda a, b: [np.take_along_axis(a, np.argsort(b.real, 0), 0), np.take_along_axis(a, np.array([[-1, 0]]), 1)],
)
row(
    "compress extract",
    lambda a, b: [np.compress([True, False, True], a, 0), np.extract(b.real > 0, a)],
    needs_values=True,
)
row("choose", lambda a, b: np.choose(whole(a) % 3, [a, b[0], 2 * b]))
row("copyto", edited(lambda x, b: np.copyto(x, b[0], where=b.real > 0)))
row("put", edited(lambda x, b: np.put(x, [0, 7, -1], b[0, :2])))
row("putmask", edited(lambda x, b: np.putmask(x, b.real > 0, b[0, :3])))
row("put_along_axis", edited(lambda x, b: np.put_along_axis(x, np.argmax(b.real, 1, keepdims=True), b[:, :1], 1)))
row(
    "fill_diagonal",
    edited(lambda x, b: (np.fill_diagonal(x, b[0, :3]), np.fill_diagonal(x.reshape(6, 2), b[1, 0], wrap=True))),
)

# Reductions and statistics.
each("sum prod mean var std", lambda f, a, b: [f(a), f(a, 0), f(a, (0, -1), keepdims=True), f(whole(a), 1)])
each("sum prod", lambda f, a, b: f(a, 1, initial=2, where=b.real > 0))
each("mean", lambda f, a, b: f(a, where=b.real > 0))
each("var std nanvar nanstd", lambda f, a, b: f(a, 1, ddof=1))
each("nansum nanmean nanprod nanvar nanstd nancumsum", lambda f, a, b: [f(with_nans(a)), f(with_nans(a), 1)])
each("nanmax nanmin", lambda f, a, b: f(with_nans(a), 0), complex=False)
each(
    "max min amax amin ptp argmax argmin median",
    lambda f, a, b: [f(a), f(a, 0), f(a, -1, keepdims=True)],
    complex=False,
)
each("max min", lambda f, a, b: [f(a, 0, initial=0.1, where=b > 0), f(a[:0], initial=1)], complex=False)
each("argmax argmin", lambda f, a, b: [f(with_nans(a), 1), f(whole(a))], complex=False)
each("any all count_nonzero", lambda f, a, b: [f(whole(a)), f(a.real > 0, 0, keepdims=True)])
each("nansum nanmean amax amin", lambda f, a, b: f(np.stack([a, b]), (0, 2), keepdims=True), complex=False)
row("trace linalg.trace", lambda a, b: [np.trace(a, 1), np.linalg.trace(np.stack([a, b]))])
each("cumsum cumprod", lambda f, a, b: [f(a), f(a, 0), f(a.real > 0, 1)])
each("cumulative_sum cumulative_prod", lambda f, a, b: f(a, axis=1, include_initial=True))
row(
    "average",
    lambda a, b: [np.average(a), np.average(a, 1, positive(b[0].real), True), np.average(a, weights=positive(b.real))],
)
row(
    "cov",
    lambda a, b: [
        np.cov(a),
        np.cov(a, b, False, True),
        np.cov(a[0]),
        np.cov(a, fweights=[1, 2, 1, 3], aweights=positive(b[0].real)),
    ],
)
row("corrcoef", lambda a, b: [np.corrcoef(a), np.corrcoef(a[0], b[0])])
real(
    "quantile percentile",
    lambda a, b: [
        np.quantile(a, 0.3),
        np.quantile(a, [0, 0.5, 1], 1, keepdims=True),
        np.percentile(a, 40, 0, method="nearest"),
    ],
)
real(
    "bincount", lambda a, b: [np.bincount(abs(whole(a[0]))), np.bincount(abs(whole(a[0])), b[0], 9)], needs_values=True
)

# Sorting and searching.
each("sort argsort", lambda f, a, b: [f(a), f(a, 0), f(a, None), f(whole(a), kind="stable")])
real("partition argpartition", lambda a, b: [np.partition(a, 1)[:, 1], np.argpartition(a, 2)[:, 2]])
real("lexsort", lambda a, b: np.lexsort([a[0], whole(b[0]) // 3]))
real(
    "searchsorted",
    lambda a, b: [np.searchsorted(np.sort(whole(a), None), whole(b), side) for side in ("left", "right")],
)
real(
    "digitize isin",
    lambda a, b: [np.digitize(a, [-1, 0, 0.5]), np.digitize(a, [1, 0], True), np.isin(whole(a), whole(b[0]))],
)
each("nonzero flatnonzero argwhere where", lambda f, a, b: f(a.real > 0), needs_values=True)
real("unique", lambda a, b: [np.unique(a), np.unique(whole(a), True, True, True)], needs_values=True)
each("unique_all unique_counts unique_inverse", lambda f, a, b: list(f(whole(a))), needs_values=True)
real("unique_values", lambda a, b: np.sort(np.unique_values(a)), needs_values=True)

# Numerical methods.
row(
    "diff ediff1d",
    lambda a, b: [np.diff(a), np.diff(a, 2, 0), np.diff(a, prepend=a[0, 0], append=b[:, :2]), np.ediff1d(a)],
)
row(
    "gradient",
    lambda a, b: [
        np.gradient(a),
        np.gradient(a, 0.5, axis=0, edge_order=2),
        np.gradient(a[0], np.cumsum(positive(b[0].real)), edge_order=2),
    ],
)
each("trapezoid trapz", lambda f, a, b: [f(a), f(a, b[0]), f(a, dx=0.5, axis=0)])
real("interp", lambda a, b: [np.interp(2 * a, np.sort(b[0]), b[1], right=3), np.interp(a, b[0], b[1], period=2)])
row(
    "polyval vander",
    lambda a, b: [np.polyval(b[0], a), np.polyval([1, 0, 2], a[0, 0]), np.vander(a[0]), np.vander(a[0], 3, True)],
)
each(
    "convolve correlate",
    lambda f, a, b: [
        f(x, y, mode)
        for mode in ("full", "same", "valid")
        for x, y in [(a.ravel(), b[0]), (b[0, :2], a[0]), (np.tile(a.ravel(), 2), np.tile(b[:, :3].ravel(), 2))]
    ],
)

# Fourier transforms.
each(
    "fft.fft fft.ifft fft.irfft fft.hfft",
    lambda f, a, b: [f(a), f(a, 5, 0), f(a, 3, norm="ortho"), f(a, norm="forward")],
)
each("fft.rfft fft.ihfft", lambda f, a, b: [f(a), f(a, 5, 0), f(a, 3, norm="ortho")], complex=False)
each(
    "fft.fft2 fft.ifft2 fft.irfft2 fft.fftn fft.ifftn fft.irfftn",
    lambda f, a, b: [f(np.stack([a, b])), f(a, (5, 2), (1, 0), "ortho")],
)
each("fft.rfft2 fft.rfftn", lambda f, a, b: [f(np.stack([a, b])), f(a, (5, 2), (1, 0))], complex=False)
each("fft.fftshift fft.ifftshift", lambda f, a, b: [f(a), f(a, 0)])
each("fft.fftfreq fft.rfftfreq", lambda f, a, b: f(5, positive(a[0, 0])), complex=False, single=False)

# Products.
each(
    "matmul linalg.matmul dot",
    lambda f, a, b: [
        f(a, b.T),
        f(a[0], b[0]),
        f(a, b[0]),
        f(np.stack([a, b]), np.stack([b.T, a.T])),
        f(whole(a), whole(b).T),
    ],
)
each(
    "tensordot linalg.tensordot",
    lambda f, a, b: [f(a, b), f(a, b, axes=0), f(a, b, axes=(0, 0)), f(a, b.T, axes=([1, 0], [0, 1]))],
)
each("vdot inner outer kron", lambda f, a, b: [f(a, b), f(a[0], b[1])])
each("linalg.outer vecdot linalg.vecdot", lambda f, a, b: f(a[0], b[0]))
row("vecdot matvec vecmat", lambda a, b: [np.vecdot(a, b, axis=0), np.matvec(a, b), np.vecmat(a[:, 0], b)])
row(
    "cross linalg.cross",
    lambda a, b: [np.cross(a[:, :3], b[0, :3]), np.cross(a, b, axis=0), np.linalg.cross(a, b, axis=0)],
)
row("linalg.multi_dot", lambda a, b: [np.linalg.multi_dot([a, b.T, a]), np.linalg.multi_dot([a[0], b.T, a, b[0]])])
row(
    "einsum",
    lambda a, b: [
        *[
            np.einsum(each, a, b)
            for each in ("ij,kj->ik", "ij,ij", "ij,ij->j", "ij,kl->lik", "...j,...j->...", "ib,ic")
        ],
        *[np.einsum(each, a[:, :3]) for each in ("ii", "ii->i", "ji", "ij->")],
        np.einsum("ij,j,kj,kl->il", a, b[0], b, a),
        np.einsum("bij,bkj->bki", np.stack([a, b]), b[None]),
        np.einsum("...i,i...->...", np.stack([a, b]), b[0, :, None]),
        np.einsum(a, [0, 1], b, [2, 1], [2, 0]),
    ],
)
row("linalg.matrix_power", lambda a, b: [np.linalg.matrix_power(square(a), n) for n in (0, 1, 5, -2)])

# Linear algebra.
each(
    "linalg.inv linalg.det linalg.slogdet linalg.qr linalg.svdvals linalg.cond linalg.matrix_rank",
    lambda f, a, b: f(square(a)),
)
each(
    "linalg.inv linalg.det linalg.slogdet linalg.cholesky",
    lambda f, a, b: [f(np.stack([definite(a), definite(b)])), f(np.stack([a, b])[:, :0, :0])],
)
row(
    "linalg.qr",
    lambda a, b: [np.linalg.qr(x, mode) for x in (np.stack([a, b]), b.T) for mode in ("reduced", "r", "complete")],
)
row(
    "linalg.solve",
    lambda a, b: [np.linalg.solve(np.stack([square(a), square(b)]), x) for x in (a, b[:, 0], np.stack([b, a]))],
)
row(
    "linalg.norm",
    lambda a, b: [
        *[np.linalg.norm(a, each, -1) for each in (None, 1, np.inf)],
        *[np.linalg.norm(np.stack([a, b]), each, (0, 2), True) for each in ("fro", -1, np.inf)],
    ],
)
row(
    "linalg.solve linalg.cholesky",
    lambda a, b: [
        np.linalg.solve(square(a), b),
        np.linalg.solve(square(a), b[:, 0]),
        np.linalg.cholesky(definite(a), upper=True),
    ],
)
row(
    "linalg.tensorsolve linalg.tensorinv",
    lambda a, b: [np.linalg.tensorsolve(definite(a)[:, None], b[:, 0]), np.linalg.tensorinv(definite(a)[:, None], 2)],
)
row(
    "linalg.norm",
    lambda a, b: (
        [np.linalg.norm(a, each) for each in (None, "fro", "nuc", 1, -2, 2, np.inf)] + [np.linalg.norm(a, 3, 0, True)]
    ),
)
row(
    "linalg.vector_norm linalg.matrix_norm",
    lambda a, b: [np.linalg.vector_norm(a, ord=1), np.linalg.matrix_norm(a, ord=2, keepdims=True)],
)
row(
    "linalg.eigh linalg.eigvalsh",
    lambda a, b: [
        abs(np.linalg.eigh(a[:, :3]).eigenvectors),
        np.linalg.eigvalsh(a[:, :3], "U"),
        np.linalg.eigh(definite(a))[0],
    ],
)
row(
    "linalg.eig linalg.eigvals",
    lambda a, b: [*[x + 0j for x in np.linalg.eig(a[:, :3])], np.linalg.eigvals(b[:, :3]) + 0j],
)
row(
    "linalg.svd",
    lambda a, b: [
        *map(abs, np.linalg.svd(a)),
        *map(abs, np.linalg.svd(a.T, False)),
        np.linalg.svd(b, compute_uv=False),
    ],
)
row(
    "linalg.pinv",
    lambda a, b: [np.linalg.pinv(a), np.linalg.pinv(a.T, 0.6), np.linalg.pinv(np.stack([a, b]), rtol=None)],
)
row("linalg.lstsq", lambda a, b: [np.linalg.lstsq(a.T, b[0]), np.linalg.lstsq(a.T, b.T), np.linalg.lstsq(a, b)])

# gradwire.functions, under the names of their counterparts.
row("scipy.linalg.lu", lambda a, b: [functions.lu_unpack(a.T), functions.lu_unpack(b, np.int32([2, 1, 2]))])
row("fill_diagonal", lambda a, b: functions.fill_diagonal(np.stack([a, b]), b.sum().real, offset=1, batch_dims=1))
row(
    "scipy.linalg.solve_triangular",
    lambda a, b: [
        functions.solve_triangular(np.stack([definite(a), definite(b)]), b, lower=True),
        functions.solve_triangular(b[:, :3], a, "C", unit_diagonal=True),
    ],
)
real("scipy.special.logsumexp", lambda a, b: functions.logsumexp(np.stack([a, b]), (0, 2)))

# scipy.special.
_SPECIAL = {"prefix": "scipy.special.", "complex": False}
each(
    "expit log_expit erf erfc erfcx ndtr log_ndtr j0 j1 i0 i1 i0e i1e exprel expm1 exp2 cbrt rgamma gammasgn",
    lambda f, a, b: [f(2 * a), f(a / 50)],
    **_SPECIAL,
)
each("logit erfinv erfcinv ndtri log1p", lambda f, a, b: f(fraction(a)), **_SPECIAL)
each(
    "gamma gammaln loggamma psi y0 y1 k0 k1 k0e k1e entr",
    lambda f, a, b: [f(positive(a)), f(abs(whole(a)) + 1)],
    **_SPECIAL,
)
each(
    "beta betaln xlogy xlog1py rel_entr kl_div",
    lambda f, a, b: [f(positive(a), positive(b[0])), f(2, positive(b))],
    **_SPECIAL,
)
each("huber", lambda f, a, b: f(positive(a), b), **_SPECIAL)
each("gammainc gammaincc gammaincinv gammainccinv", lambda f, a, b: f(2.5, fraction(a)), **_SPECIAL)
each("stdtr", lambda f, a, b: f(2.5, a), **_SPECIAL)
each("betainc betaincc betaincinv", lambda f, a, b: f(2.5, 0.7, fraction(a)), **_SPECIAL)
real(
    "scipy.special.logsumexp",
    lambda a, b: [
        special.logsumexp(a),
        special.logsumexp(a, 1, positive(b), True),
        special.logsumexp(a, 0, b, return_sign=True),
    ],
)
real(
    "scipy.special.softmax scipy.special.log_softmax",
    lambda a, b: [f(a, x) for f in (special.softmax, special.log_softmax) for x in (None, 1)],
)
real("scipy.special.softplus scipy.special.zeta", lambda a, b: [special.softplus(a), special.zeta(3, positive(a))])
real("scipy.special.polygamma", lambda a, b: special.polygamma([0, 1, 2, 3], positive(a)), single=False)
real("scipy.special.multigammaln", lambda a, b: special.multigammaln(1 + positive(a), 3), single=False)


def _linalg(names, code, **options):
    row(" ".join(f"scipy.linalg.{name}" for name in names.split()), code, **options)


for _name in ["inv", "det", "norm", "svdvals", "expm", "pinv"]:
    _linalg(_name, lambda a, b, name=_name: getattr(linalg, name)(square(a)))
_linalg("sqrtm logm", lambda a, b: [f(definite(a) + b[:, :3] / 9).astype(a.dtype) for f in (linalg.sqrtm, linalg.logm)])
_linalg(
    "solve",
    lambda a, b: [
        linalg.solve(definite(a) + np.tril(b[:, :3], -1), b, assume_a=x)
        for x in ("gen", "pos", "sym", "her", "upper triangular", "diagonal")
    ],
)
_linalg("solve_triangular", lambda a, b: linalg.solve_triangular(definite(a), b, "C", True, check_finite=False))
_linalg(
    "solve_banded solve_sylvester",
    lambda a, b: [
        linalg.solve_banded((1, 1), a + np.float32([[0], [5], [0]]), b[0]),
        linalg.solve_sylvester(definite(a), definite(b)[:2, :2], b[:, :2]),
    ],
)
_linalg(
    "cholesky cho_factor cho_solve",
    lambda a, b: [
        linalg.cholesky(definite(a)),
        *[linalg.cho_solve(linalg.cho_factor(definite(a), x), y) for x, y in [(True, b), (False, b[:, 0])]],
    ],
)
_linalg(
    "lu lu_factor",
    lambda a, b: [
        linalg.lu(a),
        linalg.lu(a.T, True),
        linalg.lu(square(a), p_indices=True),
        linalg.lu_factor(a),
        linalg.lu_factor(a.T),
    ],
)
_linalg(
    "lu_solve",
    lambda a, b: [linalg.lu_solve(linalg.lu_factor(square(a)), y, x) for x, y in [(0, b), (1, b[:, 0]), (2, b)]],
)
_linalg("qr", lambda a, b: [linalg.qr(a), linalg.qr(a.T, mode="economic"), linalg.qr(a, mode="r")])
_linalg(
    "eigh eigvalsh",
    lambda a, b: [
        *map(abs, linalg.eigh(definite(a), definite(b))),
        linalg.eigvalsh(definite(a), subset_by_index=(1, 2)),
    ],
)
_linalg("eig eigvals", lambda a, b: [np.sort(abs(linalg.eig(square(a))[0])), np.sort(abs(linalg.eigvals(b[:, :3])))])
_linalg("svd lstsq", lambda a, b: [*map(abs, linalg.svd(a, False)), linalg.lstsq(a.T, b[0])[:2]])
_linalg("polar", lambda a, b: [linalg.polar(a), linalg.polar(a.T, "left")])
_linalg(
    "block_diag toeplitz",
    lambda a, b: [linalg.block_diag(a, b[0], b[0, 0]), linalg.toeplitz(a), linalg.toeplitz(a[0], b[:, 0])],
)

_METRICS = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "seuclidean"]
real(
    "scipy.spatial.distance.cdist",
    lambda a, b: [
        *[distance.cdist(a, b, x) for x in _METRICS],
        distance.cdist(a.T, b.T, "mahalanobis"),
        distance.cdist(a, b, "minkowski", p=3, w=[1, 2, 3, 4]),
    ],
    single=False,
)
real(
    "scipy.spatial.distance.pdist",
    lambda a, b: [*[distance.pdist(a, x) for x in _METRICS], distance.cdist(a, a)],
    single=False,
)
real(
    "scipy.spatial.distance.squareform",
    lambda a, b: [distance.squareform(a[0, :3]), distance.squareform(distance.cdist(a, a))],
    single=False,
)


def _distribution(name, shapes, density, learnt=lambda b: None):
    """The tails have derivatives by the `shapes`, and the density by those that are `learnt` too."""
    distribution, tails = getattr(stats, name), ("cdf", "sf", "logcdf", "logsf")
    methods = f"log{density}", density, *tails

    def code(a, b):
        x, place = (2 * a, (b[0] / 4, positive(b[1]))) if density == "pdf" else (whole(a) + 1, (1,))
        results = [getattr(distribution, method)(x, *shapes(b), *place) for method in methods]
        return [*results, getattr(distribution(*learnt(b) or shapes(b), *place), density)(x)]

    real(" ".join(f"scipy.stats.{name}.{method}" for method in methods), code, single=False)


for _name in ["norm", "laplace", "cauchy", "logistic", "expon"]:
    _distribution(_name, lambda b: (), "pdf")
for _name in ["t", "gamma", "chi2"]:
    _distribution(_name, lambda b: (3.5,), "pdf", lambda b: (positive(b),))
_distribution("beta", lambda b: (2.5, 1.5), "pdf", lambda b: (positive(b), positive(b[0])))
_distribution("bernoulli", lambda b: (fraction(b),), "pmf")
_distribution("binom", lambda b: (4, fraction(b)), "pmf")
_distribution("nbinom", lambda b: (2.5, fraction(b)), "pmf", lambda b: (positive(b), fraction(b[0])))
_distribution("poisson", lambda b: (positive(b),), "pmf")
real(
    " ".join(f"scipy.stats.multivariate_normal.{method}" for method in ("logpdf", "pdf", "entropy")),
    lambda a, b: [
        stats.multivariate_normal.logpdf(b.T, a[:, 0], definite(a)),
        stats.multivariate_normal.pdf(b[:, 0], a[:, 1], cov=positive(a[:, 0])),
        stats.multivariate_normal.logpdf(b[0], a[0, 0], 2),
        stats.multivariate_normal(b[:, 0], definite(a)).logpdf(a.T),
        stats.multivariate_normal.entropy(b[:, 0], definite(a)),
    ],
    single=False,
)
real(
    "scipy.stats.dirichlet.logpdf scipy.stats.dirichlet.pdf",
    lambda a, b: [
        stats.dirichlet.logpdf(special.softmax(a, 0), positive(b[:, 0])),
        stats.dirichlet.pdf(fraction(a[0, :1]), [2, 3]),
    ],
    single=False,
)
