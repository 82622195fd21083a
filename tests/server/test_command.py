"""`gradwire-server` and `embedded()`, as processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gradwire
import gradwire_server
from gradwire_server.config import Config, parse_config
from tests.support.servers import server_process, wait_until


def run_server(*flags):
    return subprocess.run(
        [sys.executable, "-m", "gradwire_server", *flags], capture_output=True, text=True, timeout=120
    )


def test_flags_beat_variables_and_variables_beat_defaults(monkeypatch):
    monkeypatch.setenv("GRADWIRE_DEVICE", "cuda:1")
    monkeypatch.setenv("GRADWIRE_MAX_CALL_BYTES", "1.5 GiB")
    config = parse_config(["--device", "cpu", "--max-queued-bytes", "2GB"])
    assert (config.device, config.max_call_bytes, config.max_queued_bytes) == ("cpu", 3 << 29, 2 * 10**9)
    assert config.listen == "127.0.0.1:50051"


def test_settings_as_people_type_them(monkeypatch):
    typed = {"DEVICE": "CPU\r", "LISTEN": " 50052 ", "MAX_RANK": "8 ", "LOG_LEVEL": "Debug\r", "TOKEN_FILE": "t\r"}
    for name, value in (typed | {"TLS_CERT": "\r"}).items():
        monkeypatch.setenv(f"GRADWIRE_{name}", value)
    clean = Config(device="cpu", listen="127.0.0.1:50052", max_rank=8, log_level="debug", token_file="t")
    assert parse_config([]) == clean


@pytest.mark.parametrize(
    ("flag", "value"), [("device", "gpu"), ("listen", "localhost"), ("listen", "a:99999"), ("max-call-bytes", "lots")]
)
def test_a_bad_setting_is_named(monkeypatch, capsys, flag, value):
    monkeypatch.setenv("GRADWIRE_" + flag.upper().replace("-", "_"), value)
    with pytest.raises(SystemExit):
        parse_config([])
    assert f"--{flag}: '{value}'" in capsys.readouterr().err


def test_the_server_keeps_its_port_and_limits_and_stops_cleanly():
    with server_process("--max-call-bytes", "1KiB") as server, gradwire.Client(server.address) as client:
        assert client.describe().limits["max_call_bytes"] == 1024
        with pytest.raises(gradwire.TooLargeError, match=r"1,024 \(--max-call-bytes\)"):
            client.reduce_grad("sum", gradwire.Spec((300,), "float32"), 1.0)

        second = run_server("--device", "cpu", "--listen", server.address)
        assert second.returncode == 1
        assert f"cannot listen on {server.address}" in second.stderr

        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0


@pytest.mark.slow
def test_a_gpu_that_is_not_there_is_an_error():
    result = run_server("--device", "cuda:99", "--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert "cannot use device cuda:99" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(gradwire.UnavailableError, match="cannot use device cuda:99"):
        gradwire_server.embedded("cuda:99").__enter__()
    with pytest.raises(gradwire.InvalidArgumentError, match="'gpu' is not a device"):
        gradwire_server.embedded("gpu").__enter__()


def test_auto_says_why_it_chose_the_cpu(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with gradwire_server.embedded() as server, gradwire.Client(server.address) as client:
        assert client.describe().device == "cpu"
        assert client.inverse_grad([[2.0]], [[1.0]]) == -4
    assert "chose the CPU, because" in capfd.readouterr().err
    assert not is_alive(server.pid)


@pytest.mark.slow
def test_an_embedded_server_starts_when_stderr_is_closed():
    program = "import gradwire, gradwire_server\nwith gradwire_server.embedded('CPU ') as server:\n"
    program += "    print(gradwire.Client(server.address).describe().device)"
    result = subprocess.run(["sh", "-c", '"$0" -c "$1" 2>&-', sys.executable, program], capture_output=True, timeout=60)
    assert result.stdout == b"cpu\n"


def is_alive(pid):
    try:
        os.kill(pid, 0)
        return not Path("/proc").exists() or " Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.slow
def test_an_embedded_server_ends_with_a_parent_that_is_killed():
    program = "import gradwire_server as g\nwith g.embedded('cpu') as s: print(s.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        assert is_alive(pid)
        parent.kill()
    wait_until(lambda: not is_alive(pid))
