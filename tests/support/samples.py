"""How to make a sample of each op, for the table and for the property tests.

A sample is a forward function in PyTorch, the shape of its input, and the arguments of the client's method in terms
of the input, outputs and cotangents.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import gradwire
from gradwire_proto import dtypes


def normal(rng, shape, dtype):
    real, imag = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if dtype in dtypes.COMPLEX else real)


def well_conditioned(rng, shape, dtype):
    m, n = shape[-2:]
    signs = rng.choice([-1, 1], (*shape[:-2], 1, n))
    return normal(rng, shape, dtype) / math.sqrt(max(m, n, 1)) + 4 * signs * np.eye(m, n)


def shuffled(rng, shape, dtype):
    """Well conditioned, with a determinant near 1, and in need of pivoting."""
    return rng.permutation(well_conditioned(rng, shape, dtype) / 4, axis=-2)


def positive_definite(rng, shape, dtype):
    a = well_conditioned(rng, shape, dtype) / 4
    product = a @ a.conj().swapaxes(-1, -2)
    return (product + product.conj().swapaxes(-1, -2)) / 2


def near_unit(rng, shape, dtype):
    """Values whose products stay in range."""
    values = normal(rng, shape, dtype)
    return np.asarray(values / abs(values) * np.exp(rng.standard_normal(shape) / math.sqrt(max(values.size, 16))))


def with_nans(rng, shape, dtype):
    return np.where(rng.random(shape) < 0.2, np.nan, normal(rng, shape, dtype))


class Sample(NamedTuple):
    name: str
    shape: tuple
    forward: Callable  # a tensor -> a tuple of tensors
    arguments: Callable  # (x, outputs, cotangents) -> the method's keyword arguments
    op: tuple  # the forward op as an adapter offers it: its name, and a dict of NumPy-style options
    absent: tuple = ()  # the outputs that the loss does not use
    dtypes: tuple = dtypes.INEXACT
    make: Callable = normal
    torch_backward: bool = True  # whether PyTorch's own op can be differentiated
    admissible: Callable = lambda outputs, cotangents: cotangents  # from random cotangents, some that the op accepts


def label(*parts):
    return "-".join("x".join(map(str, part)) or "()" if isinstance(part, tuple) else str(part) for part in parts)


def inverse_sample(shape):
    return Sample(
        label(shape),
        shape,
        lambda x: (torch.linalg.inv(x),),
        lambda x, outs, grads: {"out": outs[0], "out_grad": grads[0]},
        ("inv", {}),
        make=well_conditioned,
    )


def lu_unpack_sample(shape, absent=()):
    def forward(x):
        pivots = torch.ones((*shape[:-2], min(shape[-2:])), dtype=torch.int32)
        return torch.lu_unpack(x, pivots, unpack_pivots=False)[1:]

    def arguments(x, outs, grads):
        return {"l_grad": grads[0], "u_grad": grads[1], "x": gradwire.Spec(x.shape, x.dtype) if absent else None}

    return Sample(label(shape, "without", absent), shape, forward, arguments, ("lu_unpack", {}), absent)


def householder_qr(x):
    """LAPACK's complete QR of tall matrices, in steps that PyTorch can differentiate, as it cannot its own."""
    m, n = x.shape[-2:]
    eye = torch.eye(m, dtype=x.dtype)
    q = eye.expand(*x.shape[:-2], m, m)
    for j in range(n):
        column = x[..., :, j, None] * (torch.arange(m) >= j)[:, None]
        alpha = column[..., j, None, :]
        beta = -alpha.real.sign() * torch.linalg.vector_norm(column, dim=-2, keepdim=True)
        tau, v = (beta - alpha) / beta, (column - beta * eye[:, j, None]) / (alpha - beta)
        x, q = x - tau.conj() * v @ (v.mH @ x), q - tau * (q @ v) @ v.mH
    return q, x.triu()


def qr_sample(shape, mode="reduced", absent=()):
    def arguments(x, outs, grads):
        if mode == "r":
            return {"q": None, "r": outs[1], "r_grad": grads[1], "x": x}
        return {"q": outs[0], "r": outs[1], "q_grad": grads[0], "r_grad": grads[1]}

    extra_columns = mode == "complete" and shape[-2] > shape[-1]
    return Sample(
        label(shape, mode, "without", absent),
        shape,
        householder_qr if extra_columns else torch.linalg.qr,
        arguments,
        ("qr", {"mode": mode}),
        (0,) if mode == "r" else absent,
        make=well_conditioned,
        torch_backward=not extra_columns,
    )


def solve_sample(batch, n, columns=None, lower=None):
    """Its input is A and B side by side. Without `columns`, B is a vector. With `lower`, A is triangular."""
    options = {} if lower is None else {"lower": lower}

    def forward(x):
        a, b = x[..., :n], x[..., n:]
        out = torch.linalg.solve_triangular(a, b, upper=not lower) if options else torch.linalg.solve(a, b)
        return (out[..., 0] if columns is None else out,)

    def make(rng, shape, dtype):
        a = (well_conditioned if options else shuffled)(rng, (*batch, n, n), dtype)
        return np.concatenate([a, normal(rng, (*batch, n, shape[-1] - n), dtype)], axis=-1)

    return Sample(
        label((*batch, n, n), "by", columns, *options.values()),
        (*batch, n, n + (1 if columns is None else columns)),
        forward,
        lambda x, outs, grads: {"a": x[..., :n], "out": outs[0], "out_grad": grads[0], **options},
        ("solve_triangular" if options else "solve", {"vector": columns is None, **options}),
        make=make,
    )


def cholesky_sample(shape):
    return Sample(
        label(shape),
        shape,
        lambda x: (torch.linalg.cholesky((x + x.mH) / 2),),
        lambda x, outs, grads: {"out": outs[0], "out_grad": grads[0]},
        ("cholesky", {}),
        make=positive_definite,
    )


def det_sample(shape):
    def arguments(x, outs, grads):
        return {"x": x, "out_grad": grads[0]}

    return Sample(label(shape), shape, lambda x: (x.det(),), arguments, ("det", {}), make=shuffled)


def slogdet_sample(shape, absent=()):
    def arguments(x, outs, grads):
        return {"x": x, "sign_grad": grads[0], "logabsdet_grad": grads[1]}

    name = label(shape, "without", absent)
    return Sample(name, shape, torch.linalg.slogdet, arguments, ("slogdet", {}), absent, make=shuffled)


def separated(rng, shape, dtype, hermitian=False):
    """With singular values, or eigenvalues, that lie evenly apart."""
    (m, n), k = shape[-2:], min(shape[-2:])
    u, v = (np.linalg.qr(normal(rng, (*shape[:-2], rows, k), dtype)).Q for rows in (m, n))
    values = np.linspace(-1, 1, k) if hermitian else np.linspace(1, 1 / max(k, 1), k)
    a = (u * values) @ (u if hermitian else v).conj().mT
    return (a + a.conj().mT) / 2 if hermitian else a


def _without_phase(vectors, cotangent):
    """A loss must not depend on the phases of complex vectors."""
    if cotangent is None or not np.iscomplexobj(vectors):
        return cotangent
    return cotangent - 1j * vectors * (vectors.conj() * cotangent).sum(-2, keepdims=True).imag


def _real(values):
    return None if values is None else values.real.copy()


def eigh_sample(shape, absent=()):
    return Sample(
        label(shape, "without", absent),
        shape,
        lambda x: torch.linalg.eigh((x + x.mH) / 2),
        lambda x, outs, grads: {"w": _real(outs[0]), "v": outs[1], "w_grad": _real(grads[0]), "v_grad": grads[1]},
        ("eigh", {}),
        absent,
        dtypes.INEXACT if shape[-1] <= 3 else dtypes.COMPUTE,  # 16 bits would blur the gaps between more values
        lambda *arguments: separated(*arguments, hermitian=True),
        admissible=lambda outs, grads: [grads[0], _without_phase(outs[1], grads[1])],
    )


def svd_sample(shape, absent=()):
    def arguments(x, outs, grads):
        names = "u", "s", "vh", "u_grad", "s_grad", "vh_grad"
        return {name: _real(each) if name[0] == "s" else each for name, each in zip(names, outs + grads, strict=True)}

    def admissible(outs, grads):
        v_grad = None if grads[2] is None else _without_phase(outs[2].mT, grads[2].mT).mT
        return [_without_phase(outs[0], grads[0]), grads[1], v_grad]

    return Sample(
        label(shape, "without", absent),
        shape,
        lambda x: torch.linalg.svd(x, full_matrices=False),
        arguments,
        ("svd", {"full_matrices": False}),
        absent,
        dtypes.INEXACT if min(shape[-2:]) <= 2 else dtypes.COMPUTE,
        separated,
        admissible=admissible,
    )


def lu_sample(shape, absent=()):
    def arguments(x, outs, grads):
        return {"p": outs[0], "l": outs[1], "u": outs[2], "l_grad": grads[1], "u_grad": grads[2]}

    name, absent = label(shape, "without", absent), (0, *absent)
    return Sample(name, shape, torch.linalg.lu, arguments, ("lu", {}), absent, make=shuffled)


def _nan_to_zero(x):
    return torch.where(x.isnan(), 0, x)


# Each reduces the last axis. PyTorch's own nansum and nanmean take no complex numbers.
REDUCERS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "nansum": lambda x: _nan_to_zero(x).sum(-1) if x.is_complex() else x.nansum(-1),
    "nanmean": lambda x: _nan_to_zero(x).sum(-1) / (~x.isnan()).sum(-1).clamp(min=1),
    "max": lambda x: x.amax(-1),
    "min": lambda x: x.amin(-1),
    "amax": lambda x: x.amax(-1),
    "amin": lambda x: x.amin(-1),
    "prod": lambda x: x.prod(-1),
    "frobenius_norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
}
REAL_ONLY = ("max", "min", "amax", "amin", "logsumexp")


def reduce_sample(kind, shape, axis, keepdims=False):
    listed = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = [each % len(shape) for each in listed]
    kept = [each for each in range(len(shape)) if each not in axes]

    def forward(x):
        slices = x.permute(kept + axes).reshape(*(shape[each] for each in kept), math.prod(shape[a] for a in axes))
        out = REDUCERS[kind](slices)
        return (out.reshape([1 if each in axes else dim for each, dim in enumerate(shape)]) if keepdims else out,)

    return Sample(
        label(kind, shape, "over", axis, *["kept"] * keepdims),
        shape,
        forward,
        lambda x, outs, grads: {"kind": kind, "x": x, "out_grad": grads[0], "axis": axis},
        (kind, {"axis": axis, "keepdims": keepdims}),
        dtypes=dtypes.REAL if kind in REAL_ONLY else dtypes.INEXACT,
        make={"prod": near_unit, "nansum": with_nans, "nanmean": with_nans}.get(kind, normal),
    )


def filled_cells(shape, offset, wrap):
    """The cells that the forward pass fills, written out one by one."""
    mask, n = np.zeros(shape, bool), shape[-1]
    for row in range(shape[0]):
        j = row % (n + 1) if wrap and len(shape) == 2 else row
        if j < n and 0 <= j + offset < n:
            mask[(row,) * (len(shape) - 1) + (j + offset,)] = True
    return mask


def fill_diagonal_sample(shape, offset=0, wrap=False, batch_dims=0):
    def forward(x):
        if offset == batch_dims == 0:
            return (x.clone().fill_diagonal_(7, wrap=wrap),)
        return (x.masked_fill(torch.from_numpy(filled_cells(shape[batch_dims:], offset, wrap)), 7),)

    return Sample(
        label(shape, "offset", offset, *["wrap"] * wrap, "batch", batch_dims),
        shape,
        forward,
        lambda x, outs, grads: {"out_grad": grads[0], "offset": offset, "wrap": wrap, "batch_dims": batch_dims},
        ("fill_diagonal", {"offset": offset, "wrap": wrap, "batch_dims": batch_dims}),
    )
