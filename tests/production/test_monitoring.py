"""Metrics and logs."""

import json
import logging
import re
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import gradwire
from gradwire_proto.v1 import service_pb2 as pb
from gradwire_server.monitoring.logs import JsonFormatter, TextFormatter
from gradwire_server.rpc.reader import Reader
from tests.support import wire
from tests.support.servers import bare_stub, metrics_of, run_command, server_process, serving

ROOT = Path(__file__).parents[2]


def test_metrics_count_what_happened_and_logs_are_json():
    flags = ["--metrics-listen", "127.0.0.1:0", "--log-format", "json", "--max-queued-bytes", "1GiB"]
    with server_process(*flags) as server, gradwire.Client(server.address) as client, bare_stub(server.address) as stub:
        wire.compute(stub, *[wire.inverse_call(np.eye(2))] * 5, pb.Call(), pb.Call(qr_grad={}))
        client.inverse_grad(np.eye(600), np.eye(600))
        client.qr_grad.future(np.eye(2), np.zeros((2, 2)), np.eye(2)).exception()
        client.reduce_grad.future("sum", gradwire.Spec((1 << 40,), "f"), 1.0).exception()
        with grpc.insecure_channel(server.address) as channel:
            channel.unary_unary("/gradwire.v1.GradientService/Compute").future(b"\xff").code()
            channel.unary_unary("/from-a-request/x").future(b"", metadata=[("user", "from-a-request")]).code()
        metrics = metrics_of(server)
        server.terminate()
        server.wait(30)

    counted = {name: value for name, value in metrics.items() if re.match(r"gradwire_\w+_total", name) and value}
    assert counted == {
        'gradwire_calls_total{op="inverse_grad",status="ok"}': 6,
        'gradwire_calls_total{op="unknown",status="invalid_argument"}': 1,
        'gradwire_calls_total{op="qr_grad",status="invalid_argument"}': 1,
        'gradwire_calls_total{op="qr_grad",status="not_differentiable"}': 1,
        'gradwire_calls_total{op="reduce_grad",status="too_large"}': 1,
        'gradwire_refused_rpcs_total{cause="malformed"}': 1,
        "gradwire_compiles_total": 3,
        "gradwire_program_hits_total": 4,
    }
    inverse = {name.partition("{")[0]: value for name, value in metrics.items() if name.endswith('{op="inverse_grad"}')}
    assert (inverse["gradwire_batch_calls_count"], inverse["gradwire_batch_calls_sum"]) == (2, 6)
    assert inverse["gradwire_queue_seconds_count"] == inverse["gradwire_compute_seconds_count"] == 6
    assert inverse["gradwire_compute_seconds_sum"] > 0
    assert (metrics["gradwire_serving"], metrics["gradwire_queued_bytes_limit"]) == (1, 1 << 30)
    assert 0 < metrics["gradwire_device_memory_bytes"] < metrics["gradwire_device_memory_limit_bytes"]
    assert "from-a-request" not in "".join(metrics)

    exported = {name.partition("{")[0] for name in metrics}
    for file in "alerts.yml", "grafana/dashboards/gradwire.json":
        assert set() < set(re.findall(r"gradwire_\w+", (ROOT / "deploy" / file).read_text())) <= exported
    assert [line["level"] for line in map(json.loads, server.log)] == ["info", "info", "warning", "info"]


def test_info_and_the_metrics_show_held_memory_evictions_compiles_and_hits(capsys):
    flags = "--metrics-listen", "127.0.0.1:0", "--max-held-bytes", "20000"
    with server_process(*flags) as server, gradwire.Client(server.address) as client:
        arrays = [client.hold(np.full(1000, value)) for value in (1.0, 2.0, 3.0)]
        assert [client.grad(lambda w, x: w * x.mean())(1.0, held) for held in arrays] == [1, 2, 3]
        metrics, usage = metrics_of(server), client.describe().usage
        assert run_command("info", server.address) == 0
    printed = dict(re.findall(r"^  (\w+) +([\d,]+)$", capsys.readouterr().out, re.MULTILINE))
    for name, right in {"held_bytes": 2 * 9024, "held_evictions": 1, "compiles": 1, "program_hits": 2}.items():
        assert usage[name] == metrics[f"gradwire_{name}{'' if 'bytes' in name else '_total'}"] == right
        assert printed[name] == f"{right:,}"


def test_text_from_a_request_cannot_forge_a_line():
    text = 'x\n2026-01-01 ERROR forged\r\x1b[2J\u2028"}'
    try:
        raise ValueError(text)
    except ValueError:
        record = logging.LogRecord("gradwire_server", logging.ERROR, "", 0, "%s", (text,), sys.exc_info())
    record.details = {"peer": text}
    (line,) = JsonFormatter().format(record).splitlines()
    assert json.loads(line)["message"] == json.loads(line)["peer"] == text
    first, *traceback = TextFormatter().format(record).splitlines()
    assert all(line.isprintable() for line in (first, *traceback))
    assert all(line.startswith("    ") for line in traceback)


def test_a_fault_in_the_service_is_logged_and_not_sent(cpu_backend, monkeypatch, caplog):
    monkeypatch.setattr(Reader, "read_all", lambda *_: open("/secret/path"))  # noqa: SIM115
    with serving(cpu_backend) as server, gradwire.Client(server.address) as client:
        with pytest.raises(gradwire.InternalError, match="its log has the cause") as error:
            client.inverse_grad([[1.0]], [[1.0]])
        assert client.describe().device == "cpu"
    assert "secret" not in str(error.value)
    assert "/secret/path" in caplog.text
