"""The shape rule of `fill_diagonal_grad`."""

from gradwire_graph.rules.base import Rule, Verdict
from gradwire_proto import dtypes
from gradwire_proto.errors import InvalidArgumentError
from gradwire_proto.spec import Spec


def check(name: str, spec: Spec, offset: int, wrap: int, batch_dims: int) -> Verdict:
    if batch_dims < 0:
        raise InvalidArgumentError(f"batch_dims is {batch_dims}; it cannot be negative")
    item = spec.shape[batch_dims:]
    after = f" after batch_dims={batch_dims}" if batch_dims else ""
    if len(item) < 2:
        raise InvalidArgumentError(f"{name} has shape {spec.shape}; expected at least 2 dimensions{after}")
    if len(item) > 2 and len(set(item)) > 1:
        raise InvalidArgumentError(
            f"{name} has shape {spec.shape}; expected a matrix or equal dimensions{after} "
            "(for a batch of matrices, set batch_dims)"
        )
    # Any offset past the last column fills nothing, and this way it fits the wire's 64 bits.
    offset = max(-item[-1], min(offset, item[-1]))
    return Verdict((spec,), params={"offset": offset, "wrap": wrap, "batch_dims": batch_dims})


RULE = Rule(
    lambda out_grad, **params: check("out_grad", out_grad, **params),
    tensors=("out_grad",),
    required=("out_grad",),
    params=("offset", "wrap", "batch_dims"),
    dtypes=dtypes.ALL,
)
