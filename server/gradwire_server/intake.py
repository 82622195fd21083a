"""Reads and writes an RPC's messages, so that no client can fill the server's memory or hold it for ever."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gradwire_proto import chunks, fields, framing
from gradwire_proto.dtypes import Contents
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.budget import Budget
from gradwire_server.config import Config
from gradwire_server.refusal import Cause, RefusalError

Context: TypeAlias = Any  # grpc.aio.ServicerContext, on bytes
_Request = TypeVar("_Request", bound=Message)

# gRPC buffers this much of each RPC before we read it.
WINDOW_BYTES = 4 * chunks.CHUNK_BYTES
# A call has about this many fields at most, apart from its tensors' contents.
_FIELDS_PER_CALL = 64


class FirstMessage:
    """An RPC's first message. For the length of a `with` block, it holds the slot that it was read in."""

    def __init__(self, slots: Budget, client: str, data: bytes) -> None:
        self._slots: Budget | None = slots
        self._client = client
        self._data = data
        self._large = len(data) > WINDOW_BYTES

    def take(self) -> bytes:
        data, self._data = self._data, b""
        return data

    async def wait_for(self, budget: Budget, nbytes: int) -> None:
        """Take the memory for the message's calls. A large one keeps its slot meanwhile, which holds back others."""
        if not self._large:
            self.__exit__()
        await budget.take(self._client, nbytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._slots:
            self._slots.give(self._client, 1)
            self._slots = None


class Intake:
    def __init__(self, config: Config) -> None:
        self._config = config
        # A message's size is not known until it has been read, so what is limited is how many are read at once.
        slots = max(4, min(64, config.max_queued_bytes // (16 * config.max_message_bytes)))
        self._slots = Budget(slots, slots // 2, config.max_waiting)

    async def first_message(self, context: Context, client: str) -> FirstMessage:
        await self._slots.take(client, 1)
        try:
            async with asyncio.timeout(self._config.stall_seconds):
                data: bytes = await context.read()
            if data is grpc.aio.EOF:  # type: ignore[comparison-overlap]
                raise RefusalError(Cause.MALFORMED, "the RPC has no message")
        except BaseException as error:
            self._slots.give(client, 1)
            if isinstance(error, TimeoutError):
                raise self._stall("send its message") from None
            raise
        return FirstMessage(self._slots, client, data)

    async def request(self, kind: type[_Request], context: Context, client: str) -> _Request:
        """The message of an RPC that needs no memory beyond it."""
        with await self.first_message(context, client) as first:
            return self.parse(kind, first.take())

    def parse(self, kind: type[_Request], data: bytes) -> _Request:
        name, request = kind.DESCRIPTOR.name, kind()
        # Parsed, two bytes can take a hundred.
        most = _FIELDS_PER_CALL * self._config.max_calls_per_message
        if len(data) > WINDOW_BYTES and framing.count_fields(data, kind.DESCRIPTOR, most) > most:
            raise RefusalError(
                Cause.TOO_LARGE,
                f"the message has more than {most:,} fields, {_FIELDS_PER_CALL} for each call that "
                "the server's limit allows (--max-calls-per-message)",
            )
        try:
            request.ParseFromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise RefusalError(Cause.MALFORMED, f"the message is not a valid {name}") from None
        if (number := fields.unknown_field(request)) is not None:
            raise RefusalError(Cause.UNKNOWN_FIELD, f"{name} has an unknown field, number {number}")
        return request

    async def receive_chunks(self, context: Context, assembler: chunks.Assembler) -> None:
        """Until the stream ends, or has brought too much."""
        try:
            async with asyncio.timeout(self._config.stall_seconds) as clock:
                # Only a chunk's worth of bytes is progress, or a trickle could keep a grant.
                milestone = assembler.missing - chunks.CHUNK_BYTES
                while assembler.missing >= 0 and (data := await context.read()) is not grpc.aio.EOF:
                    assembler.add(self._chunk(data))
                    if assembler.missing <= milestone:
                        milestone = assembler.missing - chunks.CHUNK_BYTES
                        clock.reschedule(asyncio.get_running_loop().time() + self._config.stall_seconds)
        except TimeoutError:
            raise self._stall("send its next MiB") from None

    async def send(self, context: Context, messages: Iterable[bytes]) -> None:
        try:
            for message in messages:
                async with asyncio.timeout(self._config.stall_seconds):
                    await context.write(message)
        except TimeoutError:
            raise self._stall("read its result") from None

    def _chunk(self, data: bytes) -> Contents:
        if (chunk := chunks.payload(data)) is not None:
            return chunk
        message = self.parse(pb.ComputeLargeRequest, data)
        if not message.HasField("chunk"):
            raise RefusalError(Cause.MALFORMED, "only chunks may follow a ComputeLarge call")
        return message.chunk

    def _stall(self, what: str) -> RefusalError:
        return RefusalError(
            Cause.STALLED, f"the client did not {what} within {self._config.stall_seconds:g} s (--stall-seconds)"
        )
