"""The shape rule of `inverse_grad`."""

from gradwire_graph.checks import check_cotangent, check_square
from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto.spec import Spec


def _check(out: Spec, out_grad: Spec) -> Verdict:
    n = check_square("out", out)
    check_cotangent("out_grad", out_grad, "out", out)
    return Verdict((out,), flops=4 * n * out.size)


RULE = Rule(_check, tensors=("out", "out_grad"), required=("out", "out_grad"))
