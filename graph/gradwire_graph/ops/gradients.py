"""The `*_grad` calls, as composite ops."""

from gradwire_graph.checks import Shape
from gradwire_graph.graph import Node, Op, Step
from gradwire_proto.spec import Spec


class InverseGrad(Op):
    name, arity = "inverse_grad", 2

    def infer(self, out: Spec, out_grad: Spec) -> Spec:
        return out

    def body(self, y: Node, dy: Node) -> Node:
        return -(y.mH @ dy @ y.mH)


class CholeskyGrad(Op):
    name, arity = "cholesky_grad", 2

    def infer(self, out: Spec, out_grad: Spec) -> Spec:
        return out


class DetGrad(Op):
    name, arity = "det_grad", 2

    def infer(self, x: Spec, out_grad: Spec) -> Spec:
        return x


class ReduceGrad(Op):
    name, arity = "reduce_grad", 2
    kind: str
    axes: Shape

    def infer(self, x: Spec, out_grad: Spec) -> Spec:
        return x


class QrGrad(Op):
    name, arity = "qr_grad", None
    given: tuple[str, ...]

    @classmethod
    def of(cls, **tensors: Node | None) -> Step:
        given = {name: node for name, node in tensors.items() if node is not None}
        return cls(tuple(given)).results(*given.values())

    def infer(self, q: Spec, r: Spec, *others: Spec) -> Spec:
        return Spec((*q.shape[:-1], r.shape[-1]), r.dtype)
