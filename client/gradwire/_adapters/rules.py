"""For each forward op: what its backward keeps, and which call that becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec

T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    method: ClassVar[str]  # the client's

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        """The tensors whose values the gradient reads."""
        return ()

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Any) -> dict[str, Any]:
        """The method's arguments. `arrays` are those kept, and then a cotangent or None for each output.

        The first `mapped` dimensions of everything come from vmap, and the op's parameters do not count them.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Inverse(Rule):
    method = "inverse_grad"

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return tuple(outputs)

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        out, out_grad = arrays
        return {"out": out, "out_grad": out_grad}


@dataclass(frozen=True)
class QR(Rule):
    method = "qr_grad"

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return tuple(outputs)

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        q, r, q_grad, r_grad = arrays
        return {"q": q, "r": r, "q_grad": q_grad, "r_grad": r_grad}


@dataclass(frozen=True)
class ROnly(Rule):
    """QR in mode "r"."""

    method = "qr_grad"

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return *inputs, *outputs

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        x, r, r_grad = arrays
        # Mixed precision factorises a 16-bit matrix in float32.
        return {"q": None, "r": r, "r_grad": r_grad, "x": x.astype(r.dtype, copy=False)}


@dataclass(frozen=True)
class LuUnpack(Rule):
    method = "lu_unpack_grad"

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        l_grad, u_grad = arrays
        return {"l_grad": l_grad, "u_grad": u_grad, "x": inputs[0]}


@dataclass(frozen=True)
class Reduction(Rule):
    method = "reduce_grad"
    kind: str
    axes: tuple[int, ...]  # none negative

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return () if self.kind in ("sum", "mean") else tuple(inputs)

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        *kept, out_grad = arrays
        axes = [axis + mapped for axis in self.axes]
        return {"kind": self.kind, "x": (kept or inputs)[0], "out_grad": out_grad, "axis": axes}


@dataclass(frozen=True)
class FillDiagonal(Rule):
    method = "fill_diagonal_grad"
    offset: int
    wrap: bool
    batch_dims: int

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        (out_grad,) = arrays
        return {"out_grad": out_grad, "offset": self.offset, "wrap": self.wrap, "batch_dims": self.batch_dims + mapped}


@dataclass(frozen=True)
class Cholesky(Inverse):
    method = "cholesky_grad"


@dataclass(frozen=True)
class Solve(Rule):
    """The inputs are matrices with equal batch dimensions."""

    method = "solve_grad"

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return inputs[0], *outputs

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        a, out, out_grad = arrays
        return {"a": a.astype(out.dtype, copy=False), "out": out, "out_grad": out_grad}


@dataclass(frozen=True)
class SolveTriangular(Solve):
    method = "solve_triangular_grad"
    lower: bool

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        return super().arguments(inputs, mapped, *arrays) | {"lower": self.lower}


@dataclass(frozen=True)
class Det(Rule):
    method = "det_grad"

    def keep(self, inputs: Sequence[T], outputs: Sequence[T]) -> tuple[T, ...]:
        return tuple(inputs)

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array) -> dict[str, Any]:
        x, out_grad = arrays
        return {"x": x, "out_grad": out_grad}


@dataclass(frozen=True)
class Slogdet(Det):
    method = "slogdet_grad"

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        x, sign_grad, logabsdet_grad = arrays
        return {"x": x, "sign_grad": sign_grad, "logabsdet_grad": logabsdet_grad}


@dataclass(frozen=True)
class Eigh(QR):
    method = "eigh_grad"

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        return dict(zip(("w", "v", "w_grad", "v_grad"), arrays, strict=True))


@dataclass(frozen=True)
class Svd(QR):
    method = "svd_grad"

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        return dict(zip(("u", "s", "vh", "u_grad", "s_grad", "vh_grad"), arrays, strict=True))


@dataclass(frozen=True)
class Lu(QR):
    """The outputs are P, L and U."""

    method = "lu_grad"

    def arguments(self, inputs: Sequence[Spec], mapped: int, *arrays: Array | None) -> dict[str, Any]:
        p, lower, upper, _, l_grad, u_grad = arrays
        return {"p": p, "l": lower, "u": upper, "l_grad": l_grad, "u_grad": u_grad}
