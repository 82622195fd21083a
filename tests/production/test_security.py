"""Tokens and certificates, against real processes."""

import json
import re
import ssl
import subprocess
import sys
import traceback

import grpc
import numpy as np
import pytest
import trustme

import gradwire
import gradwire_server
from gradwire_proto import pem
from gradwire_server.config import Config, ConfigError, parse_config
from gradwire_server.rpc.auth import Authenticator
from tests.support.cluster import issue
from tests.support.inverses import is_inverse_grad, lopsided
from tests.support.servers import metrics_of, server_process, wait_until

RPCS = [
    "/gradwire.v1.GradientService/Compute",
    "/gradwire.v1.GradientService/ComputeStream",
    "/gradwire.v1.GradientService/ComputeLarge",
    "/gradwire.v1.GradientService/Describe",
    "/gradwire.v1.GradientService/Keep",
    "/gradwire.v1.GradientService/Release",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
HEALTH = "/grpc.health.v1.Health/Check"
AUTHORITY = trustme.CA()
CA = AUTHORITY.cert_pem.bytes()


def status_of(rpc, address, credentials=None, metadata=()):
    with grpc.secure_channel(address, credentials) if credentials else grpc.insecure_channel(address) as channel:
        return channel.stream_unary(rpc).future(iter([b""]), timeout=30, metadata=metadata).code()


def serves(client):
    with client:
        return all(is_inverse_grad(client.inverse_grad(y, y), y) for y in map(lopsided, (1, 200, 600)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secrets")
    cert, key = issue(AUTHORITY, "127.0.0.1")
    other_key = issue(AUTHORITY, "other")[1]
    tokens = b"# Who may call\nfirst-s3cret\n\nsecond-s3cret  # the other team\n"
    for name, data in {"cert": cert, "key": key, "other-key": other_key, "ca": CA, "tokens": tokens}.items():
        (directory / name).write_bytes(data)
    return directory


@pytest.mark.xdist_group("security")
def test_a_token_is_needed_for_every_rpc_but_health_and_is_never_shown(files):
    flags = "--token-file tokens --tls-cert cert --tls-key key --log-level debug --log-format json"
    with server_process(*flags.split(), "--metrics-listen", "127.0.0.1:0", cwd=files) as server:
        trusting, tls = grpc.ssl_channel_credentials(CA), gradwire.TLS(ca=CA)
        wrong = ["", "Bearer", "Bearer first-s3cre", "Bearer first-s3cret2", "first-s3cret", "Basic first-s3cret"]
        for metadata in [()] + [[("authorization", value)] for value in wrong]:
            assert {status_of(rpc, server.address, trusting, metadata) for rpc in RPCS} == {
                grpc.StatusCode.UNAUTHENTICATED
            }
            assert status_of(HEALTH, server.address, trusting, metadata) == grpc.StatusCode.OK
        assert status_of(RPCS[-1], server.address, trusting, [("authorization", "bearer first-s3cret")]).name == "OK"

        for token in "first-s3cret", "second-s3cret":
            assert serves(gradwire.Client(server.address, token=token, tls=tls))
        for n in 1, 200, 600:
            with pytest.raises(gradwire.AuthenticationError, match="not one that this server accepts"):
                gradwire.Client(server.address, token="third-s3cret", tls=tls).inverse_grad(np.eye(n), np.eye(n))
        with pytest.raises(gradwire.AuthenticationError, match="needs a bearer token"):
            gradwire.Client(server.address, tls=tls).describe()
        with pytest.raises(gradwire.UnavailableError, match="without TLS"):
            gradwire.Client(server.address, token="first-s3cret", connect_timeout=1).describe()

        metrics = metrics_of(server)
        assert metrics['gradwire_refused_rpcs_total{cause="unauthenticated"}'] >= 32
        wait_until(lambda: "refused" in "".join(server.log))
    assert "s3cre" not in "".join([*server.log, *metrics])
    assert [line["cause"] for line in map(json.loads, server.log) if "cause" in line][:1] == ["unauthenticated"]


@pytest.mark.xdist_group("security")
@pytest.mark.slow
def test_a_certificate_is_needed_for_every_rpc_but_health_on_its_own_port(files):
    flags = "--tls-cert cert --tls-key key --tls-client-ca ca --health-listen 127.0.0.1:0"
    with server_process(*flags.split(), cwd=files) as server:
        stranger = issue(trustme.CA(), "client")[::-1]
        for credentials in None, grpc.ssl_channel_credentials(CA), grpc.ssl_channel_credentials(CA, *stranger):
            assert {status_of(rpc, server.address, credentials) for rpc in RPCS} == {grpc.StatusCode.UNAVAILABLE}
        assert status_of(HEALTH, server.health) == grpc.StatusCode.OK
        assert {status_of(rpc, server.health) for rpc in RPCS} == {grpc.StatusCode.UNIMPLEMENTED}

        cert, key = issue(AUTHORITY, "client")
        assert serves(gradwire.Client(server.address, tls=gradwire.TLS(ca=CA, cert=cert, key=key)))
        with pytest.raises(gradwire.UnavailableError, match="without a client certificate"):
            gradwire.Client(server.address, tls=gradwire.TLS(ca=CA), connect_timeout=1).describe()


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ("--listen 0.0.0.0:1", False),
        ("--listen [::]:1", False),
        ("--listen 127.example.test:1", False),
        ("--listen 0.0.0.0:1 --tls-cert c --tls-key k", False),
        ("--listen 0.0.0.0:1 --allow-anonymous no", False),
        ("--allow-anonymous --listen 0.0.0.0:1", True),
        ("--listen 0.0.0.0:1 --token-file t", True),
        ("--listen 0.0.0.0:1 --tls-cert c --tls-key k --tls-client-ca a", True),
        ("--listen [::1]:1", True),
        ("--listen localhost:1", True),
    ],
)
def test_anonymous_access_beyond_loopback_must_be_asked_for(capsys, flags, allowed):
    if allowed:
        assert parse_config(flags.split()).listen in flags
    else:
        with pytest.raises(SystemExit):
            parse_config(flags.split())
        assert "or else --allow-anonymous" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--token-file absent.txt", "--token-file: cannot read absent.txt"),
        ("--token-file s3cret", "--token-file: cannot read the file"),
        ("--token-file=", "a file's name is empty"),
        ("--tls-cert cert", "must be given together"),
        ("--tls-client-ca ca", "--tls-client-ca needs --tls-cert"),
        ("--tls-cert cert --tls-key other-key", "--tls-key: cannot use other-key: it is not the key of this"),
        ("--tls-cert key --tls-key cert", "--tls-cert: cannot use key: it holds a private key"),
        ("--tls-cert cert --tls-key key --tls-client-ca tokens", "--tls-client-ca: cannot use tokens: it is not PEM"),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_these_settings_stops_the_server(files, flags, words):
    command = [sys.executable, "-m", "gradwire_server", "--listen", "127.0.0.1:0", *flags.split()]
    result = subprocess.run(command, cwd=files, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert words in result.stderr
    assert not re.search("Traceback|s3cret", result.stderr)


def test_certificates_as_editors_save_them_and_as_text(tmp_path):
    for name, data in zip(("cert", "key", "ca"), (*issue(AUTHORITY, "127.0.0.1"), CA), strict=True):
        (tmp_path / name).write_text(data.decode().replace("\n", " \n"), "utf-8-sig", newline="\r\n")
    cert, key = (each.decode() for each in issue(AUTHORITY, "client"))
    with server_process("--tls-cert", "cert", "--tls-key", "key", "--tls-client-ca", "ca", cwd=tmp_path) as server:
        assert serves(gradwire.Client(server.address, tls=gradwire.TLS(ca=tmp_path / "ca", cert=cert, key=key)))


CERT, KEY = (each.decode() for each in issue(AUTHORITY, "client"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ca": ssl.PEM_cert_to_DER_cert(CA.decode())}, "ca: it looks like DER"),
        ({"ca": CA.decode().encode("utf-16-le")}, "ca: it is not PEM, .* UTF-16 with a byte order mark"),
        ({"ca": KEY}, "ca: it holds a private key"),
        ({"cert": KEY, "key": CERT}, "cert: it holds a private key"),
        ({"cert": CERT, "key": issue(AUTHORITY, "other")[1]}, "key: it is not the key of this certificate"),
        ({"cert": CERT, "key": KEY.replace("\n", "\\n")}, "or is damaged"),
        ({"cert": CERT, "key": KEY.partition("\n")[2]}, "cannot read key"),
    ],
    ids=range(7),
)
def test_a_client_names_what_is_wrong_with_a_certificate_and_never_shows_a_key(given, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words) as error:
        gradwire.Client("127.0.0.1:1", tls=(tls := gradwire.TLS(**given)))
    assert KEY.splitlines()[1] not in "".join(traceback.format_exception(error.value)) + repr(tls)


SAVED_AS = pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "cp1252"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)


@pytest.mark.parametrize(("first", "second"), [("utf-8", "utf-16-le"), ("utf-8", "utf-16"), ("utf-16", "utf-8")])
def test_a_bundle_in_two_encodings_is_refused_and_not_read_in_part(first, second):
    with pytest.raises(ValueError, match="partly UTF-16"):
        pem.certificates(CERT.encode(first) + CA.decode().encode(second))


@SAVED_AS
def test_certificates_and_keys_as_editors_save_and_join_them(mark, encoding):
    def saved(text):
        return (mark + text.replace("\n", "\r\n")).encode(encoding)

    assert pem.private_key(saved(KEY), CERT.encode()) == KEY.encode()
    chain = pem.certificates(saved(CERT + "Zoë's\n") + saved(CA.decode()))
    assert chain == CERT.encode() + b"Zo's\n" + CA


@SAVED_AS
def test_token_files_as_editors_save_them(tmp_path, mark, encoding):
    class Context:
        def invocation_metadata(self):
            return [("authorization", "Bearer a#b")]

    (tmp_path / "tokens").write_bytes(f"{mark} a#b \t# Zoë's\r\n\r\nc".encode(encoding))
    assert Authenticator(Config(token_file=str(tmp_path / "tokens"))).identify(Context()) == "token on line 1"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"# none\n", "has no tokens"),
        (b"a\nname s3cret\n", "line 2 .* has a space"),
        ("s3cret\u200b".encode(), "line 1 .* not printable ASCII"),
        ("s3creté".encode("cp1252"), "line 1 .* save the file as UTF-8"),
        ("s3cret".encode("utf-16-le"), "line 1 .* UTF-16 with a byte order mark"),
        ("s3cret".encode("utf-32"), "line 1 .* save the file as UTF-8"),
        (b"a\n" + "s3cret\r\n".encode("utf-16-le"), "line 2 .* save the file as UTF-8"),  # after PowerShell's >>
    ],
    ids=range(7),
)
def test_a_bad_token_file_is_refused_without_being_quoted(tmp_path, data, words):
    (tmp_path / "tokens").write_bytes(data)
    with pytest.raises(ConfigError, match=words) as error:
        Authenticator(Config(token_file=str(tmp_path / "tokens")))
    assert "s3cret" not in str(error.value)


def test_an_embedded_server_ignores_the_settings_of_a_shared_one(monkeypatch, files):
    monkeypatch.setenv("GRADWIRE_TOKEN_FILE", str(files / "tokens"))
    with gradwire_server.embedded("cpu") as server:
        assert serves(gradwire.Client(server.address))
