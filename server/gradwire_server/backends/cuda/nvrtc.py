"""Compiles kernels with NVRTC directly, because CuPy's compiler always flushes subnormals to zero."""

import functools

from cupy.cuda import nvrtc

from gradwire_server.backends import disk_cache
from gradwire_server.backends.base import DeviceError
from gradwire_server.backends.cuda.sources import DIRECTORY, Source

# The last silences the warnings of variables that a generated kernel never reads.
_OPTIONS = (
    "--std=c++17",
    "--ftz=false",
    "--device-as-default-execution-space",
    f"-I{DIRECTORY}",
    "--diag-suppress=177,550",
)


def code_for(source: Source, architecture: int) -> bytes:
    """As `compile_source`, but from the disk if it is there."""
    inputs = [repr(source), repr(_OPTIONS), str(architecture), repr(nvrtc.getVersion()), *_included_texts()]
    return disk_cache.cached(inputs, lambda: compile_source(source, architecture)[0])


@functools.cache
def _included_texts() -> list[str]:
    return [file.read_text() for file in sorted(DIRECTORY.glob("*.cu*"))]


def compile_source(source: Source, architecture: int, *extra_options: str) -> tuple[bytes, str]:
    """Code that a GPU of `architecture` (90 for sm_90) can load, and the compiler's log."""
    known = nvrtc.getSupportedArchs()
    if architecture < min(known):
        raise DeviceError(f"this CUDA release is too new for an sm_{architecture} GPU; install the cuda12 extra")
    # For a GPU newer than this NVRTC, the driver finishes the job from PTX.
    native = architecture in known
    target = f"sm_{architecture}" if native else f"compute_{max(each for each in known if each < architecture)}"
    options = [f"--gpu-architecture={target}", f"--fmad={str(source.contracts).lower()}", *_OPTIONS, *source.macros]

    program = nvrtc.createProgram(source.text, "source.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, *extra_options])
        # CuPy drops the last byte of either, taking it for a string's terminator.
        code = (nvrtc.getCUBIN if native else nvrtc.getPTX)(program) + b"\0"
        return code, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"{source.file} did not compile: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
