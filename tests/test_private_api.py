"""Other libraries' private API is used only in the modules kept for it, and bytecode is read in one package."""

import ast
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "proto", "graph", "client", "server"
KEPT_FOR_PRIVATE_API = "gradwire/_internals/*.py", "backends/cuda/cupy_*.py"
PRIVATE_WITHOUT_AN_UNDERSCORE = "paddle.base", "google.protobuf.internal", "llvmlite.binding.ffi", "numpy.core"
# Python documents these.
STANDARD_ATTRIBUTES = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


class Names(NamedTuple):
    imported: set[str]
    defined: set[str]
    attributes: set[str]


def names_in(source):
    names = Names(set(), set(), set())
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                names.defined.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.defined.add(name)
            case ast.Attribute(attr=name):
                names.attributes.add(name)
            case ast.Import():
                names.imported.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                names.imported.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_import(name):
    parts = name.split(".")
    is_foreign = not name.startswith("gradwire") and parts[0] not in sys.stdlib_module_names
    return is_foreign and (any(map(is_private, parts)) or name.startswith(PRIVATE_WITHOUT_AN_UNDERSCORE))


def private_uses(names, ours):
    """A private attribute that none of our code defines must be another library's."""
    foreign_attributes = names.attributes - ours - STANDARD_ATTRIBUTES
    return {*filter(is_private_import, names.imported), *filter(is_private, foreign_attributes)}


@pytest.fixture(scope="module")
def sources():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py") if "_pb2" not in file.name]
    return {file.relative_to(ROOT): names_in(file.read_bytes()) for file in files}


def test_private_api_stays_in_its_modules(sources):
    ours = {name for names in sources.values() for name in names.defined}
    found = {file: uses for file, names in sources.items() if (uses := private_uses(names, ours))}
    assert "_C" in found[Path("client/gradwire/_internals/torch.py")]
    assert {file: uses for file, uses in found.items() if not any(map(file.match, KEPT_FOR_PRIVATE_API))} == {}


@pytest.mark.parametrize(
    "line", ["import jax._src.core", "from torch import _dynamo", "from paddle.base import core", "tensor._version"]
)
def test_each_way_to_reach_private_api_is_seen(line):
    assert private_uses(names_in(line), ours=set())


def test_bytecode_is_read_in_one_package(sources):
    readers = [file for file, names in sources.items() if "dis" in {name.split(".")[0] for name in names.imported}]
    assert {file.parent.name for file in readers} == {"bytecode"}
