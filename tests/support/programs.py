"""The table of functions that a loss may use, each beside PyTorch's, and random programs made of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from gradwire import functions
from tests.support.samples import filled_cells


class Function(NamedTuple):
    """Both take two arrays of shape (2, 3, 3), whose cells are of order 1."""

    numpy: Callable
    torch: Callable
    real_only: bool = False


def both(function, real_only=False):
    """For code that reads the same in both, given the library as `m`."""
    return Function(lambda a, b: function(np, a, b), lambda a, b: function(torch, a, b), real_only)


def eye(m, a):
    return np.eye(3, dtype=a.dtype, like=a) if m is np else torch.eye(3, dtype=a.dtype)


def regular(m, a):
    return a / (1 + abs(a)) + 4 * eye(m, a)


def positive(m, a):
    return a @ a.conj().swapaxes(-1, -2) + eye(m, a)


def away(a):
    """From zero and the cut of the logarithm."""
    return 2 + a / (1 + abs(a))


def concatenated(m, parts):
    return m.concatenate([part.reshape(-1) + 0 * parts[0].sum() for part in parts])


def _norm(*arguments):
    return both(lambda m, a, b: m.linalg.norm(a, *arguments))


def _reduction(name, torch_name=None, real_only=False):
    def by_torch(a, b):
        return getattr(torch, torch_name or name)(a, dim=(0, 2), keepdim=True) + getattr(torch, torch_name or name)(b)

    return Function(
        lambda a, b: getattr(np, name)(a, (0, 2), keepdims=True) + getattr(np, name)(b), by_torch, real_only
    )


MASK = torch.from_numpy(filled_cells((3, 3), 1, False))
PIVOTS = np.array([[2, 1, 2], [1, 2, 2]], np.int32)

FUNCTIONS = {
    "add": both(lambda m, a, b: a + b[0] + 1),
    "subtract": both(lambda m, a, b: 2 - a - b[:, :1]),
    "multiply": both(lambda m, a, b: 0.5 * a * b[0, 0]),
    "divide": both(lambda m, a, b: a / away(b) + 1 / away(a)),
    "power": both(lambda m, a, b: away(a) ** (b / (1 + abs(b))) + a**2 + a**3 + 2.0**b + a**0),
    "negative": both(lambda m, a, b: -a + (+b)),
    **{
        name: both(lambda m, a, b, name=name: getattr(m, name)(a / 4))
        for name in ("exp", "expm1", "tanh", "sin", "cos", "square")
    },
    **{
        name: both(lambda m, a, b, name=name: getattr(m, name)(away(a)))
        for name in ("log", "log1p", "log2", "log10", "sqrt")
    },
    "abs": both(lambda m, a, b: abs(a)),
    "sign": both(lambda m, a, b: m.sign(a) * b, True),
    "maximum": both(lambda m, a, b: m.maximum(a, b[0]) + 2 * m.minimum(a, b[:, :, :1]), True),
    "clip": both(lambda m, a, b: a.clip(-0.51, 0.73) + m.clip(b, None, 0.11), True),
    "logaddexp": both(lambda m, a, b: m.logaddexp(a, b[0]), True),
    "where": both(lambda m, a, b: m.where((a.real > 0.123) & ~(b.real >= 0.321) | (b[0].real < -1.234), a, b[0] * 2)),
    "tests": both(lambda m, a, b: a * (m.isfinite(a) & ~m.isnan(b) & (a != 9) & ~(b == 9) & (a.real <= 0.567))),
    "complex": both(lambda m, a, b: (a * (1 + 2j)).conj().imag + (b + 1j * a).real),
    "astype": Function(lambda a, b: a.astype(complex) * 1j, lambda a, b: a.to(torch.complex128) * 1j),
    "matmul": both(
        lambda m, a, b: concatenated(m, [a @ b, a @ b[0], a[0] @ b, a[0, 0] @ b, a @ b[0, 0], a[0, 0] @ b[0, 1]])
    ),
    "transposed matmul": both(lambda m, a, b: a[0].T @ b[1].T + a[1, :, :2] @ b[0, :, 1:].T + a[0, :, :0] @ b[0, :0]),
    "dot": Function(
        lambda a, b: np.dot(a, b) + a[0, 0].dot(b[0]), lambda a, b: torch.tensordot(a, b, ([2], [1])) + a[0, 0] @ b[0]
    ),
    "outer": both(lambda m, a, b: m.outer(a[0, 0], b[1, 1]) + m.vdot(a[0, 1], b[0, 1])),
    **{f"norm {order}": _norm(order, -1) for order in (None, 1, 3, np.inf)},
    **{f"matrix norm {order}": _norm(order, (0, 2), True) for order in ("fro", -1, np.inf)},
    "norms": both(lambda m, a, b: m.linalg.norm(a) + m.linalg.vector_norm(b) + m.linalg.matrix_norm(a)),
    "transposes": both(lambda m, a, b: m.moveaxis(a, 0, 2).swapaxes(0, 1).reshape(2, 9) + b.mT.reshape(2, -1)),
    "shapes": both(lambda m, a, b: m.broadcast_to(a[:, :1].squeeze(), (4, 2, 3)).ravel()[:18] + b.flatten()),
    "indexing": both(lambda m, a, b: a[-1, None, ..., ::2] + b[:, 1:2, 1:][0] + a[..., 5:].sum() + sum(b[0, 0])),
    "reversal": Function(lambda a, b: a[::-1, 2:0:-1, ::-2], lambda a, b: a.flip(0, 1, 2)[:, :2, ::2]),
    "joins": both(lambda m, a, b: m.concatenate([m.stack([a[0], b[1]], 1), a.swapaxes(0, 1)[..., :1]], -1)),
    "stacks": both(lambda m, a, b: m.vstack([m.hstack([a[0], b[0]]), m.hstack([a[1, 0], b[1, 0]])])),
    "diag": both(
        lambda m, a, b: m.diag(a[0, 0], 1) + m.diag(b[0, 0], -1) + m.diag(a[1], -1).sum() + m.diag(b[1]).prod()
    ),
    "diagonal": both(lambda m, a, b: a.diagonal(1, 2, 0).sum(-1) + m.trace(b[0]) + b.diagonal(-4, 1, 2).sum()),
    "triangles": both(lambda m, a, b: m.tril(a, -1) + m.triu(b[0], 1) + m.tril(b[:, :, :1], 7)),
    "like": both(lambda m, a, b: a * m.ones_like(b) + m.zeros_like(a) + m.full_like(a, 2) * eye(m, a) * b),
    **{name: _reduction(name) for name in ("sum", "mean")},
    **{name: _reduction(name, real_only=True) for name in ("nansum", "nanmean", "amax", "amin")},
    **{name: _reduction(name, f"a{name}", True) for name in ("max", "min")},
    "prod": both(lambda m, a, b: m.prod(away(a), 1) + away(b[0]).prod() / 100),
    "var": Function(lambda a, b: a.var(1, ddof=1) + np.std(b), lambda a, b: a.var(1) + b.std(correction=0)),
    "logsumexp": Function(lambda a, b: functions.logsumexp(a, (0, 2)), lambda a, b: a.logsumexp((0, 2)), True),
    "inv": both(lambda m, a, b: m.linalg.inv(regular(m, a))),
    "qr": both(lambda m, a, b: m.linalg.qr(regular(m, a)[..., :2]).Q @ m.linalg.qr(regular(m, b)[:, :2]).R),
    "qr r": Function(
        lambda a, b: np.linalg.qr(regular(np, a)[..., :2], "r"),
        lambda a, b: torch.linalg.qr(regular(torch, a)[..., :2]).R,
    ),
    "qr complete": Function(
        lambda a, b: (lambda q: q @ q.conj().mT)(np.linalg.qr(regular(np, a)[..., :1], "complete").Q[..., 1:]),
        lambda a, b: (lambda q: eye(torch, a) - q @ q.mH)(torch.linalg.qr(regular(torch, a)[..., :1]).Q),
    ),
    "lu_unpack": Function(
        lambda a, b: np.matmul(*functions.lu_unpack(a[..., :2])) @ b[:, :2] + sum(functions.lu_unpack(b, PIVOTS)[:2]),
        lambda a, b: (
            torch.matmul(*torch.lu_unpack(a[..., :2], torch.ones(2, 2).int())[1:]) @ b[:, :2]
            + sum(torch.lu_unpack(b, torch.tensor(PIVOTS + 1))[:2])
        ),
    ),
    "fill_diagonal": Function(
        lambda a, b: functions.fill_diagonal(a, (b + 0 * a).sum().real, offset=1, batch_dims=1),
        lambda a, b: torch.where(MASK, b.sum().real.to(a.dtype), a),
    ),
    "solve": both(
        lambda m, a, b: (
            m.linalg.solve(regular(m, a), b[:1] + 0 * a) + m.linalg.solve(regular(m, b[0]), a[0, 0] + 0 * b[0, 0])
        )
    ),
    "solve_triangular": Function(
        lambda a, b: (
            functions.solve_triangular(regular(np, a), b[0], lower=True)
            + functions.solve_triangular(b, a, "C", unit_diagonal=True)
        ),
        lambda a, b: (
            torch.linalg.solve_triangular(regular(torch, a) + 0 * b, b[0] + 0 * a, upper=False)
            + torch.linalg.solve_triangular(b.mH + 0 * a, a + 0 * b, upper=False, unitriangular=True)
        ),
    ),
    "cholesky": both(lambda m, a, b: m.linalg.cholesky(positive(m, a)) + m.linalg.cholesky(positive(m, b), upper=True)),
    "det": both(lambda m, a, b: m.linalg.det(a) + m.linalg.det(b[:, :0, :0])),
    "slogdet": both(lambda m, a, b: m.linalg.slogdet(regular(m, a))[0] * m.linalg.slogdet(-regular(m, b)).logabsdet),
}


class RandomProgram:
    """A loss of a few functions, each of earlier values. Some of its arguments may be complex."""

    def __init__(self, seed, names=None, dtype=None):
        rng = np.random.default_rng(seed)
        self.names = names or rng.choice(list(FUNCTIONS), rng.integers(2, 8)).tolist()
        kinds = [dtype] * 2 if dtype else rng.choice(["d", "d", "D"], 2)
        self.arguments = [
            (rng.standard_normal((2, 3, 3)) + (1j * rng.standard_normal((2, 3, 3)) if kind.isupper() else 0)).astype(
                kind
            )
            for kind in kinds
        ]
        # The first operand is the latest value, so that every function counts.
        self._others = [rng.integers(0, 1 + index) for index in range(len(self.names))]
        self._weights = rng.standard_normal((2, len(self.names), 18, 200))
        self._real = self.arguments[0].real.dtype

    def by_numpy(self, *arguments):
        return self._run(np, "numpy", lambda a: a.astype(self._real), *arguments)

    def by_torch(self):
        """The gradients, in double precision."""
        tensors = [torch.tensor(a.astype(np.result_type(a, float)), requires_grad=True) for a in self.arguments]
        loss = self._run(torch, "torch", torch.from_numpy, *tensors) + 0 * sum(each.sum().real for each in tensors)
        return [gradient.resolve_conj().numpy() for gradient in torch.autograd.grad(loss, tensors)]

    def _run(self, m, side, constant, *arguments):
        values = list(arguments[::-1])
        for name, other, weights, offsets in zip(self.names, self._others, *self._weights, strict=True):
            function, pair = FUNCTIONS[name], [values[-1], values[other]]
            pair = [each.real if function.real_only else each + 0 * sum(pair) for each in pair]
            out = getattr(function, side)(*pair).reshape(-1)
            # Back to the common shape, with a weight for each cell, and into a range where all is smooth.
            mixed = (constant(weights[:, : len(out)]) * out).sum(-1) / len(out) ** 0.5 + constant(offsets[:, 0])
            values.append((2 * mixed / (1 + abs(mixed))).reshape(2, 3, 3))
        return (abs(values[-1] + 1) ** 2).sum()
