"""The `*_grad` calls, as composite ops. Those that a loss's backward pass uses too are in `linalg/`."""

from gradwire_graph.ops.gradient_op import Gradient
from gradwire_graph.ops.gradients.decompositions import EighGrad, LuGrad, SvdGrad
from gradwire_graph.ops.gradients.masks import FillDiagonalGrad, LuUnpackGrad
from gradwire_graph.ops.gradients.reductions import KINDS, ReduceGrad
from gradwire_graph.ops.linalg.determinants import DetGrad, SlogdetGrad
from gradwire_graph.ops.linalg.qr import QrGrad
from gradwire_graph.ops.linalg.solves import CholeskyGrad, InverseGrad, SolveGrad, SolveTriangularGrad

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
