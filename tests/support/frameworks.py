"""The three frameworks behind one interface, so that a test can be written once for every adapter.

Options are NumPy-style here, as in the table of ops. Arrays go in and come out as NumPy's, and complex
cotangents and gradients in PyTorch's convention.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import torch

import gradwire
import gradwire.jax
import gradwire.torch
from gradwire_proto import dtypes
from tests.support.samples import filled_cells

with warnings.catch_warnings(action="ignore"):  # about ccache
    import paddle

    import gradwire.paddle

FILL = 7
LINALG = ("inv", "qr", "solve", "solve_triangular", "cholesky", "det", "slogdet", "eigh", "svd", "lu")


def _as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _pivots(shape, first):
    """Pivots that swap no rows."""
    return np.broadcast_to(np.arange(min(shape[-2:]), dtype=np.int32) + first, (*shape[:-2], min(shape[-2:]))).copy()


def _solved(solve, x, vector):
    """The table gives a solve its A and B side by side."""
    n = x.shape[-2]
    out = solve(x[..., :n], x[..., n:])
    return out[..., 0] if vector else out


def _hermitian(x):
    return (x + x.mT.conj()) / 2


def _mask(shape, offset=0, wrap=False, batch_dims=0):
    return filled_cells(tuple(shape)[batch_dims:], offset, wrap)


class Torch:
    Ops = gradwire.torch.Ops
    double = torch.float64

    def takes(self, name, options, dtype):
        """Whether the framework has the forward op, on the CPU."""
        if name in (*LINALG, "lu_unpack"):
            return dtype in dtypes.COMPUTE
        return options.get("axis") != () and not (name.startswith("nan") and dtype in dtypes.COMPLEX)

    def forward(self, ops, name, x, axis=None, keepdims=False, **options):
        if name == "qr":
            result = ops.qr(x, **options)
            return result[1:] if options.get("mode") == "r" else result
        if name == "lu_unpack":
            return ops.lu_unpack(x, torch.from_numpy(_pivots(x.shape, 1)))[1:]
        if name.startswith("solve"):
            upper = {"upper": not options["lower"]} if "lower" in options else {}
            return _solved(functools.partial(getattr(ops, name), **upper), x, options["vector"])
        if name in LINALG:
            return getattr(ops, name)(_hermitian(x) if name in ("cholesky", "eigh") else x, **options)
        if name == "fill_diagonal":
            return ops.fill_diagonal(x, FILL, **options)
        return getattr(ops, f"a{name}" if name in ("max", "min") and axis is not None else name)(x, axis, keepdims)

    def vjp(self, function, x, cotangents):
        x = self.tensor(x).requires_grad_()
        outputs = _as_tuple(function(x))
        used = [(out, self.tensor(g)) for out, g in zip(outputs, cotangents, strict=True) if g is not None]
        (dx,) = torch.autograd.grad([out for out, _ in used], x, [g for _, g in used])
        return [self.array(out) for out in outputs], self.array(dx)

    def tensor(self, array):
        if array.dtype == dtypes.BFLOAT16:
            return torch.tensor(array.astype(np.float32)).bfloat16()
        return torch.tensor(array)

    def array(self, tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.float().numpy(force=True).astype(dtypes.BFLOAT16)
        return tensor.numpy(force=True)

    class Own:
        inv, qr, lu_unpack = torch.linalg.inv, torch.linalg.qr, torch.lu_unpack
        solve, solve_triangular = torch.linalg.solve, torch.linalg.solve_triangular
        cholesky, det, slogdet = torch.linalg.cholesky, torch.linalg.det, torch.linalg.slogdet
        eigh, svd, lu = torch.linalg.eigh, torch.linalg.svd, torch.linalg.lu

        def fill_diagonal(x, value, **options):
            return x.masked_fill(torch.from_numpy(_mask(x.shape, **options)), value)

    def own(self, name, x, axis=None, keepdims=False, **options):
        if hasattr(self.Own, name):
            return self.forward(self.Own, name, x, **options)
        axes = sorted(np.arange(x.ndim)[[*np.atleast_1d(axis)] if axis is not None else slice(None)].tolist())
        if name == "prod":
            for each in reversed(axes):
                x = x.prod(each, keepdims)
            return x * 1
        reduce = {"max": torch.amax, "min": torch.amin, "frobenius_norm": torch.linalg.vector_norm}.get(name)
        return (reduce or getattr(torch, name))(x, dim=axes or 0, keepdim=keepdims)


class Jax:
    Ops = gradwire.jax.Ops
    double = "float64"

    def takes(self, name, options, dtype):
        return dtype in dtypes.COMPUTE or name not in LINALG

    def forward(self, ops, name, x, **options):
        if name == "lu_unpack":
            return ops.lu_unpack(x, _pivots(x.shape, 0))[1:]
        if name.startswith("solve"):
            vector = options.pop("vector")
            return _solved(functools.partial(getattr(ops, name), **options), x, vector)
        return getattr(ops, name)(x, *[FILL] * (name == "fill_diagonal"), **options)

    def vjp(self, function, x, cotangents):
        def run(x, given):
            def used_and_all(x):
                outputs = _as_tuple(function(x))
                return [out for out, g in zip(outputs, cotangents, strict=True) if g is not None], outputs

            _, pull_back, outputs = jax.vjp(used_and_all, x, has_aux=True)
            return outputs, jnp.conj(pull_back([jnp.conj(g) for g in given])[0])

        with jax.enable_x64():
            compiled = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
            outputs, dx = compiled(x, [g for g in cotangents if g is not None])
            return [np.asarray(out) for out in outputs], np.asarray(dx)

    def own(self, name, x, **options):
        if name == "lu_unpack":
            k = min(x.shape[-2:])
            return jnp.tril(x, -1)[..., :k] + jnp.eye(x.shape[-2], k, dtype=x.dtype), jnp.triu(x)[..., :k, :]
        if name == "fill_diagonal":
            return jnp.where(_mask(x.shape, **options), FILL, x)
        if name == "lu":
            p, *factors = jnp.vectorize(jax.scipy.linalg.lu, signature="(m,n)->(m,m),(m,k),(k,n)")(x)
            return p.astype(x.dtype), *factors
        if name in LINALG:
            return self.forward(jax.scipy.linalg if name == "solve_triangular" else jnp.linalg, name, x, **options)
        special = {"frobenius_norm": jnp.linalg.vector_norm, "logsumexp": jax.nn.logsumexp}
        return (special.get(name) or getattr(jnp, name))(x, **options)


class Paddle:
    Ops = gradwire.paddle.Ops
    double = "float64"

    def takes(self, name, options, dtype):
        if name in ("solve", "cholesky", "eigh", "svd", "lu"):
            return dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
        return options.get("axis") != () and (dtype in dtypes.COMPUTE or name in ("sum", "fill_diagonal"))

    def forward(self, ops, name, x, keepdims=None, **options):
        if name == "lu_unpack":
            return ops.lu_unpack(x, paddle.to_tensor(_pivots(x.shape, 1)))[1:]
        if name.startswith("solve"):
            upper = {"upper": not options["lower"]} if "lower" in options else {}
            return _solved(functools.partial(getattr(ops, name), **upper), x, options["vector"])
        if name == "slogdet":
            sign, logarithm = ops.slogdet(x)
            return sign, logarithm.real() if x.is_complex() else logarithm
        options |= {} if keepdims is None else {"keepdim": keepdims}
        return getattr(ops, name)(x, *[FILL] * (name == "fill_diagonal"), **options)

    def vjp(self, function, x, cotangents):
        x = self.tensor(x)
        x.stop_gradient = False
        outputs = _as_tuple(function(x))
        used = [(out, self.tensor(g)) for out, g in zip(outputs, cotangents, strict=True) if g is not None]
        (dx,) = paddle.grad([out for out, _ in used], x, [g for _, g in used])
        return [self.array(out) for out in outputs], self.array(dx)

    def tensor(self, array):
        if array.dtype == dtypes.BFLOAT16:
            return paddle.to_tensor(array.astype(np.float32)).astype("bfloat16")
        return paddle.to_tensor(array)

    def array(self, tensor):
        if tensor.dtype == paddle.bfloat16:
            return tensor.astype("float32").numpy().astype(dtypes.BFLOAT16)
        return tensor.numpy()

    class Own:
        inv, qr, lu_unpack = paddle.linalg.inv, paddle.linalg.qr, paddle.linalg.lu_unpack
        solve, solve_triangular = paddle.linalg.solve, paddle.linalg.triangular_solve
        cholesky, det, slogdet = paddle.linalg.cholesky, paddle.linalg.det, paddle.linalg.slogdet
        svd = paddle.linalg.svd
        sum, mean, nansum, nanmean, prod = paddle.sum, paddle.mean, paddle.nansum, paddle.nanmean, paddle.prod
        max, min, amax, amin, logsumexp = paddle.max, paddle.min, paddle.amax, paddle.amin, paddle.logsumexp

        def eigh(x):
            # In a batch, the gradient of Paddle's own eigenvalues is wrong for all but the first matrix.
            if x.ndim == 2 or not x.shape[0]:
                return paddle.linalg.eigh(x)
            return tuple(map(paddle.stack, zip(*map(Paddle.Own.eigh, x), strict=True)))

        def lu(x):
            return paddle.linalg.lu_unpack(*paddle.linalg.lu(x))

        def frobenius_norm(x, **options):
            # The gradient of Paddle's own norm has an epsilon in it, and is wrong for complex numbers.
            return paddle.sum(x.abs() ** 2, **options).sqrt()

        def fill_diagonal(x, value, **options):
            if options["batch_dims"] or x.is_complex():
                return paddle.where(paddle.to_tensor(_mask(x.shape, **options)), paddle.full_like(x, value), x)
            return x.clone().fill_diagonal_(value, options["offset"], options["wrap"])

    def own(self, name, x, **options):
        return self.forward(self.Own, name, x, **options)


FRAMEWORKS = {"torch": Torch(), "jax": Jax(), "paddle": Paddle()}
