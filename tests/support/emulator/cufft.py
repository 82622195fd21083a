"""cuFFT's C functions over SciPy, with the rules that cuFFT's guide gives, and the liberties that it takes."""

import ctypes
import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy.fft

# The dtypes of each type's source and target.
TYPES = {0x29: "FF", 0x2A: "fF", 0x2C: "Ff", 0x69: "DD", 0x6A: "dD", 0x6C: "Dd"}


@dataclass
class Plan:
    allocates: bool = True
    dims: tuple = ()
    types: str = ""
    count: int = 0
    stream: int | None = None
    work: int | None = None

    @property
    def complex_bytes(self):
        return np.dtype(self.types[0].upper()).itemsize

    @property
    def work_bytes(self):
        """Short transforms need none."""
        return self.count * math.prod(self.dims) * self.complex_bytes if max(self.dims) > 16 else 0


class FftBinding:
    def __init__(self, device, stream):
        """`stream` gives a number for the current stream."""
        self.plans = {}
        self._device, self._stream = device, stream
        self._handles = itertools.count(1)

    def cufftCreate(self, handle):
        ctypes.c_int.from_address(handle).value = number = next(self._handles)
        self.plans[number] = Plan()

    def cufftDestroy(self, handle):
        del self.plans[handle]

    def cufftSetAutoAllocation(self, handle, allocates):
        self.plans[handle].allocates = allocates

    def cufftMakePlanMany64(self, handle, rank, dims, in_dims, _a, _b, out_dims, _c, _d, kind, count, work_bytes):
        plan = self.plans[handle]
        assert not plan.allocates, "cuFFT would allocate a work area outside the budget"
        assert 1 <= rank <= 3
        assert in_dims == out_dims == 0
        plan.dims, plan.types, plan.count = tuple((ctypes.c_longlong * rank).from_address(dims)), TYPES[kind], count
        ctypes.c_size_t.from_address(work_bytes).value = plan.work_bytes

    def cufftSetStream(self, handle, stream):
        self.plans[handle].stream = stream

    def cufftSetWorkArea(self, handle, work):
        self.plans[handle].work = work

    def __getattr__(self, name):
        if not name.startswith("cufftExec"):
            raise AttributeError(name)
        return lambda *arguments: self._execute(name, *arguments)

    def _execute(self, name, handle, source, target, direction=None):
        plan = self.plans[handle]
        self._device.log.append(name)
        assert plan.types == name[-3::2].translate(str.maketrans("RCDZ", "fFdD"))
        assert plan.stream == self._stream(), "a plan was used on another stream"
        assert source % plan.complex_bytes == target % plan.complex_bytes == 0, "cuFFT needs both sides aligned"
        if plan.work_bytes:
            self._array(plan.work, (plan.work_bytes,), "B")[:] = 0xFF
        whole, axes = (plan.count, *plan.dims), range(1, 1 + len(plan.dims))
        half, (given, gives) = (*whole[:-1], whole[-1] // 2 + 1), plan.types
        if given == gives:
            transform = {-1: scipy.fft.fftn, 1: lambda x, axes: scipy.fft.ifftn(x, axes=axes, norm="forward")}
            self._array(target, whole, gives)[:] = transform[direction](self._array(source, whole, given), axes=axes)
        elif given.islower():
            self._array(target, half, gives)[:] = scipy.fft.rfftn(self._array(source, whole, given), axes=axes)
        else:
            spectrum, signal = self._array(source, half, given), self._array(target, whole, gives)
            signal[:] = scipy.fft.irfftn(spectrum, plan.dims, axes, norm="forward")
            signal[~_is_hermitian(spectrum, plan.dims[-1])] = np.nan  # the result is undefined
            spectrum[:] = np.nan  # it is used as scratch memory

    def _array(self, address, shape, dtype):
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._device.touch(address, nbytes)
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)


def _is_hermitian(spectra, n):
    """Whether each half spectrum is that of a real signal whose last axis has length n."""
    planes = mirrored = spectra[..., [0] if n % 2 else [0, n // 2]]
    for axis in range(1, spectra.ndim - 1):
        mirrored = np.roll(np.flip(mirrored, axis), 1, axis)
    agree = (planes == mirrored.conj()) | np.isnan(planes)
    return agree.reshape(len(spectra), -1).all(axis=1)
