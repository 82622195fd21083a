"""What the kernels of `qr_grad` need to know of its items."""

from gradwire_graph.ops.linalg import qr
from gradwire_server.ops.layout import Signature


def is_reduced(signature: Signature) -> bool:
    q = signature.inputs[0]
    return q is not None and q.shape[1] == min(signature.results[0].shape)


def pivots_needed(signature: Signature) -> int:
    return qr.pivots_needed(signature.results[0].shape, signature.compute)
