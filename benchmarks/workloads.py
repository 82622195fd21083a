"""The kernel benchmark's workloads, each with its forward op in PyTorch and in JAX."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

# On a GPU every workload is this many times larger, to fill the card.
GPU_SCALE = 16


class Workload(NamedTuple):
    op: str
    shape: tuple[int, ...]
    axis: int | None = None

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))}" + ("" if self.axis is None else f" axis {self.axis}")

    def for_gpu(self) -> "Workload":
        if self.op in ("inverse", "qr", "lu_unpack"):
            # The peers factorise a batch one matrix at a time, so QR's untimed forward would take minutes.
            scale = GPU_SCALE // 4 if self.op == "qr" and len(self.shape) > 2 else GPU_SCALE
            return self._replace(shape=(scale * math.prod(self.shape[:-2]), *self.shape[-2:]))
        return self._replace(shape=tuple(math.isqrt(GPU_SCALE) * dim for dim in self.shape))

    def takes(self, dtype: np.dtype) -> bool:
        return dtype.kind != "c" or self.op not in ("amax", "logsumexp")

    def input(self, rng: np.random.Generator, dtype: np.dtype) -> np.ndarray:
        x = random(rng, self.shape, dtype)
        if self.op in ("inverse", "qr"):  # well conditioned, so that the three results can be compared
            m, n = self.shape[-2:]
            return (x / math.sqrt(m) + 4 * np.eye(m, n)).astype(dtype)
        return (1 + x / 100).astype(dtype) if self.op == "prod" else x

    def in_torch(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.op == "lu_unpack":
            pivots = torch.ones(x.shape[:-1], dtype=torch.int32, device=x.device)
            return torch.lu_unpack(x, pivots, unpack_pivots=False)[1:]
        return _outputs(_TORCH[self.op], x, self.axis, "dim")

    def in_jax(self, x: jax.Array) -> tuple[jax.Array, ...]:
        return _outputs(_JAX[self.op], x, self.axis, "axis")

    def call(self, x: np.ndarray, outputs: list[np.ndarray], grads: list[np.ndarray]) -> tuple[str, dict, dict]:
        """gradwire's op, with its tensors and parameters."""
        match self.op:
            case "inverse":
                return "inverse_grad", {"out": outputs[0], "out_grad": grads[0]}, {}
            case "qr":
                return "qr_grad", {"q": outputs[0], "r": outputs[1], "q_grad": grads[0], "r_grad": grads[1]}, {}
            case "lu_unpack":
                return "lu_unpack_grad", {"l_grad": grads[0], "u_grad": grads[1]}, {}
            case "fill_diagonal":
                return "fill_diagonal_grad", {"out_grad": grads[0]}, {"offset": 0, "wrap": False, "batch_dims": 0}
        return "reduce_grad", {"x": x, "out_grad": grads[0]}, {"kind": self.op, "axes": (self.axis,)}


def random(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    real = np.finfo(dtype).dtype
    return rng.standard_normal(math.prod(shape) * dtype.itemsize // real.itemsize, real).view(dtype).reshape(shape)


def _outputs(function: Callable, x: Any, axis: int | None, keyword: str) -> tuple:
    result = function(x) if axis is None else function(x, **{keyword: axis})
    return tuple(result) if isinstance(result, tuple) else (result,)


_TORCH = {
    "inverse": torch.linalg.inv,
    "qr": torch.linalg.qr,
    "sum": torch.sum,
    "amax": torch.amax,
    "prod": torch.prod,
    "frobenius_norm": torch.linalg.vector_norm,
    "logsumexp": torch.logsumexp,
    "fill_diagonal": lambda x: x.clone().fill_diagonal_(0),
}
_JAX = {
    "inverse": jnp.linalg.inv,
    "qr": jnp.linalg.qr,
    "lu_unpack": lambda x: (jnp.tril(x, -1) + jnp.eye(x.shape[-1], dtype=x.dtype), jnp.triu(x)),
    "sum": jnp.sum,
    "amax": jnp.amax,
    "prod": jnp.prod,
    "frobenius_norm": jnp.linalg.norm,
    "logsumexp": jax.nn.logsumexp,
    "fill_diagonal": lambda x: jnp.fill_diagonal(x, 0, inplace=False),
}

_STACKS = [(65536, 4, 4), (16384, 8, 8), (1024, 32, 32)]
_SQUARE = (2048, 2048)
WORKLOADS = [
    *(Workload("inverse", shape) for shape in [*_STACKS, (1024, 1024)]),
    *(Workload("qr", shape) for shape in [*_STACKS, (4096, 128), (1024, 1024)]),
    Workload("lu_unpack", (64, 256, 256)),
    *(Workload(kind, _SQUARE, 1) for kind in ("sum", "amax", "prod", "frobenius_norm", "logsumexp")),
    Workload("amax", _SQUARE, 0),
    Workload("fill_diagonal", _SQUARE),
]
