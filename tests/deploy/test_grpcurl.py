import base64
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.servers import server_process

pytestmark = pytest.mark.deploy


DOCUMENT = (Path(__file__).parents[2] / "docs/protocol.md").read_text()
GRADIENT, HESSIAN = re.findall(r"```sh\n(grpcurl .*?)```", DOCUMENT, re.S)


@pytest.fixture
def run(program):
    def run(command, server, **variables):
        env = os.environ | variables | {"PATH": f"{Path(program('grpcurl')).parent}:{os.environ['PATH']}"}
        script = command.replace("localhost:50051", server.address)
        return subprocess.run(script, shell=True, env=env, capture_output=True, text=True, timeout=60)

    return run


def numbers_in(result):
    assert result.returncode == 0, result.stderr
    (tensor,) = json.loads(result.stdout)["results"][0]["tensors"]
    assert tensor["data"] in DOCUMENT
    return np.frombuffer(base64.b64decode(tensor["data"]), "<f4").tolist()


def test_the_documented_command_gets_a_gradient_by_reflection(run, tmp_path):
    (tmp_path / "tokens").write_text("s3cret\n")
    with server_process() as anonymous, server_process("--token-file", tmp_path / "tokens") as guarded:
        assert (
            numbers_in(run(GRADIENT, anonymous)) == numbers_in(run(GRADIENT, guarded, GRADWIRE_TOKEN="s3cret")) == [-4]
        )
        assert "Unauthenticated" in run(GRADIENT, guarded).stderr


def test_the_documented_command_gets_a_hessian(run):
    with server_process() as server:
        assert numbers_in(run(HESSIAN, server)) == [0, 1, 1, 0]
