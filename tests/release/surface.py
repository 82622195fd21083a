"""Prints, a line for each, the public names, parameters, flags, variables and metrics of the gradwire on the path.

`scripts/check-release` runs it on the last release and on this tree, which must have every line that the release has.
"""

import importlib
import inspect
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

PACKAGES = "gradwire", "gradwire_server"
MODULES = *PACKAGES, *[f"gradwire.{name}" for name in ("dask", "functions", "jax", "paddle", "torch")]
COMMANDS = "gradwire_server", "gradwire info", "gradwire health", "gradwire load"


def described(name, value):
    yield name
    if inspect.isclass(value):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
        for member, each in vars(value).items():
            if not member.startswith("_"):
                yield from described(f"{name}.{member}", each)
    if inspect.isfunction(function := inspect.unwrap(value.__init__ if inspect.isclass(value) else value)):
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else position
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({place}: {parameter.name}{default})"


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def flags():
    for command in COMMANDS:
        usage = subprocess.check_output([sys.executable, "-m", *command.split(), "--help"], text=True)
        yield from (f"{command} {flag}" for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", usage, re.MULTILINE))


def variables():
    """Those that the source spells out. The server also has one for each flag."""
    for package in map(importlib.import_module, PACKAGES):
        for file in Path(package.__file__).parent.rglob("*.py"):
            yield from re.findall(r"GRADWIRE_[A-Z_]+", file.read_text())


def metrics():
    options = ["--device", "cpu", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with subprocess.Popen(
        [sys.executable, "-m", "gradwire_server", *options], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if "metrics are on" in line)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(f"http://{address}/metrics", timeout=30).read().decode()
        finally:
            server.kill()
    yield from re.findall(r"^# TYPE .*", page, re.MULTILINE)
    yield from re.findall(r"^(?!gradwire_server_info)(gradwire_\S+) ", page, re.MULTILINE)


if __name__ == "__main__":
    print(*sorted({*names(), *flags(), *variables(), *metrics()}), sep="\n")
