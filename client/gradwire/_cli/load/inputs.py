"""Random inputs for the calls on matrices. They are well conditioned, so rounding cannot pass for a wrong result."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire._calls.request import Request, build_request
from gradwire_graph.checks import Shape
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType


class Random(NamedTuple):
    generator: np.random.Generator
    dtype: DType

    def __call__(self, shape: tuple[int, ...], adjust: Callable[[Array], Array] = lambda a: a) -> Array:
        if self.dtype in dtypes.EXACT:
            return self.generator.integers(0, 2 if self.dtype.kind == "b" else 100, shape, self.dtype)
        values: Array = self.generator.standard_normal(shape, np.float32)
        if self.dtype in dtypes.COMPLEX:
            values = values + 1j * self.generator.standard_normal(shape, np.float32)
        return np.asarray(adjust(values), self.dtype)

    def matrices(self, shape: Shape) -> Array:
        """In a dtype that NumPy can factorise."""
        m, n = shape[-2:]
        x = self(shape, lambda a: a / math.sqrt(max(m, n)) + 4 * np.eye(m, n, dtype=np.float32))
        return x.astype(dtypes.compute_dtype(self.dtype))

    def spectrum(self, shape: Shape) -> Array:
        """Positive, ascending and well apart."""
        values = np.arange(1, shape[-1] + 1) + self.generator.random(shape) / 4
        return values.astype(dtypes.real_dtype(self.dtype))

    def request(self, op: str, tensors: dict[str, Any], **params: Any) -> Request:
        """In place of a tensor, a shape gives random values. Only a spectrum keeps its real dtype."""
        for name, x in tensors.items():
            if isinstance(x, tuple):
                tensors[name] = self(x)
            elif name not in ("w", "s", "w_grad", "s_grad", "logabsdet_grad"):
                tensors[name] = np.array(x, self.dtype, order="C")
        return build_request(f"{op}_grad", tensors, **params)


def _inverse(shape: Shape, random: Random) -> Request:
    return random.request("inverse", {"out": random.matrices(shape), "out_grad": shape})


def _qr(shape: Shape, random: Random, mode: Any = "reduced") -> Request:
    q, r = np.linalg.qr(random.matrices(shape), mode)
    return random.request("qr", {"q": q, "r": r, "q_grad": q.shape, "r_grad": r.shape})


def _qr_r(shape: Shape, random: Random) -> Request:
    r = np.linalg.qr(x := random.matrices(shape))[1]
    return random.request("qr", {"r": r, "r_grad": r.shape, "x": x})


def _solve(shape: Shape, random: Random, op: str = "solve", **params: bool) -> Request:
    return random.request(op, {"a": random.matrices(shape), "out": shape, "out_grad": shape}, **params)


def _cholesky(shape: Shape, random: Random) -> Request:
    factor = np.tril(random.matrices(shape), -1) + 4 * np.eye(shape[-1])
    return random.request("cholesky", {"out": factor, "out_grad": shape})


def _det(shape: Shape, random: Random) -> Request:
    """Of unitary matrices, whose determinants stay in range at any size."""
    return random.request("det", {"x": np.linalg.qr(random.matrices(shape))[0], "out_grad": shape[:-2]})


def _slogdet(shape: Shape, random: Random) -> Request:
    return random.request("slogdet", {"x": random.matrices(shape), "logabsdet_grad": random(shape[:-2]).real})


def _eigh(shape: Shape, random: Random) -> Request:
    w, v = random.spectrum(shape[:-1]), np.linalg.qr(random.matrices(shape))[0]
    return random.request("eigh", {"w": w, "v": v, "w_grad": random(w.shape).real, "v_grad": _along(v, random)})


def _svd(shape: Shape, random: Random) -> Request:
    u, s, vh = np.linalg.svd(random.matrices(shape), full_matrices=False)
    factors = {"u": u, "s": random.spectrum(s.shape)[..., ::-1], "vh": vh}
    return random.request("svd", factors | {"u_grad": _along(u, random), "s_grad": random(s.shape).real})


def _lu(shape: Shape, random: Random) -> Request:
    (*batch, m, n), k, x = shape, min(shape[-2:]), random.matrices(shape)
    lower, upper = np.tril(x[..., :k] / 4, -1) + np.eye(m, k), np.triu(x[..., :k, :])
    factors = {"p": np.broadcast_to(np.eye(m)[::-1], (*batch, m, m)), "l": lower, "u": upper}
    return random.request("lu", factors | {"l_grad": lower.shape, "u_grad": (*batch, k, n)})


def _along(vectors: Array, random: Random) -> Array:
    """The cotangent of a loss that does not depend on their phases, as no other has a gradient."""
    return np.asarray(vectors * random(vectors.shape).real.astype(vectors.real.dtype))


MATRIX_CALLS: dict[str, Callable[[Shape, Random], Request]] = {
    "inverse": _inverse,
    "qr": _qr,
    "qr_complete": functools.partial(_qr, mode="complete"),
    "qr_r": _qr_r,
    "solve": _solve,
    "solve_triangular": functools.partial(_solve, op="solve_triangular", lower=False),
    "cholesky": _cholesky,
    "det": _det,
    "slogdet": _slogdet,
    "eigh": _eigh,
    "svd": _svd,
    "lu": _lu,
}
SQUARE_ONLY = "inverse", "solve", "solve_triangular", "cholesky", "det", "slogdet", "eigh"
