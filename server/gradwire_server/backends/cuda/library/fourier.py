"""Fourier transforms, over cuFFT and the kernels of fourier.cu.

One plan takes the last three axes. Any axis before those is moved to the end, transformed alone, and moved back.
"""

import math

from gradwire_graph.ops.sequences import Fft, Irfft, Rfft
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import HandWritten
from gradwire_server.backends.cuda.cufft import MAX_RANK, Transform
from gradwire_server.backends.cuda.library.routine import Routine, tiled
from gradwire_server.backends.cuda.pointer import Pointer


class _Steps:
    """The parts of one transform. `spectrum` is the spec of its complex side, and has one batch axis."""

    def __init__(self, kernels: HandWritten, kind: str, dims: tuple[int, ...], spectrum: Spec) -> None:
        self.launch = tiled(kernels, "fourier.cu", spectrum.dtype)
        self._fft, self._spectrum = kernels.device.fft, spectrum
        outer = spectrum.shape[: 1 + len(dims[:-MAX_RANK])]
        self.last = Transform(kind, spectrum.dtype, math.prod(outer), dims[-MAX_RANK:])
        self._leading = [Transform("C2C", spectrum.dtype, spectrum.size // length, (length,)) for length in outer[1:]]
        self.moved_bytes = spectrum.nbytes if self._leading else 0
        self.work_bytes = max(map(self._fft.work_bytes, [self.last, *self._leading]))
        self.plan_bytes = sum(each.plan_bytes for each in {self.last, *self._leading})

    def last_axes(self, x: Pointer, y: Pointer, work: Pointer, *, inverse: bool = False) -> None:
        self._fft.execute(self.last, x.address, y.address, work.address, inverse=inverse)

    def leading_axes(self, x: Pointer, y: Pointer, moved: Pointer, work: Pointer, *, inverse: bool) -> Pointer:
        """Gives where the result is: in y, which may be x, unless there are no such axes."""
        shape, size = self._spectrum.shape, self._spectrum.size
        for axis, transform in enumerate(self._leading, 1):
            before, length, after = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            self.launch("swap_axes", size, x, moved, before, length, after)
            self._fft.execute(transform, moved.address, moved.address, work.address, inverse=inverse)
            self.launch("swap_axes", size, moved, y, before, after, length)
            x = y
        return x


def fft(kernels: HandWritten, op: Fft, spec: Spec, _: Spec) -> Routine:
    steps = _Steps(kernels, "C2C", op.dims, spec)

    def queue(x: Pointer, y: Pointer, moved: Pointer, work: Pointer) -> None:
        steps.last_axes(x, y, work, inverse=op.inverse)
        steps.leading_axes(y, y, moved, work, inverse=op.inverse)

    return Routine([steps.moved_bytes, steps.work_bytes], queue, plan_bytes=steps.plan_bytes)


def rfft(kernels: HandWritten, op: Rfft, signal: Spec, spectrum: Spec) -> Routine:
    steps = _Steps(kernels, "R2C", op.dims, spectrum)

    def queue(x: Pointer, y: Pointer, aligned: Pointer, moved: Pointer, work: Pointer) -> None:
        if aligned.nbytes:
            steps.launch("copy_reals", signal.size, x, aligned, signal.size)
        steps.last_axes(aligned if aligned.nbytes else x, y, work)
        steps.leading_axes(y, y, moved, work, inverse=False)

    temporaries = _aligned_copy_bytes(signal), steps.moved_bytes, steps.work_bytes
    return Routine(temporaries, queue, plan_bytes=steps.plan_bytes)


def irfft(kernels: HandWritten, op: Irfft, spectrum: Spec, signal: Spec) -> Routine:
    """cuFFT overwrites the spectrum, so it is given a copy."""
    steps = _Steps(kernels, "C2R", op.dims, spectrum)
    three_dims = (1, 1, *op.dims)[-MAX_RANK:]

    def queue(x: Pointer, y: Pointer, aligned: Pointer, copy: Pointer, partly: Pointer, work: Pointer) -> None:
        x = steps.leading_axes(x, partly, copy, work, inverse=True)
        steps.launch("copy_spectra", spectrum.size, x, copy, steps.last.batch, *three_dims)
        steps.last_axes(copy, aligned if aligned.nbytes else y, work)
        if aligned.nbytes:
            steps.launch("copy_reals", signal.size, aligned, y, signal.size)

    temporaries = _aligned_copy_bytes(signal), spectrum.nbytes, steps.moved_bytes, steps.work_bytes
    return Routine(temporaries, queue, plan_bytes=steps.plan_bytes)


def _aligned_copy_bytes(signal: Spec) -> int:
    """cuFFT needs a real array aligned like complex numbers.

    An array starts on an aligned address, or in a loop at a multiple of its own size from one. So only one of an odd
    size may be out of line, and that goes through a copy.
    """
    return signal.nbytes if signal.size % 2 else 0
