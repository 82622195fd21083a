"""Sends launches to the host program, with a copy of each buffer that their arguments name."""

import ctypes
import struct
import subprocess
import threading

from gradwire_proto.codec import DTYPE_CODES
from gradwire_server.backends.cuda.device import Tensor
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import SHARED_BYTES
from tests.support.emulator.builds import ENVIRONMENT, host_program

MAX_PARAMETER_BYTES = 32_764


class KernelFault(AssertionError):
    """A kernel did something that is undefined on a GPU."""


class KernelHost:
    def __init__(self):
        self._process = None
        self._lock = threading.Lock()

    def launch(self, function, blocks, arguments, shared_bytes):
        assert 0 < blocks < 2**31
        assert shared_bytes <= SHARED_BYTES
        assert sum(16 if isinstance(each, Tensor) else 8 for each in arguments) <= MAX_PARAMETER_BYTES
        buffers = _merged(pointers_among(arguments))
        names = bytes(function.handle), f"enter_{function.name}".encode()
        message = [struct.pack("1024s128s4q", *names, blocks, shared_bytes, len(arguments), len(buffers))]
        message += [struct.pack("4q", *_encode(argument, buffers)) for argument in arguments]
        message += [struct.pack("2q", *buffer) for buffer in buffers]
        message += [ctypes.string_at(*buffer) for buffer in buffers]
        expected = sum(nbytes for _, nbytes in buffers) + 1
        with self._lock:
            process = self._process = self._process or _spawn()
            process.stdin.write(b"".join(message))
            process.stdin.flush()
            reply = process.stdout.read(expected)
            if len(reply) < expected:
                self._process = None
                raise KernelFault(f"{function.name}: {process.communicate()[1].decode()[:6000]}")
        offset = 0
        for start, nbytes in buffers:
            ctypes.memmove(start, reply[offset : offset + nbytes], nbytes)
            offset += nbytes

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None


def pointers_among(arguments):
    pointers = [each.pointer if isinstance(each, Tensor) else each for each in arguments]
    return [each for each in pointers if isinstance(each, Pointer) and each.nbytes]


def _spawn():
    pipe = subprocess.PIPE
    return subprocess.Popen([host_program()], stdin=pipe, stdout=pipe, stderr=pipe, env=ENVIRONMENT)


def _merged(pointers):
    """The start and size of each buffer. Those that overlap are one, so that the kernel sees them alias."""
    spans = []
    for start, nbytes, _ in sorted(pointers):
        if spans and start < sum(spans[-1]):
            spans[-1] = spans[-1][0], max(spans[-1][1], start + nbytes - spans[-1][0])
        else:
            spans.append((start, nbytes))
    return spans


def _encode(argument, buffers):
    """The fields of host.cpp's SentArgument."""
    if type(argument) is int:
        return 0, argument, -1, 0
    kind, pointer, dtype = (1, argument, 0)
    if isinstance(argument, Tensor):
        kind, pointer, dtype = 2, argument.pointer, DTYPE_CODES[argument.dtype]
    if not pointer.nbytes:
        return kind, 0, -1, dtype
    number = next(number for number, (start, nbytes) in enumerate(buffers) if start <= pointer.start < start + nbytes)
    return kind, pointer.address - buffers[number][0], number, dtype
