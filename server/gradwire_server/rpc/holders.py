"""The RPCs by which a client says which arrays and results it still needs."""

from gradwire_graph.wire.calls import HOLDER_KEY
from gradwire_graph.wire.reading import read_releases
from gradwire_proto.errors import GradwireError, UnsupportedError
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.held_store import HeldStore
from gradwire_server.admission.holdings import Caller
from gradwire_server.admission.limits import Admission
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.rpc.intake import Context, Intake

_HOLDER_LENGTH = 32
# Past so many open at once, tensors are left to their expiry.
_MAX_KEEPS = 16_384


def caller_of(context: Context, client: str) -> Caller:
    for key, value in context.invocation_metadata():
        if key == HOLDER_KEY:
            return Caller(client, value[:_HOLDER_LENGTH])
    return Caller(client)


class Holders:
    def __init__(self, held: HeldStore, admission: Admission, intake: Intake) -> None:
        self._held = held
        self._admission = admission
        self._intake = intake
        self._keeps = 0

    async def release(self, context: Context, client: str) -> bytes:
        request = await self._intake.request(pb.ReleaseRequest, context, client)
        caller = caller_of(context, client)
        try:
            self._held.results.release(caller, read_releases("Release", request.results))
        except GradwireError as error:
            cause = Cause.UNKNOWN_FIELD if isinstance(error, UnsupportedError) else Cause.MALFORMED
            raise RefusalError(cause, str(error)) from None
        self._held.arrays.release(caller, request.cache_keys, linger=request.linger)
        return pb.ReleaseResponse(server_id=self._held.results.server_id).SerializeToString()

    async def keep(self, context: Context, client: str) -> bytes:
        request = await self._intake.request(pb.KeepRequest, context, client)
        if not (caller := caller_of(context, client)).holder:
            raise RefusalError(Cause.MALFORMED, f"Keep needs the metadata {HOLDER_KEY}")
        if self._keeps >= _MAX_KEEPS:
            return b""
        for key in request.cache_keys:
            self._held.arrays.claim(caller, key)
        for name in request.names:
            self._held.results.claim(caller, name)
        with self._held.holdings.kept_for(caller):
            del request
            self._keeps += 1
            try:
                await self._admission.stopping.wait()
            finally:
                self._keeps -= 1
        return b""
