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


def test_the_documented_command_gets_a_gradient_by_reflection(program, tmp_path):
    (command,) = re.findall(
        r"```sh\n(grpcurl .*?)```", (Path(__file__).parents[2] / "docs/protocol.md").read_text(), re.S
    )
    (tmp_path / "tokens").write_text("s3cret\n")

    def run(server, **variables):
        env = os.environ | variables | {"PATH": f"{Path(program('grpcurl')).parent}:{os.environ['PATH']}"}
        script = command.replace("localhost:50051", server.address)
        return subprocess.run(script, shell=True, env=env, capture_output=True, text=True, timeout=60)

    with server_process() as anonymous, server_process("--token-file", tmp_path / "tokens") as guarded:
        for result in run(anonymous), run(guarded, GRADWIRE_TOKEN="s3cret"):
            assert result.returncode == 0, result.stderr
            (tensor,) = json.loads(result.stdout)["results"][0]["tensors"]
            assert np.frombuffer(base64.b64decode(tensor["data"]), "<f4").tolist() == [-4]
        assert "Unauthenticated" in run(guarded).stderr
