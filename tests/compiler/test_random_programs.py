import dataclasses

import pytest

from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import Loader
from gradwire_server.compiler import loop_kernels, tiles
from gradwire_server.compiler.kernel import Form
from tests.support.kernels import PROCESSORS
from tests.support.random_families import Loops
from tests.support.random_programs import random_program

# Small tiles and eager threads take these small programs down the paths of large ones.
VARIANTS = [{}, {"tile_bytes": 4096}, {"tile_bytes": 256}, {"tile_bytes": 8192, "cached": False, "threads": 1}, {}]
# Its kernel for comparisons once wrote a byte past the end of each tile.
OVERRUN_SEED = 1435


class LastPartFirst(Pool):
    """A part that writes past its own rows then always spoils the result, and not only when it loses a race."""

    def split(self, size, step, task):
        for start in reversed(range(0, size, step)):
            task(start, min(start + step, size))


@pytest.fixture(scope="module")
def loaders(loader):
    return [Loader(LastPartFirst(3), 64 << 20), loader, Loader(loader.pool, 64 << 20, PROCESSORS["no-avx512"])]


def check(loader, seed, family=None, **changes):
    program = random_program(seed, family)
    try:
        executable = program.compiled(dataclasses.replace(loader.target, **VARIANTS[seed % len(VARIANTS)], **changes))
        program.check(loader.load(executable).run(program.contents(), lambda: None))
    except Exception as error:
        error.add_note(f"The seed was {seed}.")
        raise
    return executable


@pytest.fixture(autouse=True)
def eager_threads(monkeypatch):
    monkeypatch.setattr(tiles, "_WORK_PER_PART", 1000)


def test_generated_kernels_alone_agree_with_the_reference(loaders):
    """Numba's kernels take far longer to compile than these programs do."""
    for seed in range(1000, 1040):
        check(loaders[seed % len(loaders)], seed, has_kernel=lambda op, specs: False)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 250, 50))
def test_compiled_programs_agree_with_the_reference(loaders, first):
    for seed in range(first, first + 50):
        check(loaders[seed % len(loaders)], seed)


@pytest.mark.slow
def test_no_kernel_writes_past_its_tile(loaders):
    check(loaders[0], OVERRUN_SEED)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.slow)], ids=str)
def test_loops_that_are_one_kernel_agree_with_the_reference(loaders, monkeypatch, seeds):
    # Larger bodies than would be worth it are unrolled too, and some loops take several launches.
    monkeypatch.setattr(loop_kernels, "_CPU_LAUNCH_COST", 1000)
    monkeypatch.setattr(loop_kernels, "_MAX_ITEM_WORK", 10_000)
    executables = [
        check(loaders[seed % len(loaders)], seed, Loops, has_kernel=lambda op, specs: False) for seed in seeds
    ]
    forms = [launch.kernel.form for each in executables for launch in each.launches() if hasattr(launch, "kernel")]
    assert forms.count(Form.TURNS) >= len(seeds) / 2
