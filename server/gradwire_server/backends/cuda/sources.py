"""What is compiled, and with which options: the hand-written modules, and the form that generated code takes too."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType

DIRECTORY = Path(__file__).parent / "kernels"

THREADS = 256  # in every block
SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked for more
PARTIAL_BYTES = 32  # room for a partial result of running_totals.cu
PACK_BYTES = 16  # the widest load
TILE_ELEMENTS = 1024  # what a block takes at a time in tiles.cuh and sorting.cu
SWAPS_PER_RUN = 128  # of LU's row swaps, in factors.cu
CHUNK = 8  # the neighbouring elements that one thread takes, in a running total or a merge
MACROS = (f"-DTHREADS={THREADS}", f"-DPARTIAL_BYTES={PARTIAL_BYTES}")
_MODULE_MACROS = (f"-DTILE_ELEMENTS={TILE_ELEMENTS}", f"-DSWAPS_PER_RUN={SWAPS_PER_RUN}", f"-DCHUNK={CHUNK}")
SINGLE = (dtypes.FLOAT32, dtypes.COMPLEX64)


class Source(NamedTuple):
    """What one build compiles: a file of DIRECTORY, and each kernel's text, which is empty if it is in the file."""

    file: str
    kernels: Mapping[str, str]
    macros: tuple[str, ...] = MACROS
    contracts: bool = False  # whether a product and a sum may become one fused multiply-add

    @property
    def text(self) -> str:
        return "\n".join([f'#include "{self.file}"', *filter(None, self.kernels.values())])


class Module(NamedTuple):
    """A .cu file, compiled for one compute dtype if it does arithmetic."""

    file: str
    dtype: DType | None = None

    @property
    def source(self) -> Source:
        macros: tuple[str, ...] = MACROS + _MODULE_MACROS
        if self.dtype is not None:
            is_single, is_complex = self.dtype in SINGLE, self.dtype in dtypes.COMPLEX
            real = "float" if is_single else "double"
            macros += (f"-DREAL={real}", f"-DIS_SINGLE={is_single:d}", f"-DIS_COMPLEX={is_complex:d}")
        return Source(self.file, dict.fromkeys(self.kernels, ""), macros, contracts=True)

    @property
    def kernels(self) -> list[str]:
        if self.file == "solves.cu" and self.dtype in SINGLE:
            return [*_KERNELS[self.file], "add_runs"]
        return _KERNELS[self.file]


_KERNELS = {
    "factors.cu": ["to_columns", "unlift", "from_columns", "trace_swaps", "finish_lu", "finish_cholesky"],
    "solves.cu": ["gather_rows", "scatter_rows", "start_inverse", "permute_columns", "mirror"],
    "spectra.cu": ["find_peaks", "scale_matrices", "finish_values", "finish_vectors"],
    "fourier.cu": ["copy_reals", "swap_axes", "copy_spectra"],
    "running_totals.cu": ["cumsum", "cumprod"],
    "integer_totals.cu": ["cumsum", "cumprod"],
    "sorting.cu": ["sort_runs", "merge_runs"],
    "small_matrices.cu": ["inverse_grad", "qr_grad", "qr"],
}

INTEGER_TOTALS, SORTING = Module("integer_totals.cu"), Module("sorting.cu")
_ARITHMETIC = "small_matrices.cu", "factors.cu", "solves.cu", "spectra.cu", "running_totals.cu"
MODULES = [
    *(INTEGER_TOTALS, SORTING),
    *(Module(file, dtype) for file in _ARITHMETIC for dtype in dtypes.COMPUTE),
    *(Module("fourier.cu", dtype) for dtype in dtypes.COMPLEX),
]
