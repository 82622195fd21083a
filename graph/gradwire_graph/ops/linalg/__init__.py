"""Products, solves, factorisations and determinants of stacks of matrices. Each op sits beside its gradient's op."""

from gradwire_graph.ops.linalg.determinants import Det, Slogdet
from gradwire_graph.ops.linalg.lu import LuUnpack
from gradwire_graph.ops.linalg.products import IntegerMatmul, Matmul
from gradwire_graph.ops.linalg.qr import Qr
from gradwire_graph.ops.linalg.solves import Cholesky, Inverse, Solve, SolveTriangular, Triangle

__all__ = [
    "Cholesky",
    "Det",
    "IntegerMatmul",
    "Inverse",
    "LuUnpack",
    "Matmul",
    "Qr",
    "Slogdet",
    "Solve",
    "SolveTriangular",
    "Triangle",
]
