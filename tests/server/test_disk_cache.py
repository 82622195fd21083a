"""Machine code that is kept on disk."""

import os

import numpy as np
import pytest

import gradwire
from gradwire_server.backends import disk_cache
from tests.support.servers import server_process


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_bytes_until_pruning", 0)
    disk_cache.use_directory(tmp_path / "new" / "cache")
    yield tmp_path / "new" / "cache"
    disk_cache.use_directory(None)


@pytest.mark.slow
def test_a_restarted_server_compiles_no_machine_code_again(tmp_path):
    def disk_hits():
        with server_process("--cache-dir", tmp_path) as server, gradwire.Client(server.address) as client:
            x = np.linspace(0, 1, 3000).reshape(1000, 3)
            gradient = client.grad(lambda w: np.sum(np.sin(x @ w)))(np.ones(3))
            np.testing.assert_allclose(gradient, np.cos(x.sum(1)) @ x)
            return client.describe().usage["disk_hits"]

    assert disk_hits() == 0
    files = set(tmp_path.iterdir())
    assert disk_hits() == len(files) > 0
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.write_bytes(file.read_bytes()[:-1] + b"!"),
        lambda file: file.write_bytes(next(each for each in file.parent.iterdir() if each != file).read_bytes()),
        lambda file: (file.unlink(), file.mkdir()),
        lambda file: (file.parent.rename(file.parent.with_name("gone")), file.parent.touch()),
    ],
)
def test_damage_only_costs_time(directory, damage):
    assert [disk_cache.cached(["a"], lambda code=code: code) for code in (b"first", b"unused")] == [b"first"] * 2
    (file,) = directory.iterdir()
    disk_cache.cached(["b"], lambda: b"other")
    damage(file)
    assert disk_cache.cached(["a"], lambda: b"again") == b"again"


def test_it_stays_within_its_limit_and_leaves_other_files(directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 1 << 20)
    (directory / "notes").write_text("mine")
    for number in range(100):
        disk_cache.cached([str(number)], lambda: bytes(50_000))
    assert 1 << 19 < sum(map(os.path.getsize, directory.iterdir())) <= 1 << 20
    assert (directory / "notes").exists()


@pytest.mark.cuda
@pytest.mark.slow
def test_nvrtcs_code_is_kept_for_each_architecture(directory):
    pytest.importorskip("cupy")
    from gradwire_server.backends.cuda import nvrtc, sources

    hits = disk_cache.hits
    first, other, again = (nvrtc.code_for(sources.SORTING.source, architecture) for architecture in (90, 80, 90))
    assert first == again != other
    assert disk_cache.hits == hits + 1
