"""What a shape rule is, what it concludes, and the checks that rules share."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.spec import Spec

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
