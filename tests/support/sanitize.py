"""The program that scripts/gpu-check gives to compute-sanitizer: the self-check, and some random programs."""

from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import CudaBackend
from gradwire_server.backends.cuda.cupy_device import CupyDevice
from gradwire_server.backends.cuda.selfcheck import self_check
from tests.support.random_programs import random_program

if __name__ == "__main__":
    backend = CudaBackend(CupyDevice(0, pooled=False))
    backend.loader.hand_written.load_all()
    self_check(backend)
    runner = backend.runner(urgent=False)
    for program in map(random_program, range(20)):
        loaded = backend.load(program.compiled(backend.target))
        program.check(runner.run_program(ProgramRun(loaded, program.contents(), {}, lambda: None)))
    print(f"the self-check and the random programs passed on {backend.name}")
