import dataclasses

import pytest

from gradwire_server.compiler import tiles
from tests.support.random_programs import random_program

# Small tiles and eager threads take these small programs down the paths of large ones.
VARIANTS = [{}, {"tile_bytes": 4096}, {"tile_bytes": 256}, {"tile_bytes": 8192, "cached": False, "threads": 1}, {}]
GROUPS = [pytest.param(first, marks=[pytest.mark.slow] * (first >= 200)) for first in range(0, 2000, 50)]


@pytest.mark.parametrize("first", GROUPS)
def test_compiled_programs_agree_with_the_reference(loader, monkeypatch, first):
    monkeypatch.setattr(tiles, "_WORK_PER_PART", 1000)
    for seed in range(first, first + 50):
        program = random_program(seed)
        try:
            executable = program.compiled(dataclasses.replace(loader.target, **VARIANTS[seed % len(VARIANTS)]))
            program.check(loader.load(executable).run(program.contents(), lambda: None))
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
