"""The CPU back end: BLAS and LAPACK for large matrices, and generated kernels for the rest."""

from gradwire_server.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
