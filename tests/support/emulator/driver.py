"""C functions for the walker to call on the test device. Each unpacks its arguments for the device's method."""

import ctypes
import functools
import inspect
import threading

from gradwire_proto.codec import DTYPE_CODES
from gradwire_server.backends.cuda.device import CFunction, Tensor
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.backends.cuda.sources import THREADS

DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class EmulatedDriver:
    def __init__(self, device):
        self._device = device
        self._callbacks = {}
        self._kernels = {}  # by handle
        self._handles = {}
        self._failure = threading.local()
        self._lock = threading.Lock()

    def function(self, name):
        method = getattr(self, name)
        return self._c_function(name, method, len(inspect.signature(method).parameters))

    def routine(self, call):
        binding, name, arguments = call
        return self._c_function((binding, name), lambda *words: getattr(binding, name)(*words), len(arguments))

    def kernel(self, function, arguments):
        """A kernel is held to its buffers. So the handle stands for their sizes too, and their starts follow."""
        pointers = [each.pointer if isinstance(each, Tensor) else each for each in arguments]
        buffers = [each for each in pointers if isinstance(each, Pointer)]
        key = id(function), tuple(map(type, arguments)), tuple(each.nbytes for each in buffers)
        with self._lock:
            handle = self._handles.setdefault(key, len(self._handles))
            self._kernels[handle] = function, *key[1:]
        return handle, [*arguments, *[each.start for each in buffers]]

    def stream(self):
        return id(self._device.current_stream())

    def event(self):
        return self.stream() + 1

    def cuLaunchKernel(self, handle, x, y, z, threads_x, threads_y, threads_z, shared_bytes, stream, parameters, extra):
        assert (y, z, threads_x, threads_y, threads_z, stream, extra) == (1, 1, THREADS, 1, 1, self.stream(), 0)
        function, kinds, sizes = self._kernels[handle]
        addresses = _words(parameters, len(kinds) + len(sizes))
        buffers = zip([_words(each, 1)[0] for each in addresses[len(kinds) :]], sizes, strict=True)

        def argument(kind, at):
            if kind not in (Pointer, Tensor):
                return _words(at, 1)[0]
            start, nbytes = next(buffers)
            pointer = Pointer(start, nbytes, _words(at, 1)[0] - start)
            return pointer if kind is Pointer else Tensor(pointer, DTYPES[_words(at, 2)[1]])

        self._device.launch(function, x, list(map(argument, kinds, addresses)), shared_bytes)

    def cuMemsetD8Async(self, address, value, nbytes, stream):
        assert (value, stream) == (0, self.stream())
        self._device.zero(Pointer(address, nbytes))

    def cuMemcpyDtoHAsync_v2(self, target, source, nbytes, stream):
        assert stream == self.stream()
        self._device.download(self._device.pinned_at(target, nbytes), Pointer(source, nbytes))

    def cuEventRecord(self, event, stream):
        assert (event, stream) == (self.event(), self.stream())
        self._device.current_stream().wait_for_mark = self._device.event()

    def cuEventSynchronize(self, event):
        assert event == self.event()
        self._device.current_stream().wait_for_mark()

    def _c_function(self, key, action, count):
        with self._lock:
            if key not in self._callbacks:
                prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)
                self._callbacks[key] = prototype(functools.partial(self._status_of, action))
        return CFunction(ctypes.cast(self._callbacks[key], ctypes.c_void_p).value, self._check_status)

    def _status_of(self, action, *words):
        """An exception cannot pass through native code, so it waits here for the status to be checked."""
        try:
            action(*words)
        except BaseException as error:
            self._failure.error = error
            return 1
        return 0

    def _check_status(self, status):
        if status:
            raise vars(self._failure).pop("error")


def _words(address, count):
    return list((ctypes.c_int64 * count).from_address(address))
