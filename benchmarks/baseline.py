"""The service that a user would write: a sync gRPC server with a thread pool, one unary call per gradient, NumPy.

It borrows gradwire's messages for their bytes fields, and checks nothing.
"""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import grpc
import numpy as np

from gradwire_proto.v1.gradients_pb2 import FillDiagonalGrad, InverseGrad
from gradwire_proto.v1.tensor_pb2 import Tensor

NO_LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def encode(array: np.ndarray) -> Tensor:
    return Tensor(dims=array.shape, data=array.tobytes())


def decode(tensor: Tensor) -> np.ndarray:
    return np.frombuffer(tensor.data, np.float32).reshape(tensor.dims)


def inverse_grad(request: InverseGrad, context: object) -> Tensor:
    y = decode(request.out)
    return encode(-y.T @ decode(request.out_grad) @ y.T)


def fill_diagonal_grad(request: FillDiagonalGrad, context: object) -> Tensor:
    dx = decode(request.out_grad).copy()
    np.fill_diagonal(dx, 0)
    return encode(dx)


def serve() -> None:
    server = grpc.server(ThreadPoolExecutor(8), options=[*NO_LIMITS, ("grpc.server.max_pending_requests", 100_000)])
    handlers = {
        handler.__name__: grpc.unary_unary_rpc_method_handler(handler, request.FromString, Tensor.SerializeToString)
        for handler, request in ((inverse_grad, InverseGrad), (fill_diagonal_grad, FillDiagonalGrad))
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Baseline", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port},", file=sys.stderr, flush=True)
    server.wait_for_termination()


class Method:
    def __init__(self, channel: grpc.Channel, name: str, build: Callable) -> None:
        self._build = build
        self._rpc = channel.unary_unary(
            f"/Baseline/{name}", lambda request: request.SerializeToString(), lambda b: decode(Tensor.FromString(b))
        )

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        return self._rpc(self._build(*map(encode, arrays)))

    def future(self, *arrays: np.ndarray) -> Future:
        return self._rpc.future(self._build(*map(encode, arrays)))

    async def aio(self, *arrays: np.ndarray) -> np.ndarray:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self.future(*arrays).add_done_callback(lambda done: loop.call_soon_threadsafe(waiter.set_result, done))
        return (await waiter).result()


class Client:
    """It has the methods of `gradwire.Client` that the benchmark calls."""

    def __init__(self, address: str) -> None:
        channel = grpc.insecure_channel(address, [*NO_LIMITS, ("grpc.enable_http_proxy", 0)])
        self.close = channel.close
        self.inverse_grad = Method(channel, "inverse_grad", lambda y, g: InverseGrad(out=y, out_grad=g))
        self.fill_diagonal_grad = Method(channel, "fill_diagonal_grad", lambda g: FillDiagonalGrad(out_grad=g))


if __name__ == "__main__":
    serve()
