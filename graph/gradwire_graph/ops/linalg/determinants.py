"""The determinant, its sign and logarithm, and their gradients."""

from gradwire_graph.checks import check_cotangent_dtype, check_shape, check_square
from gradwire_graph.graph import Gradients, Node, Step, apply, where
from gradwire_graph.ops.elementwise import partwise
from gradwire_graph.ops.factorisations import Lu, LuInverse, Substitute
from gradwire_graph.ops.gradient_op import Gradient, in_double
from gradwire_graph.ops.linalg.solves import Inverse, OfSquare
from gradwire_graph.ops.scaled import scale, scaled_product, split
from gradwire_graph.ops.shape_ops import Diagonal, as_matrices, triu
from gradwire_graph.ops.sources import indices
from gradwire_proto import dtypes
from gradwire_proto.spec import Spec


class Det(OfSquare):
    name = "det"

    def infer(self, a: Spec) -> Spec:
        check_square("a", a)
        return Spec(a.shape[:-2], a.dtype)

    def body(self, a: Node) -> Node:
        if not a.shape[-1]:
            return a.graph.full(a.shape[:-2], 1, a.dtype)
        packed, _, sign, _ = Lu().results(a)
        mantissa, power = scaled_product(Diagonal()(packed))
        return scale(partwise(lambda part: part * sign.real, mantissa), power)

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [DetGrad()(a, g)]


class Slogdet(OfSquare):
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


class _OfDeterminant(Gradient):
    def check(self, x: Spec, **cotangents: Spec | None) -> Spec:
        check_square("x", x)
        for name, cotangent in cotangents.items():
            if cotangent is not None:
                check_cotangent_dtype(name, cotangent, "x", x)
                check_shape(name, cotangent, x.shape[:-2], f"one for each matrix of x, which has shape {x.shape}")
        return x

    def flops(self, *inputs: Spec) -> int:
        return 4 * inputs[0].shape[-1] * inputs[0].size


class DetGrad(_OfDeterminant):
    name = "det_grad"
    tensors = required = ("x", "out_grad")

    def formula(self, x: Node, out_grad: Node) -> Node:
        """dA = g adj(A)ᴴ, which for a regular A is g·conj(det A)·A⁻ᴴ.

        With A[order] = L U, suppose that U has zeros on its diagonal, the first at i and the last at j. Put ones in
        their place, and call the results V and B. Then adj(A) = ±c·V⁻¹[:, i] B⁻¹[j, :], where the cofactor c is the
        determinant of U with 1 added at (j, i). It all runs in double precision, and c keeps its exponent apart.
        """
        packed, order, sign, codes = Lu().results(in_double(x))
        row, column = indices(x.graph, x.shape[-2:])
        zero = Diagonal()(packed).equals(0)
        # Both are -1 in a regular matrix.
        i, j = as_matrices(codes - 1).astype(row.dtype), as_matrices(where(zero, column, -1).reduce("max", -1))

        regular = where(row.equals(column) & packed.equals(0), 1, packed)
        inverse = LuInverse()(regular, order)
        left = Substitute(lower=False, adjoint=False, unit=False)(regular, row.equals(i).astype(packed.dtype))
        right = where(row.equals(j), inverse, 0).reduce("sum", -2, keepdims=True)
        direction = where(i >= 0, left * right, inverse).mH

        bumped, _, bumped_sign, _ = Lu().results(where(row.equals(j) & column.equals(i), 1, triu(packed)))
        c, c_power = scaled_product(Diagonal()(bumped))
        g, g_power = split(in_double(out_grad))
        weight = g * partwise(lambda part: part * sign.real * bumped_sign.real, c).conj()
        return scale(direction * as_matrices(weight), as_matrices(c_power + g_power.astype(c_power.dtype)))

    def vjp(self, g: Node, out: Node, x: Node, out_grad: Node) -> Gradients:
        return self._change(g, x, out_grad), (g * self(x, _ones(out_grad)).conj()).reduce("sum", -2, -1)

    def jvp(self, tangents: Gradients, x: Node, out_grad: Node) -> tuple[Step, Gradients]:
        """A Hessian is symmetric, so it is the same formula."""
        dx, dg = tangents
        terms = [term for term in (dx and self._change(dx, x, out_grad), dg and self(x, dg)) if term]
        return self.results(x, out_grad), [sum(terms[1:], terms[0])]

    def _change(self, v: Node, x: Node, out_grad: Node) -> Node:
        """The result's derivative as x moves along v.

        A determinant is linear in each row, so its own derivative is the sum of the n determinants that take one row
        from v. That is n times the work of the formula with inverses, but it holds at every rank.
        """
        *batch, n, _ = x.shape
        which, row, _ = indices(x.graph, (n, n, n))
        replaced, stack = row.equals(which), (*batch, 1, n, n)
        weights = out_grad.reshape((*batch, 1)).broadcast_to((*batch, n))
        terms = self(where(replaced, v.reshape(stack), x.reshape(stack)), weights)
        return where(replaced, 0, terms).reduce("sum", -3)


class SlogdetGrad(_OfDeterminant):
    name, fault = "slogdet_grad", "singular"
    tensors, required = ("x", "sign_grad", "logabsdet_grad"), ("x",)

    def formula(self, x: Node, sign_grad: Node | None, logabsdet_grad: Node | None) -> Node:
        # With no cotangents a singular matrix still fails.
        weight = x.graph.full(x.shape[:-2], 0, x.dtype) if logabsdet_grad is None else logabsdet_grad
        sign, logabsdet = Slogdet().results(x)
        (da,) = Slogdet().vjp((sign_grad, weight.real), (sign, logabsdet), x)
        assert da is not None
        return da


def _ones(like: Node) -> Node:
    return like.graph.full(like.shape, 1, like.dtype)
