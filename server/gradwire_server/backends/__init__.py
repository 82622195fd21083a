"""The back ends, and the choice between them."""

import logging

from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, Backend, DeviceError

_log = logging.getLogger(__name__)


def open_backend(device: str, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES) -> Backend:
    """Open "cpu", "cuda", "cuda:N" or "auto", keeping at most `cache_bytes` of machine code for reuse.

    Raises DeviceError if a GPU that was asked for does not work.
    """
    from gradwire_server.backends.cpu import CpuBackend

    if device == "cpu":
        return CpuBackend(cache_bytes=cache_bytes)
    from gradwire_server.backends.cuda import open_gpu

    if device != "auto":
        return open_gpu(int(device.partition(":")[2] or 0), cache_bytes)
    try:
        backend = open_gpu(0, cache_bytes)
    except DeviceError as error:
        _log.warning("device auto: chose the CPU, because %s", error)
        return CpuBackend(cache_bytes=cache_bytes)
    _log.info("device auto: chose %s, because it passed its self-check", backend.device)
    return backend
