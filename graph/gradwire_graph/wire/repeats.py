"""Reads the calls of a message that differ from the one before only in their timeouts and inline contents.

It takes only those that are byte for byte as our client writes them, and is several times as quick as protobuf.
"""

import struct
from collections import deque
from collections.abc import Sequence

from gradwire_graph.plans import Plan, once_per_plan
from gradwire_graph.wire import calls, losses
from gradwire_graph.wire.calls import Received
from gradwire_proto import framing
from gradwire_proto.v1 import service_pb2

# The calls that come next in a valid serialised ComputeRequest, and where they end.
Repeats = tuple[deque[Received], int]


def of_gradient(plan: Plan, request: bytes, at: int) -> Repeats:
    """Calls of a plan that bring all their contents, and ask for no report."""
    return _gradient_layout(plan).read(Received(plan, {}, (), {}, 0, False), request, at)


def of_program(call: Received, message: service_pb2.Call, request: bytes, at: int) -> Repeats:
    """Calls like one that has been accepted from this message, which name its graph and its held tensors."""
    program = getattr(message, call.plan.op)
    # Contents that come with a key must be checked against it in every call.
    if not program.graph_digest or len(call.held) < len(call.keys):
        return deque(), at
    pieces = losses.pieces_by_digest(call.plan, call.keys, program)
    return _Layout(call.plan, [calls.reports(timed=call.timed, profiled=call.profiled), *pieces]).read(
        call, request, at
    )


@once_per_plan
def _gradient_layout(plan: Plan) -> "_Layout":
    start, inline = calls.frame(plan, False, False)
    return _Layout(plan, [start, *[piece for name, header in inline for piece in (header, name)]])


class _Layout:
    """A call as a field of a ComputeRequest: fixed bytes, with gaps for its timeout and its contents."""

    def __init__(self, plan: Plan, pieces: Sequence[bytes | str]) -> None:
        """The pieces are those of a serialised Call, with a tensor's name in place of its contents."""
        fixed, self._names = [b""], []
        for piece in pieces:
            if isinstance(piece, bytes):
                fixed[-1] += piece
            else:
                fixed.append(b"")
                self._names.append(piece)
        sizes = [plan.specs[name].nbytes for name in self._names]
        length = sum(map(len, fixed)) + sum(sizes)
        opening = framing.before_timeout(service_pb2.ComputeRequest.CALLS_FIELD_NUMBER, length)
        tensors = "".join([f"{len(before)}s{size}s" for before, size in zip(fixed, sizes, strict=False)])
        self._struct = struct.Struct(f"<{len(opening)}sd{tensors}{len(fixed[-1])}s")
        self._fixed = opening, *fixed

    def read(self, model: Received, request: bytes, at: int) -> Repeats:
        found = deque[Received]()
        while request.startswith(self._fixed[0], at):  # which has the call's length
            parts = self._struct.unpack_from(request, at)
            if parts[::2] != self._fixed or not (timeout := parts[1]) >= 0:
                break
            contents = dict(zip(self._names, parts[3::2], strict=True))
            found.append(
                Received(model.plan, contents, (), model.keys, timeout, model.timed, model.held, model.profiled)
            )
            at += self._struct.size
        return found, at
