"""Eigenvalues, singular values and pivoted LU, of stacks of matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire_graph.checks import Shape, check_blas_size, check_matrix, check_square
from gradwire_graph.graph import Gradients, Node, Stackwise, Step, apply, where
from gradwire_graph.ops import factorisations, spectra
from gradwire_graph.ops.factorisations import Checked, Lu
from gradwire_graph.ops.gradients.decompositions import lu_gradient
from gradwire_graph.ops.indexing import Scatter
from gradwire_graph.ops.library import LibraryOp, of_finite, scipy_module
from gradwire_graph.ops.linalg import Inverse, LuUnpack
from gradwire_graph.ops.shape_ops import (
    Diagonal,
    DiagonalMatrix,
    Embed,
    padded,
    tril,
)
from gradwire_graph.ops.sources import diagonals, indices
from gradwire_graph.ops.spectra import as_column, as_row, undefined_in_columns
from gradwire_proto.dtypes import COMPLEX64, HALF, INT32, Array, compute_dtype, real_dtype
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

_DRIVERS = "ev", "evd", "evr", "evx"


class FromLower(Stackwise):
    """Marks a matrix of which the next op reads only the lower triangle, as that of a Hermitian matrix.

    It gets the derivative of what was read. `matrices/hermitian.py` makes that Hermitian for a variable that is.
    """

    name = "from_lower"

    def infer(self, a: Spec) -> Spec:
        check_square("a", a)
        return a

    def body(self, a: Node) -> Node:
        return a

    def vjp(self, g: Node, out: Node, a: Node) -> Gradients:
        return [where(diagonals(a, 0, 0), g.real, tril(g + g.mH))]


class Eigh(Stackwise):
    """Ascending eigenvalues, and the eigenvectors as columns. It reads the lower triangle."""

    name = "eigh"

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_square("a", a)
        check_blas_size("a", a)
        return Spec(a.shape[:-1], real_dtype(a.dtype)), a

    def flops(self, *inputs: Spec) -> int:
        return 20 * inputs[0].size * (inputs[0].shape[-1] + 100)

    def body(self, a: Node) -> list[Node]:
        return _if_converged(*EighRoutine().results(a))

    def vjp(self, g: Gradients, out: Step, a: Node) -> Gradients:
        return [spectra.eigh_gradient(out[0], out[1], g[0], g[1], spectra.structural_uses(*g))]

    def check_tangents(self, tangents: Gradients, out: Step) -> Gradients:
        return tangents[0], undefined_in_columns(tangents[1], spectra.is_repeated(out[0]))


class EighByDriver(Eigh):
    """As `Eigh`. On a CPU the vectors have the signs and phases that one of LAPACK's drivers gives them."""

    name = "eigh_by_driver"
    driver: str
    lower: bool  # which triangle the driver works in
    subset: Shape = ()  # the first and last vector to ask it for, if not all

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        specs, subset = super().infer(a), self.subset
        if self.driver not in _DRIVERS:
            raise InvalidArgumentError(f"driver is {self.driver!r}; expected one of {', '.join(_DRIVERS)}")
        if subset and not (len(subset) == 2 and 0 <= subset[0] <= subset[1] < a.shape[-1]):
            raise InvalidArgumentError(f"subset is {subset}; expected two indices in order, less than {a.shape[-1]}")
        if subset and self.driver not in ("evr", "evx"):
            raise InvalidArgumentError(f"the driver {self.driver} cannot compute a subset")
        return specs

    def body(self, a: Node) -> list[Node]:
        return _if_converged(*EighRoutine(self.driver, self.lower, self.subset).results(a))


class Svd(Stackwise):
    """U, the descending singular values, and Vᴴ. With `complete`, U and V are square."""

    name = "svd"
    complete: bool

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_matrix("a", a)
        check_blas_size("a", a)
        *batch, m, n = a.shape
        if not (k := min(m, n)) and self.complete:
            raise InvalidArgumentError(f"a has shape {a.shape}, and an empty matrix has no complete factors")
        u, vh = ((m, m), (n, n)) if self.complete else ((m, k), (k, n))
        return Spec((*batch, *u), a.dtype), Spec((*batch, k), real_dtype(a.dtype)), Spec((*batch, *vh), a.dtype)

    def flops(self, *inputs: Spec) -> int:
        u, s, vh = self.infer(*inputs)
        return 20 * (u.size + vh.size) * (s.shape[-1] + 100)

    def body(self, a: Node) -> list[Node]:
        return _if_converged(*SvdRoutine(self.complete).results(a))

    def vjp(self, g: Gradients, out: Step, a: Node) -> Gradients:
        (u, s, vh), (u_grad, s_grad, vh_grad) = out, g
        k = s.shape[-1]
        if u_grad and _is_within(u_grad, -1, k):
            u, u_grad = u.part(-1, 0, k), u_grad.part(-1, 0, k)
        if vh_grad and _is_within(vh_grad, -2, k):
            vh, vh_grad = vh.part(-2, 0, k), vh_grad.part(-2, 0, k)
        uses = spectra.structural_uses(s_grad, u_grad, vh_grad and vh_grad.mT)
        return [spectra.svd_gradient(u, s, vh.mH, (u_grad, s_grad, vh_grad and vh_grad.mH), uses)]

    def check_tangents(self, tangents: Gradients, out: Step) -> Gradients:
        (u, s, vh), (du, ds, dvh) = out, tangents
        k, vanishes = s.shape[-1], s <= spectra.tolerance(s)

        def checked(tangent: Node | None, vectors: Node) -> Node | None:
            rows, width = vectors.shape[-2:]
            loose = spectra.is_repeated(s) | vanishes if rows > k or u.is_complex else spectra.is_repeated(s)
            # The columns beyond the values are a cluster at zero.
            (column,) = indices(s.graph, (width,))
            extra = (column >= k) & (
                vanishes.reduce("max", -1, keepdims=True) | (column >= (k if width > k + 1 else width))
            )
            return undefined_in_columns(tangent, padded(loose, -1, width) | extra)

        dv = checked(dvh and dvh.mT, vh.mT)
        return checked(du, u), ds, dv and dv.mT


def _is_within(x: Node, axis: int, length: int) -> bool:
    """Whether it is built from slices' cotangents that all lie in the first `length` places of an axis."""
    if not isinstance(x.op, Embed):
        return False
    runs = [
        (window.starts[axis], window.steps[axis], part.shape[axis])
        for window, part in zip(x.op.windows, x.inputs, strict=True)
    ]
    return all(max(start, start + stride * (count - 1)) < length for start, stride, count in runs)


class EighRoutine(LibraryOp):
    """The results of `Eigh`, and the "not converged" codes."""

    name, public, temporaries = "eigh_routine", False, 8
    driver: str = "evd"  # which is NumPy's
    lower: bool = True
    subset: Shape = ()

    @property
    def holds_gil(self) -> bool:
        return self.driver != "evd"

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        return *Eigh().infer(a), Spec(a.shape[:-2], INT32)

    def flops(self, *inputs: Spec) -> int:
        return Eigh().flops(*inputs)

    def evaluate(self, a: Array) -> Any:
        return _with_codes(self._decomposed, np.tril(a))

    def _decomposed(self, a: Array) -> Any:
        a = a if self.lower else a.conj().swapaxes(-1, -2)
        if self.driver == "evd":
            return np.linalg.eigh(a, "L" if self.lower else "U")
        w, v = np.empty(a.shape[:-1], a.real.dtype), np.empty_like(a)
        eigh = functools.partial(scipy_module("linalg").eigh, lower=self.lower, driver=self.driver, check_finite=False)
        for item in np.ndindex(a.shape[:-2]):
            w[item], v[item] = eigh(a[item])
            if self.subset:  # LAPACK finds a few vectors in another way, and the derivative needs them all
                chosen = v[item][:, self.subset[0] : self.subset[1] + 1]
                overlap = np.sum(chosen.conj() * eigh(a[item], subset_by_index=self.subset)[1], 0)
                chosen *= np.divide(overlap, abs(overlap), out=np.ones_like(overlap), where=abs(overlap) > 0.5)
        return w, v


class SvdRoutine(LibraryOp):
    """The results of `Svd`, and the "not converged" codes."""

    name, public, temporaries = "svd_routine", False, 12
    complete: bool

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        return *Svd(self.complete).infer(a), Spec(a.shape[:-2], INT32)

    def flops(self, *inputs: Spec) -> int:
        return Svd(self.complete).flops(*inputs)

    def evaluate(self, a: Array) -> Any:
        return _with_codes(lambda a: np.linalg.svd(a, full_matrices=self.complete), a)


def _if_converged(*results: Node) -> list[Node]:
    return [Checked("not converged")(each, results[-1]) for each in results[:-1]]


def _with_codes(decompose: Callable[[Array], Any], a: Array) -> tuple[Array, ...]:
    """NumPy fails a whole stack for one matrix. Then each is tried alone, and those that fail give NaN and a code."""
    codes = np.zeros(a.shape[:-2], INT32)
    try:
        return *of_finite(decompose, a), codes
    except np.linalg.LinAlgError:
        for item in np.ndindex(codes.shape):
            try:
                of_finite(decompose, a[item])
            except np.linalg.LinAlgError:
                codes[item] = 1
    return *of_finite(decompose, np.where(codes[..., None, None], np.nan, a)), codes


class Eig(LibraryOp):
    """Eigenvalues and eigenvectors, always complex. Each vector has length 1, and its largest element is real."""

    name, on_host, temporaries = "eig", True, 10

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_square("a", a)
        check_blas_size("a", a)
        dtype = compute_dtype(a.dtype, COMPLEX64)
        return Spec(a.shape[:-1], dtype), Spec(a.shape, dtype)

    def flops(self, *inputs: Spec) -> int:
        return 200 * inputs[0].size * (inputs[0].shape[-1] + 100)

    def evaluate(self, a: Array) -> Any:
        return of_finite(np.linalg.eig, a.astype("f") if a.dtype in HALF else a)

    def vjp(self, g: Gradients, out: Step, a: Node) -> Gradients:
        """V⁻ᴴ (diag(dw) + conj(F) ∘ Vᴴ dV) Vᴴ, once dV has lost what the vectors' length and phase would undo."""
        (w, v), (w_grad, v_grad) = out, g
        inverse = Inverse()(v)
        faults = [(factorisations.DEFECTIVE, abs(inverse) > 0.1 / math.sqrt(spectra.epsilon(v)))]
        inner = DiagonalMatrix()(w_grad or w * 0)
        if v_grad:
            along = as_row(Diagonal()(v.mH @ v_grad))
            size = where(v.imag.equals(0), abs(v.real), 0)
            (row, _), n = indices(a.graph, a.shape[-2:]), a.shape[-1]
            largest = where(size.equals(size.reduce("max", -2, keepdims=True)), row, n)
            is_real = row.equals(largest.reduce("min", -2, keepdims=True))
            free = v_grad - v * along.real - apply("complex", 0, spectra.over(along.imag, v.real, unless=~is_real))
            cluster = spectra.clusters(w)
            inner += where(cluster, 0, v.mH @ free / where(cluster, 1, as_row(w) - as_column(w)).conj())
            used = spectra.structural_uses(w, v_grad)
            assert used
            faults.append((factorisations.BASIS, as_row(spectra.is_repeated(w) & used.vectors)))
        return [spectra.checked(inverse.mH @ inner @ v.mH, faults)]

    def check_tangents(self, tangents: Gradients, out: Step) -> Gradients:
        return tangents[0], undefined_in_columns(tangents[1], spectra.is_repeated(out[0]))


class LuFactor(Stackwise):
    """With a[order] = L U for matrices of any shape: both factors packed together, and the order as int32."""

    name = "lu_factor"

    def infer(self, a: Spec) -> tuple[Spec, ...]:
        check_matrix("a", a)
        check_blas_size("a", a)
        return a, Spec(a.shape[:-1], INT32)

    def flops(self, *inputs: Spec) -> int:
        *batch, m, n = inputs[0].shape
        return 2 * math.prod(batch) * max(m, n) ** 3

    def body(self, a: Node) -> tuple[Node, Node]:
        """Rows and columns of zeros make the matrix square, and are never chosen as pivots."""
        m, n = a.shape[-2:]
        packed, order, _, _ = Lu().results(padded(padded(a, -1, max(m, n)), -2, max(m, n)))
        return packed.part(-2, 0, m).part(-1, 0, n), order.part(-1, 0, m)

    def vjp(self, g: Gradients, out: Step, a: Node) -> Gradients:
        (packed, order), packed_grad = out, g[0]
        assert packed_grad
        k = min(a.shape[-2:])
        lower, upper = LuUnpack().results(packed)
        gradient = lu_gradient(lower, upper, packed_grad.part(-1, 0, k), packed_grad.part(-2, 0, k))
        return [Scatter(a.shape[-2], len(a.shape) - 2)(gradient, order)]
