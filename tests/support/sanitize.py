"""The program that scripts/gpu-check gives to compute-sanitizer: the self-check, random programs and small losses.

With --pattern, it only prints a regular expression for the names of our kernels.
"""

import os
import re
import sys

import gradwire
import loss_transforms
import losses
from gradwire_server.backends import disk_cache
from gradwire_server.backends.base import ProgramRun
from gradwire_server.backends.cuda import checked_backend
from gradwire_server.backends.cuda.sources import MODULES
from loss_service import Remote
from tests.support.random_families import Loops, Pairs, Rows
from tests.support.random_programs import Builder, random_program
from tests.support.servers import serving

_HAND_WRITTEN = sorted({name for module in MODULES for name in module.kernels})
_GENERATED = "[a-z_]+_[0-9a-f]{20}"  # its kind, and a hash of its text
OUR_KERNELS = f"^({'|'.join([*_HAND_WRITTEN, _GENERATED])})$"


def watch_names(device):
    """Makes it an error to build a kernel that the sanitizer would pass over."""

    def checked_build(source):
        missed = [name for name in source.kernels if not re.match(OUR_KERNELS, name)]
        assert not missed, f"the sanitizer's pattern misses {missed}"
        return build(source)

    build, device.build = device.build, checked_build


def run_everything(device):
    watch_names(device)
    backend = checked_backend(device)
    runner = backend.runner(urgent=False)
    for program in [random_program(seed, kind) for kind in (Builder, Rows, Pairs, Loops) for seed in range(10)]:
        loaded = backend.load(program.compiled(backend.target))
        program.check(runner.run_program(ProgramRun(loaded, program.contents(), lambda: None)))
    with serving(backend) as running, gradwire.Client(running.address) as client:
        for table in losses, loss_transforms:
            for problem in table.problems(lambda cpu, cuda: min(cuda // 100 + 5, 300)):
                Remote(client, problem)


if __name__ == "__main__":
    if sys.argv[1:] == ["--pattern"]:
        print(OUR_KERNELS)
    else:
        from gradwire_server.backends.cuda.cupy_device import CupyDevice

        disk_cache.use_directory(os.environ.get("GRADWIRE_CACHE_DIR"))
        run_everything(gpu := CupyDevice(0, pooled=False))
        print(f"the self-check, the random programs and the losses passed on {gpu.name}")
