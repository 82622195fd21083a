"""The back ends, and the choice between them."""

import logging

from gradwire_server.backends.base import Backend, DeviceError

_log = logging.getLogger(__name__)


def open_backend(device: str) -> Backend:
    """Open "cpu", "cuda", "cuda:N" or "auto". Raises DeviceError if a GPU that was asked for does not work."""
    from gradwire_server.backends.cpu import CpuBackend
    from gradwire_server.backends.cuda import open_gpu

    if device == "cpu":
        return CpuBackend()
    if device != "auto":
        return open_gpu(int(device.partition(":")[2] or 0))
    try:
        backend = open_gpu(0)
    except DeviceError as error:
        _log.warning("device auto: chose the CPU, because %s", error)
        return CpuBackend()
    _log.info("device auto: chose %s, because it passed its self-check", backend.device)
    return backend
