"""Checks a call. Client and server run the same checks, so they refuse a call in the same words."""

import functools
from collections.abc import Hashable

from gradwire_graph.checks import check_tensor
from gradwire_graph.graph import infer
from gradwire_graph.ops.gradients import GRADIENTS
from gradwire_graph.rules.base import Plan, Verdict
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec

RULES = GRADIENTS

# A tensor's name, shape and dtype: plain tuples hash several times faster than a Spec.
Argument = tuple[str, tuple[int, ...], DType]


@functools.lru_cache(maxsize=4096)
def plan_call(op: str, tensors: tuple[Argument, ...], params: tuple[tuple[str, Hashable], ...]) -> Plan:
    """Check a call, given its tensors in the order of their fields, and say what it returns and costs."""
    specs = {name: Spec(shape, dtype) for name, shape, dtype in tensors}
    gradient, inputs = GRADIENTS[op](**dict(params), given=tuple(specs)), specs.values()
    try:
        for name in gradient.tensors:
            check_tensor(name, specs.get(name), required=name in gradient.required)
        results = infer(gradient, *inputs)
    except GradwireError as error:
        raise type(error)(f"{op}: {error}") from None
    verdict = Verdict(results, gradient.flops(*inputs), gradient.wire_params(*inputs), gradient.unread)
    return Plan.from_verdict(op, specs, verdict)
