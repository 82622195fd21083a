"""The compose files by `docker-compose config`, and the Dockerfile by running its steps."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gradwire_server.config import Config
from tests.support.dockerfile import Builder

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(2400), pytest.mark.xdist_group("image")]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services(program):
    def read(*flags, named=()):
        command = [program("docker-compose"), *flags, "config", "--format", "json", *named]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return read


@pytest.fixture(scope="module")
def builder(program, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    yield Builder(ROOT, directory, program("bwrap"), program("python3.12", "python"))
    shutil.rmtree(directory)


def gpus(service):
    return service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])


def assert_hardened(service):
    assert (service["read_only"], service["cap_drop"], service["restart"]) == (True, ["ALL"], "unless-stopped")
    if "build" in service:
        assert service["stop_grace_period"] == "1m10s"
        assert Config.drain_seconds < 70


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_compose_starts_one_server_on_loopback(services, target):
    (service,) = services("--profile", target).values()
    assert services(named=[target]) == {target: service}
    assert service["build"]["target"] == target
    assert [each["capabilities"] for each in gpus(service)] == [["gpu"]] * (target == "gpu")
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 50051)]
    assert_hardened(service)


def test_replicas_have_a_gpu_each_and_only_the_proxy_is_open(services):
    every = services("-f", "deploy/replicas.yml")
    replicas = [service for service in every.values() if "build" in service]
    assert [device["device_ids"] for service in replicas for device in gpus(service)] == [["0"], ["1"]]
    for service in replicas:
        assert service["networks"]["default"]["aliases"] == ["replica"]
        assert service["environment"] == {"GRADWIRE_TOKEN_FILE": service["secrets"][0]["target"]}
    opened = [name for name, service in every.items() for port in service.get("ports", []) if "host_ip" not in port]
    assert opened == ["proxy"]
    for service in every.values():
        assert_hardened(service)
        assert all(Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind")


def start_and_stop(builder, stage, environment):
    start, check = builder.command(stage, "ENTRYPOINT"), builder.command(stage, "HEALTHCHECK")
    # The loss is compiled to machine code, which must need no compiler and no file to write.
    calls = "client.inverse_grad([[2.0]], [[1.0]]), client.grad(lambda x: x * x)(3.0)"
    program = f"import gradwire; client = gradwire.Client('127.0.0.1:50051'); print({calls})"
    script = f"""
        id -u
        if touch /file || touch /opt/file || {check} --connect-timeout 0.2; then exit 9; fi 2>/dev/null
        {start} & server=$!
        for _ in $(seq 120); do if {check} 2>/dev/null; then break; fi; kill -0 $server; sleep 0.5; done
        python -c "{program}"
        kill $server
        wait $server
    """
    result = builder.run(stage, script, environment)
    assert (result.returncode, result.stdout) == (0, "10001\nSERVING\n[[-4.]] 6.0\n"), result.stderr
    assert {json.loads(line)["level"] for line in result.stderr.splitlines()} == {"info"}


def test_the_cpu_image_serves_as_compose_starts_it_and_not_as_it_stands(builder, services):
    stage = builder.build("cpu")
    start_and_stop(builder, stage, services("--profile", "cpu")["cpu"]["environment"])
    assert "or else --allow-anonymous" in builder.run(stage, builder.command(stage, "ENTRYPOINT")).stderr


def test_the_gpu_image_installs_and_gets_as_far_as_asking_for_a_gpu(builder, services):
    assert list(builder.recipes)[-1] == "gpu"
    stage, environment = builder.build("gpu"), services("--profile", "gpu")["gpu"]["environment"]
    result = builder.run(stage, builder.command(stage, "ENTRYPOINT"), environment)  # the sandbox has no GPU
    assert result.returncode == 1
    assert "CUDA finds no GPU" in json.loads(result.stderr.splitlines()[-1])["message"]

    compiles = (
        "from gradwire_server.backends.cuda import nvrtc, sources as s; nvrtc.compile_source(s.SORTING.source, 90)"
    )
    result = builder.run(stage, f"python -c '{compiles}; from cupy.cuda import cublas, cusolver'")
    assert result.returncode == 0, result.stderr
    start_and_stop(builder, stage, environment | {"GRADWIRE_DEVICE": "cpu"})
