"""The inverse, the Cholesky factor and solves, and their gradients."""

import math

from gradwire_graph.checks import check_blas_size, check_cotangent, check_one_dtype, check_square, shape_error
from gradwire_graph.graph import Gradients, Node, Op, Stackwise, where
from gradwire_graph.ops.elementwise import partwise
from gradwire_graph.ops.factorisations import Checked, CholeskyFactor, Lu, LuInverse, LuSolve, Substitute
from gradwire_graph.ops.gradient_op import Gradient
from gradwire_graph.ops.shape_ops import Concatenate, Diagonal, as_matrices, tril, triu
from gradwire_graph.ops.sources import diagonals
from gradwire_graph.ops.triangles import all_finite, first_zero, solve_triangular
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

# A large Cholesky factor is cut into halves, and those again, which leaves a quarter of the arithmetic.
_MIN_HALVED_ORDER, _MAX_HALVINGS = 128, 2
_UNDER_ADJOINT = Substitute(lower=True, adjoint=True, unit=False)


class OfSquare(Stackwise):
    """An op that factorises square matrices."""

    def infer(self, a: Spec) -> Spec | tuple[Spec, ...]:
        check_square("a", a)
        return a

    def flops(self, *inputs: Spec) -> int:
        return 2 * inputs[0].shape[-1] * inputs[0].size


class Inverse(OfSquare):
    name = "inverse"

    def body(self, a: Node) -> Node:
        packed, order, _, codes = Lu().results(a)
        return Checked("singular")(LuInverse()(packed, order), codes)

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [InverseGrad()(out, g)]


class Cholesky(OfSquare):
    """The lower factor. It reads only the lower triangle, and its gradient is Hermitian."""

    name = "cholesky"

    def body(self, a: Node) -> Node:
        return Checked("indefinite")(*CholeskyFactor().results(a))

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [CholeskyGrad()(out, g)]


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


class _OfSquareResult(Gradient):
    tensors = required = ("out", "out_grad")

    def check(self, out: Spec, out_grad: Spec) -> Spec:
        check_square("out", out)
        check_cotangent("out_grad", out_grad, "out", out)
        return out


class InverseGrad(_OfSquareResult):
    name = "inverse_grad"

    def flops(self, *inputs: Spec) -> int:
        return 4 * inputs[0].shape[-1] * inputs[0].size

    def formula(self, out: Node, out_grad: Node) -> Node:
        return -(out.mH @ out_grad @ out.mH)


class CholeskyGrad(_OfSquareResult):
    name, fault = "cholesky_grad", "indefinite"

    def flops(self, *inputs: Spec) -> int:
        return 2 * inputs[0].shape[-1] * inputs[0].size

    def formula(self, out: Node, out_grad: Node) -> Node:
        factor = tril(out)
        finite, da = all_finite(factor), _cholesky_grad(factor, tril(out_grad), _MAX_HALVINGS)
        # The NaN is added, since one that was chosen by `where` would be a constant, with a derivative of zero.
        da += where(as_matrices(finite), out.graph.constant(-0.0, out.dtype), math.nan)
        return Checked("indefinite")(da, where(finite, first_zero(Diagonal()(out)), 0))


def _cholesky_grad(factor: Node, g: Node, halvings: int) -> Node:
    """For lower triangular L and dL. Both ways are in Murray, arXiv:1602.07527.

    dA is the Hermitian part of S = L⁻ᴴ Φ L⁻¹, where Φ is the lower triangle of Lᴴ dL with its diagonal halved.
    """
    if halvings and factor.shape[-1] >= _MIN_HALVED_ORDER:
        return _cholesky_grad_by_halves(factor, g, halvings - 1)
    # The half that makes a Hermitian part of S + Sᴴ is taken here.
    weights = where(diagonals(g, 0, 0), 0.25, g.graph.constant(0.5, g.real.dtype))
    phi = tril(partwise(lambda part: part * weights, factor.mH @ g))
    s_adjoint = _UNDER_ADJOINT(factor, _UNDER_ADJOINT(factor, phi).mH)
    return s_adjoint + s_adjoint.mH


def _cholesky_grad_by_halves(factor: Node, g: Node, halvings: int) -> Node:
    """Reverses L₁₁ = chol A₁₁, L₂₁ = A₂₁ L₁₁⁻ᴴ and L₂₂ = chol(A₂₂ − L₂₁ L₂₁ᴴ), and reads no block of zeros."""
    n, rank = factor.shape[-1], len(factor.shape)
    first, second = (0, n // 2), (n // 2, n)
    blocks = (first, first), (second, first), (second, second)
    (l11, l21, l22), (g11, g21, g22) = ([x.part(-2, *i).part(-1, *j) for i, j in blocks] for x in (factor, g))
    da22 = _cholesky_grad(l22, g22, halvings)
    da12 = _UNDER_ADJOINT(l11, partwise(lambda part: part * 0.5, g21).mH - l21.mH @ da22)
    taken = da12 @ l21
    da11 = _cholesky_grad(l11, tril(g11 - taken - taken), halvings)
    return Concatenate(rank - 2)(Concatenate(rank - 1)(da11, da12), Concatenate(rank - 1)(da12.mH, da22))


class SolveGrad(Gradient):
    """The gradients of a and b, where `out` = a⁻¹ b is a stack of matrices or of vectors."""

    name, fault = "solve_grad", "singular"
    tensors = required = ("a", "out", "out_grad")

    def check(self, a: Spec, out: Spec, out_grad: Spec) -> tuple[Spec, Spec]:
        check_square("a", a)
        if out.dtype != a.dtype:
            raise InvalidArgumentError(f"out has dtype {out.dtype}; expected {a.dtype}, that of a")
        if a.shape[:-1] not in (out.shape, out.shape[:-1]):
            raise InvalidArgumentError(
                f"out has shape {out.shape}; expected {a.shape[:-1]}, with or without a last dimension of columns, "
                f"as a has shape {a.shape}"
            )
        check_cotangent("out_grad", out_grad, "out", out)
        check_blas_size("out", out)
        return a, out

    def flops(self, *inputs: Spec) -> int:
        a, out, _ = inputs
        return a.shape[-1] * (a.size + 4 * out.size)

    def formula(self, a: Node, out: Node, out_grad: Node) -> tuple[Node, Node]:
        columns = out.shape if len(out.shape) == len(a.shape) else (*out.shape, 1)
        # The rule does not read b, so the solution stands in for it.
        da, db = self._forward().vjp(out_grad.reshape(columns), out.reshape(columns), a, out)
        assert da is not None
        assert db is not None
        return da, db.reshape(out.shape)

    def _forward(self) -> Op:
        return Solve()


class SolveTriangularGrad(SolveGrad):
    name, params = "solve_triangular_grad", ("lower",)
    lower: bool

    def flops(self, *inputs: Spec) -> int:
        return 4 * inputs[0].shape[-1] * inputs[1].size

    def _forward(self) -> Op:
        return SolveTriangular(self.lower)


def _solution(a: Spec, b: Spec) -> Spec:
    check_square("a", a)
    if b.shape[:-1] != a.shape[:-1]:
        raise shape_error(f"shapes {a.shape} and {b.shape} do not match; expected (..., n, n) and (..., n, k)")
    check_blas_size("b", b)
    check_one_dtype(a, b)
    return b
