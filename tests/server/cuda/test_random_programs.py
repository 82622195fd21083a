import dataclasses

import pytest

from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda.program import kernels_of
from tests.support.random_programs import random_program

pytestmark = pytest.mark.cuda

GROUP = 10
GROUPS = [pytest.param(first, marks=[pytest.mark.slow] * (first >= 10)) for first in range(0, 90, GROUP)]


@pytest.mark.parametrize("first", GROUPS)
def test_compiled_programs_agree_with_the_reference(backend, runner, first):
    programs = {seed: random_program(seed) for seed in range(first, first + GROUP)}
    # Small tiles take every third program down the paths of one that fills the GPU's memory.
    targets = [backend.target, backend.target, dataclasses.replace(backend.target, tile_bytes=16_384)]
    executables = {seed: program.compiled(targets[seed % 3]) for seed, program in programs.items()}
    backend.loader.generated.get({kernel for each in executables.values() for kernel in kernels_of(each).values()})
    for seed, program in programs.items():
        try:
            run = ProgramRun(backend.load(executables[seed]), program.contents(), {}, lambda: None)
            program.check(runner.run_program(run))
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
