"""The device interface, on the CPU."""

import contextlib
import threading

import numpy as np

from gradwire_server.backends.cuda import sources
from gradwire_server.backends.cuda.cublas import Cublas
from gradwire_server.backends.cuda.cusolver import Cusolver
from tests.support.emulator import arrays
from tests.support.emulator.arrays import current_stream
from tests.support.emulator.cublas import Binding
from tests.support.emulator.kernels import KernelHost


class Stream:
    """Device work happens at once. What the host can see of it waits until an event is waited for."""

    def __init__(self):
        self.deferred = []
        self.passed = 0

    def pass_to(self, position):
        while self.passed < position:
            effect, self.deferred[self.passed] = self.deferred[self.passed], None
            self.passed += 1
            effect()

    @contextlib.contextmanager
    def current(self):
        token = current_stream.set(self)
        try:
            yield
        finally:
            current_stream.reset(token)


class EmulatedDevice:
    index = 0
    name = "test device"
    # Few, so that small tests loop over the grid and cut slices into segments.
    multiprocessors = 2

    def __init__(self, directory=sources.DIRECTORY):
        self.xp = arrays.namespace()
        self.binding = Binding()
        self.blas = Cublas(self.binding, lambda: 0)
        self.solver_binding = Binding()
        self.solver = Cusolver(self, self.solver_binding, lambda: 0)
        self.log = []  # "upload", "download", "wait" and kernels' names, in order
        self._directory = directory
        self._hosts = {}
        self._pinned = []
        self._lock = threading.Lock()

    def new_stream(self, *, urgent):
        return Stream().current

    def pinned(self, nbytes):
        self._pinned.append(np.empty(nbytes, np.uint8))
        return self._pinned[-1]

    def upload(self, target, source):
        memory = self._copy("upload", source, target)
        memory[:] = sent = source.copy()

        def check():
            assert np.array_equal(source, sent), "a pinned buffer was reused before its upload had ended"

        current_stream.get().deferred.append(check)

    def download(self, target, source):
        sent = self._copy("download", target, source).copy()
        current_stream.get().deferred.append(lambda: np.copyto(target, sent))

    def event(self):
        stream = current_stream.get()
        position = len(stream.deferred)

        def wait():
            self.log.append("wait")
            stream.pass_to(position)

        return wait

    def launch(self, module, kernel, blocks, arguments, shared_bytes=0):
        assert module in sources.MODULES
        self.log.append(kernel)
        with self._lock:
            if module not in self._hosts:
                self._hosts[module] = KernelHost(module, self._directory)
        self._hosts[module].launch(kernel, blocks, arguments, shared_bytes)

    def memory(self):
        return 0, 1 << 30

    def share(self, array):
        self.event()()
        array.shared = True

    def address(self, array):
        return array.use().ctypes.data

    def diagnose(self, error):
        return error

    def close(self):
        for host in self._hosts.values():
            host.close()

    def _copy(self, direction, host, device):
        assert any(host.base is buffer for buffer in self._pinned), "a copy from pageable memory would block"
        memory = device.use()
        assert memory.flags.c_contiguous
        assert memory.nbytes == host.nbytes
        self.log.append(direction)
        return memory
