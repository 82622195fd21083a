"""Servers that are absent, restarted, secured or wrong."""

import concurrent.futures
import contextlib
import json
import socket

import grpc
import numpy as np
import pytest
import trustme

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from tests.support import wire
from tests.support.servers import Watched, run_command, serving, unused_address

ONE = np.ones((1, 1))


def test_with_no_server_every_call_says_so_and_names_the_address():
    address = unused_address()
    with gradwire.Client(address, connect_timeout=0.3) as client:
        futures = [client.inverse_grad.future(np.eye(n), np.eye(n)) for n in [1] * 2000 + [200, 600]]
        for call in (client.describe, lambda: client.inverse_grad(ONE, ONE), *(future.result for future in futures)):
            with pytest.raises(gradwire.UnavailableError, match=f"no server at {address} answered within 0.3 s"):
                call()


def test_a_port_that_accepts_and_says_nothing_is_no_server():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = gradwire.Client(f"127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.3)
        with client, pytest.raises(gradwire.UnavailableError):
            client.inverse_grad(ONE, ONE)


def test_calls_wait_for_a_server_that_comes_back(cpu_backend):
    with serving(cpu_backend) as first:
        client = gradwire.Client(first.address, timeout=60)
        client.describe()
    with pytest.raises(gradwire.UnavailableError, match=r"within 0\.5 s"):
        client.with_options(timeout=0.5).inverse_grad(ONE, ONE)
    brief = client.with_options(connect_timeout=0.01)
    futures = [brief.inverse_grad.future(np.eye(n), np.eye(n)) for n in (1, 200, 600)]
    assert not concurrent.futures.wait(futures, timeout=0.3).done
    with serving(cpu_backend, listen=first.address), client:
        assert [np.trace(future.result()) for future in futures] == [-1, -200, -600]


def test_calls_spread_over_the_replicas_that_are_up(cpu_backend):
    backends = [Watched(cpu_backend), Watched(cpu_backend)]
    with serving(backends[0]) as one, serving(backends[1]) as two:
        client = gradwire.Client([one.address, unused_address(), two.address])
        assert all(client.inverse_grad(ONE, ONE) == -1 for _ in range(200))
        client.close()
    assert all(backend.seen for backend in backends)


@pytest.mark.parametrize("typed", ["127.0.0.1:{}", "LOCALHOST:{} \r", "{}"])
def test_the_address_comes_from_the_environment_and_loopback_skips_a_proxy(address, monkeypatch, typed):
    monkeypatch.setenv("GRADWIRE_ADDRESS", typed.format(address.partition(":")[2]))
    monkeypatch.setenv("http_proxy", f"http://{unused_address()}")
    monkeypatch.delenv("no_proxy", raising=False)
    with gradwire.Client() as client:
        assert client.inverse_grad(ONE, ONE) == -1


@contextlib.contextmanager
def mock_server(answer, credentials=None):
    """A server whose Compute is answer(context) -> bytes."""
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
    handlers = {"Compute": grpc.unary_unary_rpc_method_handler(lambda _, context: answer(context))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("gradwire.v1.GradientService", handlers)])
    port = (
        server.add_secure_port("127.0.0.1:0", credentials) if credentials else server.add_insecure_port("127.0.0.1:0")
    )
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def reply(*tensors, **error):
    return pb.ComputeResponse(results=[{"error": error} if error else {"tensors": tensors}]).SerializeToString()


def test_mutual_tls_and_a_token(tmp_path, monkeypatch):
    def answer(context):
        if dict(context.invocation_metadata()).get("authorization") != "Bearer s3cret":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad token")
        return reply(wire.tensor(ONE))

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    key, cert = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    tls = gradwire.TLS(ca=tmp_path / "ca.pem", cert=cert, key=key)
    monkeypatch.setenv("GRADWIRE_TOKEN", "s3cret")
    with mock_server(answer, grpc.ssl_server_credentials([(key, cert)], authority.cert_pem.bytes(), True)) as address:
        with gradwire.Client(address, tls=tls) as client:
            assert client.inverse_grad(ONE, ONE) == 1
            assert "s3cret" not in repr(client)
        with pytest.raises(gradwire.AuthenticationError, match="bad token"):
            gradwire.Client(address, tls=tls, token="wrong").inverse_grad(ONE, ONE)
        with pytest.raises(gradwire.UnavailableError, match=r"(?i)handshake"):
            gradwire.Client(address, tls=True, connect_timeout=2).inverse_grad(ONE, ONE)


@pytest.mark.parametrize(
    "data",
    [
        b"\xff\xff",
        b"",
        reply(),
        reply(wire.tensor(np.ones((1, 2)))),
        reply(wire.tensor(ONE.astype("f"))),
        reply(wire.tensor(ONE, data=b"123")),
        reply(reason=99, message="a reason from the future"),
    ],
)
def test_a_reply_that_is_not_the_promised_gradient_is_an_error(data):
    with mock_server(lambda _: data) as address, pytest.raises(gradwire.InternalError):
        gradwire.Client(address).inverse_grad(ONE, ONE)


def test_unknown_fields_in_a_reply_are_ignored_and_an_unavailable_call_is_retried():
    replies = [reply(wire.tensor(ONE)) + b"\xf8\x06\x01", reply(reason=pb.REASON_UNAVAILABLE, message="busy")]
    with mock_server(lambda _: replies.pop()) as address, gradwire.Client(address) as client:
        assert client.inverse_grad(ONE, ONE) == 1


def test_info(address, capsys):
    assert run_command("info", address) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("on cpu", "qr_grad", "logsumexp", "max_call_bytes"))
    assert run_command("info", address, "--json") == 0
    assert json.loads(capsys.readouterr().out)["limits"]["max_rank"] == 32
    assert (nowhere := unused_address()) in run_command("info", nowhere, "--connect-timeout", "0.2")
