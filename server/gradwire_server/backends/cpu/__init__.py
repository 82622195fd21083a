"""The CPU back end: BLAS for large matrices, and fused Numba kernels for the rest."""

from gradwire_server.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
