"""What a derivative through matrices must know of the whole function, and no single op's rule can see."""

from collections.abc import Collection

from gradwire_graph.graph import Function
from gradwire_graph.matrices.bases import with_turned_bases
from gradwire_graph.matrices.factors import bypassing_factors
from gradwire_graph.matrices.hermitian import with_hermitian_gradients
from gradwire_graph.ops.decompositions import Eigh, FromLower, Svd
from gradwire_graph.ops.linalg import Cholesky
from gradwire_graph.subgraph import every_op


def ready_to_differentiate(function: Function, wrt: Collection[int], outputs: int) -> Function:
    """The same function, for derivatives of so many of its first outputs by these inputs. It must hold no transform."""
    if not any(isinstance(op, FromLower | Cholesky | Eigh | Svd) for op in every_op(function)):
        return function
    return bypassing_factors(with_turned_bases(with_hermitian_gradients(function, wrt), wrt), outputs)
