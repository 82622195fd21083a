"""Builds kernels with the host's compiler. Each is kept on disk, under a hash of all that went into it."""

import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

from gradwire_server.backends.cuda.sources import MACROS

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "c++")
ENVIRONMENT = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:print_legend=0:symbolize=0"}

_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Building takes longer than running. ASan catches a bad pointer anyway, so UBSan need not check each as well.
_KERNEL_FLAGS = ["-O0", "-pipe", "-fPIC", "-shared", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
_KERNEL_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-sanitize=null,pointer-overflow,vptr,object-size"]


@functools.cache
def sanitizer_flags():
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/probe"
        command = [COMPILER, *_SANITIZERS, "-x", "c++", "-", "-o", program]
        built = subprocess.run(command, input=b"int main() {}", capture_output=True).returncode == 0
        if built and subprocess.run([program], env=ENVIRONMENT, capture_output=True).returncode == 0:
            return _SANITIZERS
    assert not os.environ.get("CI"), f"{COMPILER} has no working ASan and UBSan"
    warnings.warn(f"{COMPILER} has no working ASan and UBSan, so kernels run without them", stacklevel=1)
    return []


@functools.cache
def host_program():
    """The scheduler itself is not instrumented. It only brings in the sanitizers' libraries, and their allocator."""
    program = _path(COMPILER, sanitizer_flags(), MACROS, _texts(HERE, "*.h"), _texts(HERE, "*.cpp"))
    with open(program.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the cache
        if not program.exists():
            code, partial = program.with_suffix(".o"), program.with_suffix(".partial")
            _compile(["-O2", *MACROS, "-D_XOPEN_SOURCE=700", "-U_FORTIFY_SOURCE", "-c", HERE / "host.cpp", "-o", code])
            _compile([*sanitizer_flags(), "-rdynamic", code, "-Wl,--no-as-needed", "-ldl", "-lm", "-o", partial])
            partial.rename(program)
    return program


def libraries(source, directory):
    """The shared library that holds each of a source's kernels. Those that none holds yet go into one build."""
    flags = [*sanitizer_flags(), *_KERNEL_FLAGS, *source.macros]
    recipe = _path(COMPILER, flags, source.file, _texts(directory, "*.cuh"), _texts(directory, source.file), _shim())
    links = {name: _path(recipe.name, name, text) for name, text in source.kernels.items()}
    if missing := [name for name, link in links.items() if not link.exists()]:
        text = source._replace(kernels={name: source.kernels[name] for name in missing}).text
        entries = "".join(f'extern "C" void enter_{name}() {{ call({name}); }}\n' for name in missing)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            main = f'#include "shim.h"\nusing namespace maths;\n{text}\n{entries}'
            _compile([*flags, f"-I{HERE}", f"-I{directory}", "-x", "c++", "-", "-o", f"{scratch}/built"], main)
            for name in missing:
                os.link(f"{scratch}/built", f"{scratch}/link")
                os.replace(f"{scratch}/link", links[name])
    return links


def _compile(arguments, text=""):
    result = subprocess.run([COMPILER, "-std=c++17", *arguments], input=text, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[:6000]


def _path(*recipe):
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]


def _shim():
    return _texts(HERE, "shim.h")


@functools.cache
def _texts(directory, pattern):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.glob(pattern)))).hexdigest()
