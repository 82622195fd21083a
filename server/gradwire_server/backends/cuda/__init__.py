"""The CUDA back end: cuBLAS and cuSOLVER for matrices, and generated or hand-written kernels for the rest."""

import logging

from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, DeviceError
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda.backend import CudaBackend
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.selfcheck import self_check
from gradwire_server.backends.cuda.selfcheck.launching import check_launching

__all__ = ["CudaBackend", "checked_backend", "open_gpu"]

_log = logging.getLogger(__name__)


def open_gpu(index: int, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES) -> CudaBackend:
    """A back end that has passed its self-check on GPU `index`. Anything less is a DeviceError."""
    try:
        from gradwire_server.backends.cuda.cupy_device import CupyDevice

        backend = checked_backend(CupyDevice(index), cache_bytes - cache_bytes // 4)
    except DeviceError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError("CuPy is not installed (install gradwire's cuda12 or cuda13 extra)") from error
        raise DeviceError(f"cuda:{index} does not work: {type(error).__name__}: {error}") from error
    # Only now, so that the CPU cannot have answered for the GPU in the check.
    backend.cpu = CpuBackend(cache_bytes=cache_bytes // 4)
    return backend


def checked_backend(gpu: Device, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES) -> CudaBackend:
    """One that launches from native code, if that passes the self-check, and else one that launches from Python."""

    def checked(*, native: bool) -> CudaBackend:
        backend = CudaBackend(gpu, native=native, cache_bytes=cache_bytes)
        backend.loader.hand_written.load_all()
        check_launching(backend)
        self_check(backend)
        return backend

    try:
        return checked(native=True)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    backend = checked(native=False)
    _log.warning("%s will launch one by one from Python, since native launching failed: %s", backend.device, failure)
    return backend
