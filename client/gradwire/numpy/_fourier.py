"""The functions of `np.fft`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire._trace.arrays.tracer import lift, step
from gradwire._trace.dispatch.table import supports
from gradwire._trace.recorder.sizes import check_fits
from gradwire.numpy._arithmetic import inexact
from gradwire.numpy._shapes import along, axis_of
from gradwire_graph.ops.sequences import Fft, Irfft, Rfft
from gradwire_proto.dtypes import COMPLEX64, compute_dtype


def _transform(kind: str, a: Any, s: Sequence[Any] | None = None, axes: Any = None, norm: str | None = None) -> Any:
    """`kind` is fft, ifft, rfft or irfft."""
    x, inverse = inexact(a), kind.startswith("i")
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if kind == "rfft" and x.dtype.kind == "c":
        raise TypeError("rfft takes real numbers")
    x = lift(x, compute_dtype(x.dtype) if kind == "rfft" else compute_dtype(x.dtype, COMPLEX64))
    axes = [axis_of(x, each) for each in (range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)]
    usual = [x.shape[axis] for axis in axes]
    if not axes:
        return x
    if kind == "irfft":
        usual[-1] = 2 * (usual[-1] - 1)
    dims = tuple([own if n in (None, -1) else int(n) for n, own in zip(s or usual, usual, strict=True)])
    if min(dims) < 1:
        raise ValueError(f"Invalid number of FFT data points ({min(dims)}) specified.")
    for axis, length in zip(axes, (*dims[:-1], dims[-1] // 2 + 1) if kind == "irfft" else dims, strict=True):
        x = x[along(axis, slice(length))]
        x = np.pad(x, [(0, length - dim if each == axis else 0) for each, dim in enumerate(x.shape)])
    op, ends = (
        Rfft(dims) if kind == "rfft" else Irfft(dims) if kind == "irfft" else Fft(dims, inverse),
        range(-len(axes), 0),
    )
    out = np.moveaxis(step(op, np.moveaxis(x, axes, ends)), ends, axes)
    if norm == "ortho":
        return out * math.prod(dims) ** -0.5
    return out * (1 / math.prod(dims)) if inverse != (norm == "forward") else out


def _of_one_axis(kind: str, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    return _transform(kind, a, [n], [axis], norm)


def _of_two_axes(kind: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Any:
    return _transform(kind, a, s, axes, norm)


for _kind in "fft", "ifft", "rfft", "irfft":
    for _suffix, _handler in ("", _of_one_axis), ("2", _of_two_axes), ("n", _transform):
        supports(f"fft.{_kind}{_suffix}")(functools.partial(_handler, _kind))


def _other_way(norm: str | None) -> str | None:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


@supports("fft.hfft")
def _hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    return _of_one_axis("irfft", np.conjugate(lift(a)), n, axis, _other_way(norm))


@supports("fft.ihfft")
def _ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    return np.conjugate(_of_one_axis("rfft", a, n, axis, _other_way(norm)))


def _shifted(sign: int, x: Any, axes: Any = None) -> Any:
    x = lift(x)
    axes = np.atleast_1d(range(x.ndim) if axes is None else axes).astype(int)
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


supports("fft.fftshift")(functools.partial(_shifted, 1))
supports("fft.ifftshift")(functools.partial(_shifted, -1))


def _frequencies(name: str, n: Any, d: Any = 1.0) -> Any:
    check_fits(f"np.fft.{name}", int(n))
    return lift(getattr(np.fft, name)(int(n))) / d


for _name in "fftfreq", "rfftfreq":
    supports(f"fft.{_name}")(functools.partial(_frequencies, _name))
