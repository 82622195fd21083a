"""The CUDA back end: cuBLAS and cuSOLVER for matrices, and generated or hand-written kernels for the rest."""

from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, DeviceError
from gradwire_server.backends.cpu import CpuBackend
from gradwire_server.backends.cuda.backend import CudaBackend
from gradwire_server.backends.cuda.selfcheck import self_check

__all__ = ["CudaBackend", "open_gpu"]


def open_gpu(index: int, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES) -> CudaBackend:
    """A back end that has passed its self-check on GPU `index`. Anything less is a DeviceError."""
    try:
        from gradwire_server.backends.cuda.cupy_device import CupyDevice

        backend = CudaBackend(CupyDevice(index), cache_bytes=cache_bytes - cache_bytes // 4)
        backend.loader.hand_written.load_all()
        self_check(backend)
    except DeviceError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError("CuPy is not installed (install gradwire's cuda12 or cuda13 extra)") from error
        raise DeviceError(f"cuda:{index} does not work: {type(error).__name__}: {error}") from error
    # Only now, so that the CPU cannot have answered for the GPU in the check.
    backend.cpu = CpuBackend(fused=False, cache_bytes=cache_bytes // 4)
    return backend
