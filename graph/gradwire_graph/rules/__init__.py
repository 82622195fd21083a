"""The shape rules. Client and server run the same rule, so they refuse a call in the same words."""

import functools
from collections.abc import Hashable

from gradwire_graph.checks import check_tensor
from gradwire_graph.rules import fill_diagonal, inverse, linalg, lu_unpack, qr, reductions
from gradwire_graph.rules.base import Plan, Rule
from gradwire_proto.dtypes import DType
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec

RULES: dict[str, Rule] = {
    "inverse_grad": inverse.RULE,
    "lu_unpack_grad": lu_unpack.RULE,
    "qr_grad": qr.RULE,
    "reduce_grad": reductions.RULE,
    "fill_diagonal_grad": fill_diagonal.RULE,
    "solve_grad": linalg.SOLVE,
    "solve_triangular_grad": linalg.SOLVE_TRIANGULAR,
    "cholesky_grad": linalg.CHOLESKY,
    "det_grad": linalg.DET,
    "slogdet_grad": linalg.SLOGDET,
}

# A tensor's name, shape and dtype: plain tuples hash several times faster than a Spec.
Argument = tuple[str, tuple[int, ...], DType]


@functools.lru_cache(maxsize=4096)
def plan_call(op: str, tensors: tuple[Argument, ...], params: tuple[tuple[str, Hashable], ...]) -> Plan:
    """Check a call, given its tensors in the order of their fields, and say what it returns and costs."""
    rule = RULES[op]
    specs = {name: Spec(shape, dtype) for name, shape, dtype in tensors}
    try:
        for name in rule.tensors:
            check_tensor(name, specs.get(name), required=name in rule.required)
        verdict = rule.check(**{name: specs.get(name) for name in rule.tensors}, **dict(params))
    except GradwireError as error:
        raise type(error)(f"{op}: {error}") from None
    return Plan.from_verdict(op, specs, verdict)
