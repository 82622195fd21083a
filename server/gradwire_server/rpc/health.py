"""gRPC's standard services, health and reflection, behind the same interceptor as ours."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gradwire_server.rpc.intake import Context, EndOfStreamError, Intake
from gradwire_server.rpc.interceptor import Interceptor
from gradwire_server.rpc.service import SERVICE_NAME

_Status = health_pb2.HealthCheckResponse


class Health:
    """The library's servicer would keep a watch open for ever, and an entry for each name that anyone asks about."""

    def __init__(self, intake: Intake, stopping: asyncio.Event) -> None:
        self._intake = intake
        self._stopping = stopping

    def handler(self, interceptor: Interceptor) -> grpc.GenericRpcHandler:
        methods = {
            "Check": interceptor.unary(self._check, public=True),
            "Watch": interceptor.streaming(self._watch, public=True),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)

    async def _check(self, context: Context, client: str) -> bytes:
        if not await self._asks_about_us(context, client):
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return _reply(_Status.NOT_SERVING if self._stopping.is_set() else _Status.SERVING)

    async def _watch(self, context: Context, client: str) -> None:
        known = await self._asks_about_us(context, client)
        if not self._stopping.is_set():
            await context.write(_reply(_Status.SERVING if known else _Status.SERVICE_UNKNOWN))
            await self._stopping.wait()
        await context.write(_reply(_Status.NOT_SERVING))

    async def _asks_about_us(self, context: Context, client: str) -> bool:
        request = await self._intake.request(health_pb2.HealthCheckRequest, context, client)
        return request.service in ("", SERVICE_NAME)


def reflection_handler(intake: Intake, interceptor: Interceptor) -> grpc.GenericRpcHandler:
    servicer = reflection.aio.ReflectionServicer([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME])

    async def answer(context: Context, client: str) -> None:
        async def requests() -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
            with contextlib.suppress(EndOfStreamError):
                while True:
                    yield await intake.request(reflection_pb2.ServerReflectionRequest, context, client)

        async for reply in servicer.ServerReflectionInfo(requests(), context):
            await intake.send(context, [reply.SerializeToString()])

    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {"ServerReflectionInfo": interceptor.streaming(answer)}
    )


def _reply(status: int) -> bytes:
    return bytes(_Status(status=status).SerializeToString())
