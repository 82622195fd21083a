"""What to send: an op, a shape and a dtype, as a few ready requests with different values."""

import math
import re
from dataclasses import dataclass

import numpy as np

from gradwire._calls.request import Request, build_request
from gradwire._cli.load.inputs import MATRIX_CALLS, SQUARE_ONLY, Random
from gradwire_graph.checks import check_matrix, check_square, check_tensor
from gradwire_graph.ops.gradients import KINDS
from gradwire_proto import dtypes
from gradwire_proto.dtypes import Array, DType
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec

OP_NAMES = (*MATRIX_CALLS, "lu_unpack", "fill_diagonal", *KINDS)

# Calls take turns among several inputs, so that a result that reaches the wrong call is a wrong result.
_VARIANTS = 7
_VARIANTS_BYTES = 64 << 20


@dataclass(frozen=True)
class Workload:
    op: str
    shape: tuple[int, ...]  # of the forward op's input
    dtype: DType
    axes: tuple[int, ...] | None = (-1,)
    weight: float = 1.0

    def __str__(self) -> str:
        axes = "all" if self.axes is None else ",".join(map(str, self.axes))
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.dtype}" + f" axis {axes}" * (self.op in KINDS)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def requests(self) -> list[Request]:
        try:
            check_tensor("x", spec := Spec(self.shape, self.dtype), required=True)
            if self.op not in (*KINDS, "fill_diagonal"):
                (check_square if self.op in SQUARE_ONLY else check_matrix)("x", spec)
            count = max(1, min(_VARIANTS, _VARIANTS_BYTES // self.nbytes))
            return [self._request(Random(np.random.default_rng(seed), self.dtype)) for seed in range(count)]
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot send {self}: {error}") from None

    def _request(self, random: Random) -> Request:
        if self.op in KINDS:
            return self._reduction(random)
        if self.op == "fill_diagonal":
            tensors, batch_dims = {"out_grad": random(self.shape)}, max(len(self.shape) - 2, 0)
            return build_request("fill_diagonal_grad", tensors, offset=0, wrap=False, batch_dims=batch_dims)

        *batch, m, n = self.shape
        if self.op == "lu_unpack":
            k = min(m, n)
            return build_request("lu_unpack_grad", {"l_grad": random((*batch, m, k)), "u_grad": random((*batch, k, n))})
        return MATRIX_CALLS[self.op](self.shape, random)

    def _reduction(self, random: Random) -> Request:
        rank = len(self.shape)
        kept = [dim for axis, dim in enumerate(self.shape) if self.axes and not {axis, axis - rank} & set(self.axes)]
        x: Array | Spec = Spec(self.shape, self.dtype)
        if self.op == "prod":  # near 1, so that the products stay in range
            x = random(self.shape, lambda a: 1 + a / math.sqrt(a.size / math.prod(kept)) / 4)
        elif self.op not in ("sum", "mean"):
            x = random(self.shape)
        return build_request("reduce_grad", {"x": x, "out_grad": random(tuple(kept))}, kind=self.op, axes=self.axes)


def parse_op(text: str) -> str:
    name = text.strip().lower().removesuffix("_grad")
    name = {"reduce": "sum", "inv": "inverse"}.get(name, name)
    if name not in OP_NAMES:
        raise ValueError(f"{text!r} is not an op; expected one of {', '.join(OP_NAMES)}")
    return name


def parse_shape(text: str) -> tuple[int, ...]:
    dims = re.split(r"\s*[,xX×]\s*", text.strip("()[], "))
    if not all(dim.isdecimal() and int(dim) > 0 for dim in dims):
        raise ValueError(f"{text!r} is not a shape; expected positive integers, such as 32,32 or 64x8x8")
    return tuple(map(int, dims))


def parse_dtype(text: str) -> DType:
    by_name = {dtype.name: dtype for dtype in dtypes.ALL}
    if text.strip().lower() not in by_name:
        raise ValueError(f"{text!r} is not a dtype; expected one of {', '.join(by_name)}")
    return by_name[text.strip().lower()]


def parse_axes(text: str) -> tuple[int, ...] | None:
    if text.strip().lower() == "all":
        return None
    if not re.fullmatch(r"-?\d+(, *-?\d+)*", text.strip()):
        raise ValueError(f"{text!r} is not an axis; expected 'all' or integers, such as 1 or 0,2")
    return tuple(map(int, text.split(",")))


def parse_mix_entry(text: str, default: Workload) -> Workload:
    """OP[:SHAPE[:DTYPE[:AXIS]]][=WEIGHT]. What is left out is taken from `default`."""
    fields, _, weight = text.partition("=")
    op, shape, dtype, axes, *extra = *fields.split(":"), "", "", ""
    if any(extra) or not re.fullmatch(r"(\d*\.?\d+)?", weight) or not float(weight or 1) > 0:
        raise ValueError(f"{text!r} is not OP[:SHAPE[:DTYPE[:AXIS]]][=WEIGHT], such as qr:64x8:float64=3")
    return Workload(
        parse_op(op),
        parse_shape(shape) if shape else default.shape,
        parse_dtype(dtype) if dtype else default.dtype,
        parse_axes(axes) if axes else default.axes,
        float(weight or 1),
    )
