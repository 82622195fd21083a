"""The factors of a packed LU."""

from gradwire_graph.graph import Node, Stackwise, where
from gradwire_graph.ops.linalg.qr import Qr
from gradwire_graph.ops.shape_ops import tril, triu
from gradwire_graph.ops.sources import diagonals
from gradwire_proto.spec import Spec


class LuUnpack(Stackwise):
    """L, with a unit diagonal, and U, from the matrix that holds both."""

    name = "lu_unpack"

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return Qr(complete=False).infer(x)

    def body(self, x: Node) -> tuple[Node, Node]:
        k = min(x.shape[-2:])
        left = x.part(-1, 0, k)
        return where(diagonals(left, 0, 0), 1, tril(left)), triu(x.part(-2, 0, k))
