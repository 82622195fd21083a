"""The kernel sources: what is compiled, with which macros, and what each module holds."""

from pathlib import Path
from typing import NamedTuple

from gradwire_graph.rules.reductions import KINDS
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType

DIRECTORY = Path(__file__).parent / "kernels"

THREADS = 256  # in every block
SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked for more
PARTIAL_BYTES = 32  # room for a reduction's peak or total


class Module(NamedTuple):
    """A .cu file, compiled for one compute dtype if it does arithmetic."""

    file: str
    dtype: DType | None = None

    @property
    def macros(self) -> list[str]:
        macros = [f"-DTHREADS={THREADS}", f"-DPARTIAL_BYTES={PARTIAL_BYTES}"]
        if self.dtype is not None:
            real = "float" if self.dtype in (dtypes.FLOAT32, dtypes.COMPLEX64) else "double"
            macros += [f"-DREAL={real}", f"-DIS_COMPLEX={int(self.dtype in dtypes.COMPLEX)}"]
        return macros

    @property
    def kernels(self) -> list[str]:
        if self.file == "reductions.cu":
            kinds = [kind for kind, allowed in KINDS.items() if self.dtype in allowed]
            return [f"{kind}_grad" for kind in kinds if kind not in ("sum", "max", "min")]
        return {
            "masks.cu": ["lu_unpack_grad", "sum_grad", "fill_diagonal_grad"],
            "pivots.cu": ["order_of_swaps"],
            "elementwise.cu": ["cast", "triu", "skew_lower", "add"],
            "small_matrices.cu": ["inverse_grad", "qr_grad", "qr"],
        }[self.file]


MASKS, PIVOTS = Module("masks.cu"), Module("pivots.cu")
MODULES = [MASKS, PIVOTS] + [
    Module(file, dtype) for file in ("reductions.cu", "small_matrices.cu", "elementwise.cu") for dtype in dtypes.COMPUTE
]
