"""What a sample's gradient should be, by PyTorch and by finite differences, in double precision."""

import zlib

import numpy as np
import torch

from gradwire_proto import dtypes

torch.set_num_threads(1)


def wide(array):
    return array.astype(dtypes.compute_dtype(array.dtype, dtypes.FLOAT64))


class Problem:
    """A sample at one input and one set of cotangents, all rounded to `dtype`."""

    def __init__(self, sample, dtype, seed=0):
        self.sample, self.dtype = sample, dtype
        self.rng = np.random.default_rng([zlib.crc32(sample.name.encode()), seed])
        self.x = sample.make(self.rng, sample.shape, dtype).astype(dtype)
        outputs = self._forward(wide(self.x))
        self.outputs = [output.astype(dtype) for output in outputs]
        cotangents = [None if index in sample.absent else self._random_like(x) for index, x in enumerate(outputs)]
        self.cotangents = [None if g is None else g.astype(dtype) for g in sample.admissible(outputs, cotangents)]

    def arguments(self):
        return self.sample.arguments(self.x, self.outputs, self.cotangents)

    def by_torch(self):
        x = torch.from_numpy(wide(self.x)).requires_grad_()
        loss = self._loss(self.sample.forward(x))
        if not loss.requires_grad:
            return wide(self.x) * 0
        return torch.autograd.grad(loss, x, materialize_grads=True)[0].resolve_conj().numpy()

    def slope(self, direction, step=1e-6):
        """The loss's derivative along `direction`, by central differences."""
        ahead, behind = (
            self.sample.forward(torch.from_numpy(np.asarray(wide(self.x) + sign * step * direction)))
            for sign in (1, -1)
        )
        if self.sample.op[0] in ("eigh", "svd"):
            ahead, behind = (self._with_our_signs(each) for each in (ahead, behind))
        return float(self._loss([a - b for a, b in zip(ahead, behind, strict=True)])) / (2 * step)

    def by_differences(self):
        gradient = np.zeros_like(wide(self.x))
        for index in np.ndindex(gradient.shape):
            for unit in (1, 1j) if self.dtype in dtypes.COMPLEX else (1,):
                direction = np.zeros_like(gradient)
                direction[index] = unit
                gradient[index] += unit * self.slope(direction)
        return gradient

    def random_direction(self):
        return self._random_like(wide(self.x))

    def _with_our_signs(self, outputs):
        """LAPACK may flip a vector's sign at the least change."""
        at = 1 if self.sample.op[0] == "eigh" else 0
        signs = (outputs[at].conj() * torch.from_numpy(wide(self.outputs[at]))).sum(-2, keepdim=True).sgn()
        return (outputs[0], outputs[1] * signs) if at else (outputs[0] * signs, outputs[1], outputs[2] * signs.mH)

    def _forward(self, x):
        return [output.resolve_conj().numpy() for output in self.sample.forward(torch.from_numpy(x))]

    def _loss(self, outputs):
        pairs = zip(outputs, self.cotangents, strict=True)
        terms = [(torch.from_numpy(wide(g)).conj() * out).real.sum() for out, g in pairs if g is not None]
        return sum(terms, torch.zeros((), dtype=torch.float64))

    def _random_like(self, array):
        real, imag = self.rng.standard_normal((2, *array.shape))
        return np.asarray(real + 1j * imag if np.iscomplexobj(array) else real)


def tolerance(dtype):
    """Relative to the largest value: the rounding of 16-bit arguments, or that of the arithmetic."""
    return max(4 * dtypes.epsilon(dtype), 100 * dtypes.epsilon(dtypes.compute_dtype(dtype)))


def joined(result):
    """The two gradients of a solve side by side, as its sample's input has them."""
    if not isinstance(result, tuple):
        return result
    da, db = result
    return np.concatenate([da, db if db.ndim == da.ndim else db[..., None]], axis=-1)


def assert_close(got, right, dtype, relative=None):
    got = joined(got)
    assert isinstance(got, np.ndarray)
    assert (got.shape, got.dtype) == (right.shape, dtype)
    scale = np.abs(right).max(initial=0)
    np.testing.assert_allclose(wide(got), right, rtol=0, atol=(relative or tolerance(dtype)) * scale, equal_nan=False)
