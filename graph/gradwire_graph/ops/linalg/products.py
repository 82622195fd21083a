"""Products of stacks of matrices, whose batch dimensions are equal."""

import numpy as np

from gradwire_graph.checks import check_blas_size, check_dtype, check_matrix, check_one_dtype, shape_error
from gradwire_graph.graph import Gradients, Node, Op, Stackwise
from gradwire_graph.ops.shape_ops import repeated, unbatched
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec


class Matmul(Op):
    name, arity = "matmul", 2

    def infer(self, a: Spec, b: Spec) -> Spec:
        for name, spec in ("a", a), ("b", b):
            check_matrix(name, spec)
            check_blas_size(name, spec)
        if b.shape[:-1] != (*a.shape[:-2], a.shape[-1]):
            raise shape_error(f"shapes {a.shape} and {b.shape} do not match; expected (..., m, k) and (..., k, n)")
        return Spec((*a.shape[:-1], b.shape[-1]), check_one_dtype(a, b))

    def flops(self, *inputs: Spec) -> int:
        return 2 * inputs[0].size * inputs[1].shape[-1]

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        return g @ b.mH, a.mH @ g

    def batch(self, a: Node, b: Node) -> Node:
        """With one matrix for the whole batch, it is a single product."""
        if len(b.shape) == 3 and (right := unbatched(b)):
            size, m, k = a.shape
            return (a.reshape((size * m, k)) @ right).reshape((size, m, b.shape[-1]))
        if len(a.shape) == 3 and (left := unbatched(a)):
            return self.batch(b.mT, repeated(left.mT, b.shape[0])).mT
        return a @ b


class IntegerMatmul(Stackwise):
    """A product of integer matrices, which wraps around as NumPy's does. BLAS has none."""

    name, arity = "integer_matmul", 2

    def infer(self, a: Spec, b: Spec) -> Spec:
        check_dtype("a", a, dtypes.EXACT[1:])
        product = Matmul().infer(Spec(a.shape, dtypes.FLOAT64), Spec(b.shape, dtypes.FLOAT64))
        return Spec(product.shape, check_one_dtype(a, b))

    def flops(self, *inputs: Spec) -> int:
        return 8 * Matmul().flops(*inputs)

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def body(self, a: Node, b: Node) -> Node:
        return (a.reshape((*a.shape, 1)) * b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))).reduce("sum", -2)
