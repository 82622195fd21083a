"""Reads and writes an RPC's messages, so that no client can fill the server's memory or hold it for ever."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Self, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gradwire_proto import chunks, fields, framing
from gradwire_proto.dtypes import Contents
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.admission.budget import Budget
from gradwire_server.admission.refusal import Cause, RefusalError
from gradwire_server.config import Config

Context: TypeAlias = Any  # grpc.aio.ServicerContext, on bytes
_Request = TypeVar("_Request", bound=Message)

# gRPC buffers this much of each RPC before we read it.
WINDOW_BYTES = 4 * chunks.CHUNK_BYTES
# A call has about this many fields at most, apart from its tensors' contents.
_FIELDS_PER_CALL = 64
_MANY_SLOTS, _SLOTS_PER_CLIENT, _STREAMS_PER_CLIENT, _CLIENTS_REMEMBERED = 1024, 16, 64, 4096
# No message of the Python client's takes this long to check, except for a large program, the first time.
_LONG_SECONDS, _REST_FACTOR = 0.05, 2
# A client that hears nothing for five seconds sends a ping. On a slow link that would wait behind its own chunks.
_PROGRESS_SECONDS = 1.0


class EndOfStreamError(RefusalError):
    pass


class Arrival:
    """A message that has been read. For the length of a `with` block, it holds the slot that it was read in."""

    def __init__(self, slots: Budget | None, client: str, data: bytes) -> None:
        self.time = time.monotonic()
        self.cpu_time = time.thread_time()
        self._slots = slots
        self._client = client
        self._data = data
        self._large = len(data) > WINDOW_BYTES

    def take(self) -> bytes:
        data, self._data = self._data, b""
        return data

    def release_if_small(self) -> None:
        """A large message keeps its slot while it waits for memory, which holds back others like it."""
        if not self._large:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        if self._slots:
            self._slots.give(self._client, 1)
            self._slots = None


class Intake:
    """A message's size is not known until it has been read, so what is limited is how many are read at once.

    A client that has sent only small messages has many more slots to share, since on a slow link each takes long.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        few = max(4, min(64, config.max_queued_bytes // (16 * config.max_message_bytes)))
        few = few if config.max_message_bytes > WINDOW_BYTES else _MANY_SLOTS
        self._few = Budget(few, min(few // 2, _SLOTS_PER_CLIENT), config.max_waiting)
        self._many = Budget(_MANY_SLOTS, _SLOTS_PER_CLIENT, config.max_waiting)
        self._streams: Counter[str] = Counter()
        self._slots_of: dict[str, Budget] = {}
        self._resting: dict[str, float] = {}  # until when each client must leave the event loop to others

    async def read(self, context: Context, client: str) -> Arrival:
        """Raises EndOfStreamError if there is no message."""
        slots = self._slots_of.get(client, self._few)
        await slots.take(client, 1)
        try:
            return Arrival(slots, client, await self._next_message(context, client))
        except BaseException:
            slots.give(client, 1)
            raise

    async def answer_each(self, context: Context, client: str, answer: Callable[[Arrival], Awaitable[None]]) -> None:
        """For a lasting stream, which is always being read and so keeps a slot. Without one it ends at once."""
        if self._streams[client] >= _STREAMS_PER_CLIENT or self._streams.total() >= _MANY_SLOTS:
            return
        self._streams[client] += 1
        try:
            while self._slots_of.get(client) is self._many:
                await answer(Arrival(None, client, await self._next_message(context, client)))
        except EndOfStreamError:
            return
        finally:
            self._streams -= Counter([client])

    async def _next_message(self, context: Context, client: str) -> bytes:
        try:
            async with asyncio.timeout(self._config.stall_seconds):
                data: bytes = await context.read()
        except TimeoutError:
            raise self._stall("send its message") from None
        if data is grpc.aio.EOF:  # type: ignore[comparison-overlap]
            raise EndOfStreamError(Cause.MALFORMED, "the RPC has no message")
        if client not in self._slots_of or len(data) > WINDOW_BYTES:
            self._note_size(client, len(data))
        while self._resting and (pause := self._rest_left(client)) > 0:
            await asyncio.sleep(pause)
        return data

    def charge(self, client: str, arrival: Arrival) -> None:
        """A client whose message has held up the event loop must now leave it to others for longer."""
        now = time.monotonic()
        # Time in which other threads or processes ran is not its doing.
        if now - arrival.time > _LONG_SECONDS and (seconds := time.thread_time() - arrival.cpu_time) > _LONG_SECONDS:
            self._resting[client] = now + _REST_FACTOR * seconds

    def _rest_left(self, client: str) -> float:
        now = time.monotonic()
        self._resting = {name: until for name, until in self._resting.items() if until > now}
        return self._resting.get(client, now) - now

    def _note_size(self, client: str, nbytes: int) -> None:
        self._slots_of[client] = self._few if nbytes > WINDOW_BYTES else self._many
        if len(self._slots_of) > _CLIENTS_REMEMBERED:
            del self._slots_of[next(iter(self._slots_of))]

    async def request(self, kind: type[_Request], context: Context, client: str) -> _Request:
        """The message of an RPC that needs no memory beyond it."""
        with await self.read(context, client) as arrival:
            if len(data := arrival.take()) > WINDOW_BYTES:
                raise RefusalError(Cause.TOO_LARGE, f"the limit on a {kind.DESCRIPTOR.name} is {WINDOW_BYTES:,} bytes")
            return self.parse(kind, data)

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

    @contextlib.asynccontextmanager
    async def repeating(self, context: Context, message: bytes) -> AsyncIterator[None]:
        """Sends it each second during the block. gRPC allows one write at a time, so the last is waited for."""

        async def repeat() -> None:
            while not (await asyncio.wait([ended], timeout=_PROGRESS_SECONDS))[0]:
                await self.send(context, [message])

        ended = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            ended.set_result(None)
            await asyncio.gather(task, return_exceptions=True)  # if a write has failed, so have the reads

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
