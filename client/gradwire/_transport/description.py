"""What a server says of itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gradwire_proto.codec import DTYPES_BY_CODE
from gradwire_proto.v1 import service_pb2


@dataclass(frozen=True, kw_only=True)
class Description:
    """A server's release, device, ops and limits."""

    version: str
    device: str  # "cpu" or "cuda:N"
    device_name: str
    ops: Mapping[str, tuple[str, ...]]  # the names of the dtypes that each op takes
    reductions: Mapping[str, tuple[str, ...]]  # likewise for each kind of `reduce_grad`
    limits: Mapping[str, int]
    # The ops that the graph of a loss may use, each with the types of its attributes.
    graph_ops: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Its load, held memory, evictions, compiles and cache hits. They differ from one moment to the next.
    usage: Mapping[str, float] = field(default_factory=dict, compare=False)


def read_description(reply: service_pb2.DescribeResponse) -> Description:
    return Description(
        version=reply.version,
        device=reply.device,
        device_name=reply.device_name,
        ops=_dtypes_by_name(reply.ops),
        reductions=_dtypes_by_name(reply.reductions),
        limits={limit.name: value for limit, value in reply.limits.ListFields()},
        graph_ops={op.name: {each.name: each.type for each in op.attributes} for op in reply.graph_ops},
        usage={each.name: getattr(reply.usage, each.name) for each in reply.usage.DESCRIPTOR.fields},
    )


def _dtypes_by_name(ops: Iterable[service_pb2.OpInfo]) -> dict[str, tuple[str, ...]]:
    return {op.name: tuple(DTYPES_BY_CODE[code].name for code in op.dtypes if code in DTYPES_BY_CODE) for op in ops}
