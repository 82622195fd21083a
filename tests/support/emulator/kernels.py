"""Builds each kernel module as a host program, and sends it launches."""

import ctypes
import fcntl
import functools
import hashlib
import os
import struct
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

from numpy.lib.array_utils import byte_bounds

from gradwire_proto.codec import DTYPE_CODES
from gradwire_server.backends.cuda.device import Tensor
from gradwire_server.backends.cuda.sources import SHARED_BYTES

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "c++")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class KernelFault(AssertionError):
    """A kernel did something that is undefined on a GPU."""


@functools.cache
def sanitizer_flags():
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/probe"
        command = [COMPILER, *SANITIZERS, "-x", "c++", "-", "-o", program]
        built = subprocess.run(command, input=b"int main() {}", capture_output=True).returncode == 0
        if built and subprocess.run([program], env=_environment(), capture_output=True).returncode == 0:
            return SANITIZERS
    assert not os.environ.get("CI"), f"{COMPILER} has no working ASan and UBSan"
    warnings.warn(f"{COMPILER} has no working ASan and UBSan, so kernels run without them", stacklevel=1)
    return []


def build(module, directory):
    entries = ", ".join(f"[] {{ call({name}); }}" for name in module.kernels)
    main = (
        f'#include "shim.h"\n#include "{module.file}"\n#include "host.h"\n'
        f"int main() {{ void (*const kernels[])() = {{{entries}}}; return serve(kernels); }}\n"
    )
    flags = ["-std=c++17", "-O1", "-g1", "-D_XOPEN_SOURCE=700", *sanitizer_flags(), *module.macros]
    sources = [directory / module.file, *sorted(directory.glob("*.cuh")), *sorted(HERE.glob("*.h"))]
    recipe = repr((COMPILER, flags, main, [source.read_text() for source in sources]))
    program = CACHE / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(program.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the cache
        if not program.exists():
            partial = program.with_suffix(".partial")
            command = [COMPILER, *flags, f"-I{HERE}", f"-I{directory}", "-x", "c++", "-", "-o", partial]
            subprocess.run(command, input=main, text=True, check=True)
            partial.rename(program)
    return program


class KernelHost:
    def __init__(self, module, directory):
        self._module = module
        self._program = build(module, directory)
        self._process = None
        self._lock = threading.Lock()

    def launch(self, kernel, blocks, arguments, shared_bytes):
        assert 0 < blocks < 2**31
        assert shared_bytes <= SHARED_BYTES
        encoded = [_encode(argument) for argument in arguments]
        header = struct.pack("4q", self._module.kernels.index(kernel), blocks, shared_bytes, len(arguments))
        buffers = [ctypes.string_at(start, nbytes) for _, start, nbytes in encoded]
        with self._lock:
            process = self._process = self._process or self._spawn()
            process.stdin.write(b"".join([header, *(fields for fields, _, _ in encoded), *buffers]))
            process.stdin.flush()
            reply = process.stdout.read(sum(map(len, buffers)) + 1)
            if len(reply) <= sum(map(len, buffers)):
                self._process = None
                raise KernelFault(f"{kernel}: {process.communicate()[1].decode()[-6000:]}")
        offset = 0
        for _, start, nbytes in encoded:
            ctypes.memmove(start, reply[offset : offset + nbytes], nbytes)
            offset += nbytes

    def close(self):
        if self._process:
            self._process.communicate()

    def _spawn(self):
        pipe = subprocess.PIPE
        return subprocess.Popen([self._program], stdin=pipe, stdout=pipe, stderr=pipe, env=_environment())


def _environment():
    return os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:print_legend=0"}


def _encode(argument):
    """The fields of host.h's Argument, and the address and size of the memory that goes with them."""
    if not isinstance(argument, Tensor):
        fields = {int: ("4q", 0), float: ("qd2q", 1)}[type(argument)]
        return struct.pack(*fields, argument, 0, 0), 0, 0
    start, stop = (0, 0) if argument.array is None else byte_bounds(argument.array.use())
    return struct.pack("4q", 2, DTYPE_CODES[argument.dtype], stop - start, start % 16), start, stop - start
