"""Builds kernels by hand, and runs them on NumPy arrays through either back end's code generator."""

import ctypes
import functools

import numpy as np

from gradwire_proto.dtypes import EXACT, FLOAT32, FLOAT64
from gradwire_proto.spec import Spec
from gradwire_server.backends.cpu.codegen.cache import CodeCache
from gradwire_server.backends.cpu.codegen.processor import host_processor
from gradwire_server.backends.cuda.pointer import NULL, room_for
from gradwire_server.backends.cuda.program import RunMemory
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.compiler.executable import Address, Buffer, Executable, KernelLaunch, Memory, Stage
from gradwire_server.compiler.kernel import Element, Instruction, Kernel, Operand, Output

DTYPES = (FLOAT32, FLOAT64, *EXACT)
COMPARISONS = ["equal", "not_equal", "less", "less_equal"]
# The instructions that must give NumPy's very result, and the kinds of dtype that they take.
EXACT_INSTRUCTIONS = {
    **dict.fromkeys(["add", "subtract", "multiply", "negative"], "fiu"),
    **dict.fromkeys(["maximum", "minimum", *COMPARISONS], "fiub"),
    **dict.fromkeys(["and", "or", "xor"], "iub"),
    **dict.fromkeys(["left_shift", "right_shift"], "iu"),
    **dict.fromkeys(["divide", "absolute", "sqrt"], "f"),
}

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
        sizes = tuple(map(self.written, self.shape))
        return Kernel(sizes, tuple(self.operands), len(self.integers), tuple(self.body), tuple(self.outputs))

    def run(self, processor="host"):
        kernel = self.kernel()
        words = [size for size in self.shape if self.written(size) is None]
        for array in self.arrays:
            words += [array.ctypes.data, *[each for each in _strides(array) if self.written(each) is None]]
        arguments = np.array([*words, *self.integers], np.int64)
        compiled = _cache(processor).get([kernel])[kernel]
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)(arguments.ctypes.data)

    def written(self, number):
        return number if abs(number) <= self.literal else None

    def _element(self, array, at):
        if not any(array is each for each in self.arrays):
            self.arrays.append(array)
            self.operands.append(Operand(array.dtype, tuple(map(self.written, _strides(array)))))
        return Element([array is each for each in self.arrays].index(True), at)


def run_on_cuda(backend, *sketches):
    """In one build. The memory that each array spans goes to the device as it lies, and comes back."""
    spans, launches = [], []
    for sketch in sketches:
        arguments = [size for size in sketch.shape if sketch.written(size) is None]
        for array in sketch.arrays:
            low, high = np.lib.array_utils.byte_bounds(array)
            low -= low % 16  # so that a misaligned array is one on the device too
            arguments.append(Address(Buffer(len(Memory) + len(spans), high - low), array.ctypes.data - low))
            arguments += [each for each in _strides(array) if sketch.written(each) is None]
            spans.append([memoryview((ctypes.c_char * (high - low)).from_address(low)).cast("B")])
        launches.append(KernelLaunch(sketch.kernel(), (*arguments, *sketch.integers)))
    inputs = [Spec((len(span),), np.dtype(np.uint8)) for (span,) in spans]
    program = backend.load(Executable(inputs, [], [Stage(launches)], b"", (), 0, 0, 0, 0))

    slot, packing = Slot(backend.gpu, 1 << 20, urgent=False), Packing([*spans, [bytearray(program.constants)]])
    sizes = packing.nbytes, program.schedule().temporary_bytes
    lease = backend.budget.lease(room_for(sizes), (), lambda: None)
    memory, temporaries = lease.memory.split(sizes)
    *blocks, constants = packing.views(memory)
    with slot.current():
        slot.upload(packing, memory)
        program.schedule().queue(RunMemory(blocks, (), constants, NULL, temporaries))
        slot.download(packing, memory)()
    backend.budget.release(lease)


def awkward(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 1, 0.1, 2.5, 100, np.inf, np.nan, info.max, info.tiny, 3 * info.smallest_subnormal]
        return np.array([*sizes, *np.negative(sizes)], dtype)
    if dtype.kind == "b":
        return np.array([False, True, True, False, True])
    return np.array([0, 1, 2, 7, 100, np.iinfo(dtype).max, np.iinfo(dtype).max - 5, np.iinfo(dtype).min], dtype)


def pairs(dtype):
    return [each.ravel()[1:] for each in np.meshgrid(awkward(dtype), awkward(dtype))]


def _strides(array):
    return [0 if size == 1 else step // array.itemsize for size, step in zip(array.shape, array.strides, strict=True)]


def elementwise(name, *arrays, gives=None, processor="host"):
    sketch, out = Sketch(len(arrays[0])), np.empty(len(arrays[0]), gives or arrays[-1].dtype)
    sketch.store(out, sketch.op(name, *map(sketch.load, arrays), dtype=out.dtype))
    sketch.run(processor)
    return out
