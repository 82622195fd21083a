"""The manifests, applied to a real API server. There is no node, so nothing is scheduled."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest
import trustme

from gradwire_server.config import Config
from tests.support.cluster import issue
from tests.support.servers import unused_address, wait_until

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[2]


@pytest.fixture
def kubectl(program, tmp_path):
    authority, store, peer, api = trustme.CA(), unused_address(), unused_address(), unused_address()
    cert, key = issue(authority, "127.0.0.1")
    for name, data in {"ca": authority.cert_pem.bytes(), "cert": cert, "key": key}.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "users").write_text("secret,admin,1,system:masters\n")
    commands = {
        "etcd": f"--data-dir=data --listen-client-urls=http://{store} --advertise-client-urls=http://{store} "
        f"--listen-peer-urls=http://{peer} --initial-advertise-peer-urls=http://{peer} "
        f"--initial-cluster=default=http://{peer}",
        "kube-apiserver": f"--etcd-servers=http://{store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={api.partition(':')[2]} --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
        "--tls-cert-file=cert --tls-private-key-file=key --token-auth-file=users --service-account-issuer=test "
        "--service-account-key-file=key --service-account-signing-key-file=key",
    }

    def run(*arguments, **options):
        connection = f"--kubeconfig=/dev/null --server=https://{api} --certificate-authority=ca --token=secret".split()
        command = [program("kubectl"), *connection, "--cache-dir=cache", "--warnings-as-errors", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    with contextlib.ExitStack() as stack:
        for name, flags in commands.items():
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([program(name), *flags.split()], cwd=tmp_path, stderr=log))
            stack.callback(process.kill)
        wait_until(lambda: run("get", "namespace", "default").returncode == 0, 120)
        yield run


def test_the_api_server_accepts_the_manifests_under_the_restricted_policy(kubectl):
    assert kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted").returncode == 0
    manifests = kubectl("kustomize", ROOT / "deploy/kubernetes").stdout
    apply = "apply", "--validate=strict", "--filename=-", "--output=json"
    for good, bad in ("clusterIP:", "clusterIp:"), ("runAsNonRoot: true", "runAsNonRoot: false"):
        assert kubectl(*apply, "--dry-run=server", input=manifests.replace(good, bad)).returncode == 1
    result = kubectl(*apply, input=manifests)
    assert (result.returncode, result.stderr) == (0, "")

    specs = {item["kind"]: item["spec"] for item in json.loads(result.stdout)["items"]}
    assert set(specs) == {"Deployment", "Service", "PodDisruptionBudget", "HorizontalPodAutoscaler"}
    pod = specs["Deployment"]["template"]
    labels = pod["metadata"]["labels"]
    assert specs["Service"]["selector"] == specs["PodDisruptionBudget"]["selector"]["matchLabels"] == labels
    assert specs["Service"]["clusterIP"] == "None"
    assert pod["spec"]["terminationGracePeriodSeconds"] > Config.drain_seconds

    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    in_image = dict(re.findall(r"GRADWIRE_(\w*)LISTEN=0.0.0.0:(\d+)", (ROOT / "Dockerfile").read_text()))
    assert [str(port["containerPort"]) for port in container["ports"]] == list(in_image.values())
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert str(container[probe]["grpc"]["port"]) == in_image["HEALTH_"]

    result = kubectl(*apply, input=kubectl("kustomize", ROOT / "deploy/dask").stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert [item["kind"] for item in json.loads(result.stdout)["items"]] == ["Service", "Deployment", "Deployment"]
