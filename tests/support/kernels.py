"""Builds kernels by hand, and runs one on NumPy arrays through the CPU's code generator."""

import ctypes
import functools

import numpy as np

from gradwire_server.backends.cpu.codegen.cache import CodeCache
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.compiler.kernel import Element, Instruction, Kernel, Operand, Output

# On a host that lacks a feature, the names stand for the same processor.
PROCESSORS = {
    "host": host_processor(),
    "no-avx512": host_processor().without("avx512", "avx10", "evex"),
    "no-fma": host_processor().without("avx", "fma", "evex", "f16c", "vaes", "vpclmulqdq"),
}


@functools.cache
def _cache(processor):
    return CodeCache(PROCESSORS[processor], 1 << 26)


class Sketch:
    """A kernel over arrays that broadcast to `shape`, and may have more axes after those, which are unrolled."""

    def __init__(self, *shape, literal=16):
        self.shape, self.literal = shape, literal
        self.arrays, self.operands, self.body, self.outputs, self.integers = [], [], [], [], []

    def op(self, name, *arguments, dtype=None, attribute=None):
        dtype = self.body[arguments[-1]].dtype if dtype is None else np.dtype(dtype)
        self.body.append(Instruction(name, dtype, arguments, attribute))
        return len(self.body) - 1

    def constant(self, value, dtype):
        bits = np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}")
        return self.op("constant", dtype=dtype, attribute=int(bits))

    def integer(self, value):
        self.integers.append(value)
        return self.op("integer", dtype=np.int64, attribute=len(self.integers) - 1)

    def load(self, array, *guard, at=()):
        return self.op("load", *guard, dtype=array.dtype, attribute=self._element(array, at))

    def store(self, array, value, combine=None, accumulate=False, at=()):
        self.outputs.append(Output(self._element(array, at), value, combine, accumulate))

    def kernel(self):
        sizes = tuple(map(self._written, self.shape))
        return Kernel(sizes, tuple(self.operands), len(self.integers), tuple(self.body), tuple(self.outputs))

    def run(self, processor="host"):
        kernel = self.kernel()
        words = [size for size in self.shape if self._written(size) is None]
        for array in self.arrays:
            words += [array.ctypes.data, *[each for each in _strides(array) if self._written(each) is None]]
        arguments = np.array([*words, *self.integers], np.int64)
        compiled = _cache(processor).get([kernel])[kernel]
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)(arguments.ctypes.data)

    def _written(self, number):
        return number if abs(number) <= self.literal else None

    def _element(self, array, at):
        if not any(array is each for each in self.arrays):
            self.arrays.append(array)
            self.operands.append(Operand(array.dtype, tuple(map(self._written, _strides(array)))))
        return Element([array is each for each in self.arrays].index(True), at)


def _strides(array):
    return [0 if size == 1 else step // array.itemsize for size, step in zip(array.shape, array.strides, strict=True)]


def elementwise(name, *arrays, gives=None, processor="host"):
    sketch, out = Sketch(len(arrays[0])), np.empty(len(arrays[0]), gives or arrays[-1].dtype)
    sketch.store(out, sketch.op(name, *map(sketch.load, arrays), dtype=out.dtype))
    sketch.run(processor)
    return out
