"""Checks a call, and says what it returns and costs.

Client and server run the same checks, so they refuse a call in the same words.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gradwire_graph.checks import check_tensor
from gradwire_graph.graph import infer
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec

# Moving a byte takes about as long as this many float32 operations.
WORK_PER_BYTE = 8

# A tensor's name, shape and dtype: plain tuples hash several times faster than a Spec.
Argument = tuple[str, tuple[int, ...], DType]

_Derived = TypeVar("_Derived")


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


@functools.lru_cache(maxsize=4096)
def plan_call(op: str, tensors: tuple[Argument, ...], params: tuple[tuple[str, Hashable], ...]) -> Plan:
    """The plan of a `*_grad` call, given its tensors in the order of their fields."""
    specs = {name: Spec(shape, dtype) for name, shape, dtype in tensors}
    gradient, inputs = GRADIENTS[op](**dict(params), given=tuple(specs)), specs.values()
    try:
        for name in gradient.tensors:
            check_tensor(name, specs.get(name), required=name in gradient.required)
        results = infer(gradient, *inputs)
    except GradwireError as error:
        raise error._reworded(f"{op}: {error}") from None

    read = tuple(name for name in specs if name not in gradient.unread)
    compute = dtypes.compute_dtype(*(spec.dtype for spec in inputs))
    input_bytes, result_bytes = sum(specs[name].nbytes for name in read), sum(spec.nbytes for spec in results)
    work = work_of_flops(gradient.flops(*inputs), compute) + (input_bytes + result_bytes) * WORK_PER_BYTE
    rank = max(len(spec.shape) for spec in inputs)
    return Plan(op, specs, gradient.wire_params(*inputs), read, results, compute, input_bytes, result_bytes, work, rank)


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
