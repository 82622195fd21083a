"""Products, solves, factorisations and determinants of stacks of matrices, whose batch dimensions are equal."""

import numpy as np

from gradwire_graph.checks import check_blas_size, check_dtype, check_matrix, check_one_dtype, check_square
from gradwire_graph.graph import Gradients, Node, Op, Stackwise, apply, where
from gradwire_graph.ops import gradients
from gradwire_graph.ops.elementwise import partwise
from gradwire_graph.ops.factorisations import Checked, CholeskyFactor, Lu, LuInverse, LuSolve
from gradwire_graph.ops.scaled import scale, scaled_product
from gradwire_graph.ops.shape_ops import Diagonal, as_matrices, repeated, tril, triu, unbatched
from gradwire_graph.ops.sources import diagonals
from gradwire_graph.ops.triangles import solve_triangular
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


class Matmul(Op):
    name, arity = "matmul", 2

    def infer(self, a: Spec, b: Spec) -> Spec:
        for name, spec in ("a", a), ("b", b):
            check_matrix(name, spec)
            check_blas_size(name, spec)
        if b.shape[:-1] != (*a.shape[:-2], a.shape[-1]):
            raise InvalidArgumentError(
                f"shapes {a.shape} and {b.shape} do not match; expected (..., m, k) and (..., k, n)"
            )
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


class _OfSquare(Stackwise):
    """An op that factorises square matrices."""

    def infer(self, a: Spec) -> Spec | tuple[Spec, ...]:
        check_square("a", a)
        return a

    def flops(self, *inputs: Spec) -> int:
        return 2 * inputs[0].shape[-1] * inputs[0].size


class Inverse(_OfSquare):
    name = "inverse"

    def body(self, a: Node) -> Node:
        packed, order, _, codes = Lu().results(a)
        return Checked("singular")(LuInverse()(packed, order), codes)

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [gradients.InverseGrad()(out, g)]


class Cholesky(_OfSquare):
    """The lower factor. It reads only the lower triangle, and its gradient is Hermitian."""

    name = "cholesky"

    def body(self, a: Node) -> Node:
        return Checked("indefinite")(*CholeskyFactor().results(a))

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [gradients.CholeskyGrad()(out, g)]


class Det(_OfSquare):
    name = "det"

    def infer(self, a: Spec) -> Spec:
        check_square("a", a)
        return Spec(a.shape[:-2], a.dtype)

    def body(self, a: Node) -> Node:
        if not a.shape[-1]:
            return a.graph.full(a.shape[:-2], 1, a.dtype)
        packed, _, sign, _ = Lu().results(a)
        mantissa, power = (each.reshape(sign.shape) for each in scaled_product(Diagonal()(packed), len(sign.shape)))
        return scale(partwise(lambda part: part * sign.real, mantissa), power)

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [gradients.DetGrad()(a, g)]


class Slogdet(_OfSquare):
    """The determinant's sign, and the real logarithm of its size."""

    name = "slogdet"

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_square("a", a)
        return Spec(a.shape[:-2], a.dtype), Spec(a.shape[:-2], dtypes.real_dtype(a.dtype))

    def body(self, a: Node) -> tuple[Node, Node]:
        if not a.shape[-1]:
            return Det()(a), a.graph.full(a.shape[:-2], 0, a.real.dtype)
        packed, _, sign, _ = Lu().results(a)
        pivots = Diagonal()(packed)
        sizes = abs(pivots)
        signs = where(sizes.equals(0), 0, partwise(lambda part: part / sizes, pivots))
        return sign * signs.reduce("prod", -1), apply("log", sizes).reduce("sum", -1)

    def vjp(self, g: tuple[Node | None, Node | None], out: tuple[Node, Node], a: Node) -> Gradients:
        """dA = (Re d_log + i·Im(conj(sign)·d_sign))·A⁻ᴴ"""
        d_sign, weight = g
        if a.is_complex and d_sign is not None:
            weight = apply("complex", 0 if weight is None else weight, (out[0].conj() * d_sign).imag)
        return [None if weight is None else as_matrices(weight) * Inverse()(a).mH]


class Solve(Stackwise):
    """(a, b): a⁻¹ b, or a⁻ᴴ b."""

    name, arity = "solve", 2
    adjoint: bool = False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return _solution(a, b)

    def flops(self, *inputs: Spec) -> int:
        a, b = inputs
        return a.shape[-1] * (a.size + 2 * b.size)

    def body(self, a: Node, b: Node) -> Node:
        packed, order, _, codes = Lu().results(a)
        return Checked("singular")(LuSolve(self.adjoint)(packed, order, b), codes)

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        db = Solve(not self.adjoint)(a, g)
        return out @ -db.mH if self.adjoint else -db @ out.mH, db


class SolveTriangular(Stackwise):
    """As `Solve`, for a triangular a. The other triangle is not read."""

    name, arity = "solve_triangular", 2
    lower: bool
    adjoint: bool = False

    def infer(self, a: Spec, b: Spec) -> Spec:
        return _solution(a, b)

    def flops(self, *inputs: Spec) -> int:
        return 2 * inputs[0].shape[-1] * inputs[1].size

    def body(self, a: Node, b: Node) -> Node:
        return solve_triangular(a, b, lower=self.lower, adjoint=self.adjoint)

    def vjp(self, g: Node, out: Node, a: Node, b: Node) -> Gradients:
        db = SolveTriangular(self.lower, not self.adjoint)(a, g)
        return Triangle(self.lower)(out @ -db.mH if self.adjoint else -db @ out.mH), db


class Triangle(Stackwise):
    """The lower or upper triangle, with the diagonal."""

    name, public = "triangle", False
    lower: bool

    def infer(self, a: Spec) -> Spec:
        return a

    def body(self, a: Node) -> Node:
        return tril(a) if self.lower else triu(a)


class Qr(Stackwise):
    """Q and R, with LAPACK's signs."""

    name = "qr"
    complete: bool

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_matrix("a", a)
        check_blas_size("a", a)
        *batch, m, n = a.shape
        k = m if self.complete else min(m, n)
        return Spec((*batch, m, k), a.dtype), Spec((*batch, k, n), a.dtype)

    def flops(self, *inputs: Spec) -> int:
        q, _ = self.infer(*inputs)
        return 4 * q.shape[-1] * max(q.size, inputs[0].size)

    def evaluate(self, a: Array) -> tuple[Array, ...]:
        return tuple(np.linalg.qr(a, "complete") if self.complete else np.linalg.qr(a))

    def vjp(self, g: tuple[Node | None, Node | None], out: tuple[Node, Node], a: Node) -> Gradients:
        return [gradients.QrGrad.of(q=out[0], r=out[1], q_grad=g[0], r_grad=g[1])[0]]


class LuUnpack(Stackwise):
    """L, with a unit diagonal, and U, from the matrix that holds both."""

    name = "lu_unpack"

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return Qr(complete=False).infer(x)

    def body(self, x: Node) -> tuple[Node, Node]:
        k = min(x.shape[-2:])
        left = x.part(-1, 0, k)
        return where(diagonals(left, 0, 0), 1, tril(left)), triu(x.part(-2, 0, k))


def _solution(a: Spec, b: Spec) -> Spec:
    check_square("a", a)
    if b.shape[:-1] != a.shape[:-1]:
        raise InvalidArgumentError(f"shapes {a.shape} and {b.shape} do not match; expected (..., n, n) and (..., n, k)")
    check_blas_size("b", b)
    check_one_dtype(a, b)
    return b
