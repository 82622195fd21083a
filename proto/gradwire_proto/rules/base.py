"""What a shape rule is, what it concludes, and the checks that rules share."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import InvalidArgumentError, TooLargeError
from gradwire_proto.spec import Spec

MAX_RANK = 32
MAX_ELEMENTS = 2**48
_MAX_BLAS_SIZE = 2**31 - 1

# Moving a byte takes about as long as this many float32 operations.
WORK_PER_BYTE = 8

_Derived = TypeVar("_Derived")


@dataclass(frozen=True)
class Verdict:
    """What a rule says of a valid call."""

    results: tuple[Spec, ...]
    flops: int = 0
    params: Mapping[str, Any] = field(default_factory=dict)  # in the form that goes on the wire
    unread: tuple[str, ...] = ()  # arguments of which only shape and dtype matter


@dataclass(frozen=True)
class Rule:
    """An op's arguments, named as in its message, and the function that checks them."""

    check: Callable[..., Verdict]
    tensors: tuple[str, ...]  # in the order of their field numbers
    required: tuple[str, ...]
    params: tuple[str, ...] = ()
    dtypes: tuple[DType, ...] = dtypes.INEXACT


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything about a valid call but its values. Plans are cached, and hash by identity."""

    op: str
    specs: Mapping[str, Spec]
    params: Mapping[str, Any]
    read: tuple[str, ...]
    results: tuple[Spec, ...]
    compute: DType
    input_bytes: int
    result_bytes: int
    work: int  # a rough cost, in float32 operations
    rank: int  # the most dimensions of any tensor
    notes: dict[object, Any] = field(default_factory=dict, repr=False)  # see `once_per_plan`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"notes": {}}

    @classmethod
    def from_verdict(cls, op: str, specs: Mapping[str, Spec], verdict: Verdict) -> "Plan":
        read = tuple(name for name in specs if name not in verdict.unread)
        compute = dtypes.compute_dtype(*(spec.dtype for spec in specs.values()))
        input_bytes = sum(specs[name].nbytes for name in read)
        result_bytes = sum(spec.nbytes for spec in verdict.results)
        work = work_of_flops(verdict.flops, compute) + (input_bytes + result_bytes) * WORK_PER_BYTE
        rank = max(len(spec.shape) for spec in specs.values())
        return cls(op, specs, verdict.params, read, verdict.results, compute, input_bytes, result_bytes, work, rank)


def once_per_plan(derive: Callable[[Plan], _Derived]) -> Callable[[Plan], _Derived]:
    """Keeps a function's result for just as long as the plan, which a cache of its own would keep alive.

    The result may refer to the plan only weakly: a busy server seldom collects old cycles.
    """

    @functools.wraps(derive)
    def remembered(plan: Plan) -> Any:
        try:
            return plan.notes[derive]
        except KeyError:
            pass
        return plan.notes.setdefault(derive, derive(plan))

    return remembered


def work_of_flops(flops: int, compute: DType) -> int:
    return flops * (compute.itemsize // 4) * (2 if compute in dtypes.COMPLEX else 1)


def check_tensor(name: str, spec: Spec | None, *, required: bool) -> None:
    if spec is None:
        if required:
            raise InvalidArgumentError(f"{name} is missing")
        return
    if spec.dtype not in dtypes.ALL:
        raise InvalidArgumentError(
            f"{name} has dtype {spec.dtype}, which gradwire cannot send; cast it to float32 or float64"
        )
    if len(spec.shape) > MAX_RANK:
        raise TooLargeError(f"{name} has {len(spec.shape)} dimensions; the limit on rank is {MAX_RANK} (--max-rank)")
    if any(dim < 0 for dim in spec.shape):
        raise InvalidArgumentError(f"{name} has shape {spec.shape}; dimensions cannot be negative")
    # An empty tensor counts too: NumPy cannot describe one whose other dimensions overflow.
    if math.prod(dim for dim in spec.shape if dim) > MAX_ELEMENTS:
        raise TooLargeError(f"{name} has shape {spec.shape}, which is too large: the limit is 2**48 elements")


def check_dtype(name: str, spec: Spec, allowed: tuple[DType, ...] = dtypes.INEXACT) -> None:
    if spec.dtype not in allowed:
        expected = ", ".join(dtype.name for dtype in allowed)
        raise InvalidArgumentError(f"{name} has dtype {spec.dtype}; cast it to one of {expected}")


def check_matrix(name: str, spec: Spec) -> None:
    check_dtype(name, spec)
    if len(spec.shape) < 2:
        raise InvalidArgumentError(
            f"{name} has shape {spec.shape}; expected a matrix or a batch of them (at least 2 dimensions)"
        )


def check_square(name: str, spec: Spec) -> int:
    """Returns the matrices' order."""
    check_matrix(name, spec)
    if spec.shape[-1] != spec.shape[-2]:
        raise InvalidArgumentError(f"{name} has shape {spec.shape}; expected square matrices")
    return spec.shape[-1]


def check_blas_size(name: str, spec: Spec) -> None:
    if spec.size and max(spec.shape[-2:], default=0) > _MAX_BLAS_SIZE:
        raise TooLargeError(f"{name} has shape {spec.shape}; the limit on rows and columns is {_MAX_BLAS_SIZE}")


def check_shape(name: str, spec: Spec, expected: tuple[int, ...], why: str) -> None:
    if spec.shape != expected:
        raise InvalidArgumentError(f"{name} has shape {spec.shape}; expected {expected}, {why}")


def check_cotangent_dtype(
    name: str, spec: Spec, of: str, primal: Spec, allowed: tuple[DType, ...] = dtypes.INEXACT
) -> None:
    if spec.dtype in dtypes.COMPLEX and primal.dtype not in dtypes.COMPLEX:
        raise InvalidArgumentError(
            f"{name} has dtype {spec.dtype} but {of} is {primal.dtype}; a real input takes no complex cotangent"
        )
    check_dtype(name, spec, allowed)


def check_cotangent(name: str, spec: Spec | None, of: str, primal: Spec) -> None:
    if spec is not None:
        check_cotangent_dtype(name, spec, of, primal)
        check_shape(name, spec, primal.shape, f"the shape of {of}")
