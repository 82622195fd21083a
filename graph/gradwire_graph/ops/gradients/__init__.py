"""The `*_grad` calls, as composite ops. A loss's backward pass uses the same ops."""

from gradwire_graph.ops.gradients.base import Gradient
from gradwire_graph.ops.gradients.decompositions import EighGrad, LuGrad, SvdGrad
from gradwire_graph.ops.gradients.determinants import DetGrad, SlogdetGrad
from gradwire_graph.ops.gradients.masks import FillDiagonalGrad, LuUnpackGrad
from gradwire_graph.ops.gradients.qr import QrGrad
from gradwire_graph.ops.gradients.reductions import KINDS, ReduceGrad
from gradwire_graph.ops.gradients.solves import CholeskyGrad, InverseGrad, SolveGrad, SolveTriangularGrad

__all__ = [
    "GRADIENTS",
    "KINDS",
    "CholeskyGrad",
    "DetGrad",
    "EighGrad",
    "FillDiagonalGrad",
    "Gradient",
    "InverseGrad",
    "LuGrad",
    "LuUnpackGrad",
    "QrGrad",
    "ReduceGrad",
    "SlogdetGrad",
    "SolveGrad",
    "SolveTriangularGrad",
    "SvdGrad",
]

GRADIENTS: dict[str, type[Gradient]] = {
    op.name: op
    for op in (
        InverseGrad,
        LuUnpackGrad,
        QrGrad,
        ReduceGrad,
        FillDiagonalGrad,
        SolveGrad,
        SolveTriangularGrad,
        CholeskyGrad,
        DetGrad,
        SlogdetGrad,
        EighGrad,
        SvdGrad,
        LuGrad,
    )
}
